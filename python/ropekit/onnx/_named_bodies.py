"""Function bodies of the named operators: the original node, where every ONNX Runtime has it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ropekit import ops
from ropekit.onnx._bodies import (
    END,
    FLOAT,
    Value,
    cast,
    channels,
    from_heads,
    normalise,
    rotate,
    rounded,
    table_rows,
    token_positions,
)
from ropekit.onnx._editor import Body

INT64 = ir.DataType.INT64
DOUBLE = ir.DataType.DOUBLE
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def body(schema: ops.Schema, wanted: Sequence[bool], lacking: bool, odd: bool) -> Body:
    """`lacking`: some ONNX Runtime cannot run the node as it is. `odd`: not with these shapes."""

    def trace(op: Any, *inputs: Value, **attributes: Any) -> list[Value]:
        if odd and schema.name == "rotary_embedding":
            inputs = _by_batch_and_token(op, *inputs)
        if lacking and schema.name in _COMPOSED:
            results = _COMPOSED[schema.name](op, *inputs, **{**schema.attributes, **attributes})
        else:
            results = _original(op, schema, wanted, lacking, inputs, attributes)
        # A function has no gaps among its outputs.
        return [
            y if w else op.Constant(value_float=0.0) for y, w in zip(results, wanted, strict=False)
        ]

    return trace


def _original(
    op: Any,
    schema: ops.Schema,
    wanted: Sequence[bool],
    widen: bool,
    inputs: Sequence[Value],
    attributes: dict[str, Any],
) -> list[Value]:
    given = [cast(op, x, FLOAT) if widen and x and x.dtype in _NARROW else x for x in inputs]
    attributes.pop("use_fp32_arithmetic", None)
    if schema.name == "simplified_layer_normalization":
        # Inside a function, ONNX Runtime crashes on this operator's absent attributes.
        attributes = {**schema.attributes, **attributes}
    outputs = [ir.Value(name=f"output_{i}" if w else "") for i, w in enumerate(wanted)]
    domain = schema.onnx_domain or ""
    node = ir.node(schema.onnx_name or "", given, attributes, domain=domain, outputs=outputs)
    op.builder.graph.append(node)
    op.builder.graph.opset_imports.setdefault(domain, 1)
    if not widen or schema.name in ("is_inf", "is_nan"):
        return outputs
    dtype = inputs[
        1 if schema.name in ("rms_normalization", "simplified_layer_normalization") else 0
    ].dtype
    # Outputs 1 and 2 are statistics, which stay fp32.
    return [op.Cast(y, to=dtype) if y.name and i in (0, 3) else y for i, y in enumerate(outputs)]


def _by_batch_and_token(
    op: Any, x: Value, cos: Value, sin: Value, ids: Value = None
) -> tuple[Value, ...]:
    """A rotation's inputs, with the flat axis of its ids, or else of its tables, split in two."""

    def split(flat: Value) -> Value:
        rest = channels(op, op.Shape(flat), 1, END)
        sizes = op.Concat(op.Gather(op.Shape(x), [0, -2]), rest, axis=0)
        result = op.Reshape(flat, sizes, allowzero=1)
        result.dtype = flat.dtype
        return result

    return (x, split(cos), split(sin)) if ids is None else (x, cos, sin, split(ids))


def _range(op: Any, start: Value, limit: Value, delta: Value, *, stash_type: int) -> list[Value]:
    dtype = start.dtype
    if dtype.is_integer():
        return [op.Range(*map(op.Squeeze, (start, limit, delta)))]
    start, limit, delta = (op.Squeeze(op.Cast(x, to=DOUBLE)) for x in (start, limit, delta))
    count = op.Cast(op.Ceil(op.Div(op.Sub(limit, start), delta)), to=INT64)
    wide = DOUBLE if DOUBLE in (dtype, stash_type) else FLOAT
    start, delta = (op.Cast(x, to=wide) for x in (start, delta))
    steps = op.Cast(op.Range(0, count, 1), to=wide)
    return [op.Cast(op.Add(start, op.Mul(steps, delta)), to=dtype)]


def _m_rotary_embedding(
    op: Any,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int,
    interleaved: int,
    scale: float,
    num_heads: int,
    **_: Any,
) -> list[Value]:
    pairs = np.arange(sum(mrope_section))
    if mrope_layout:
        stream = np.where(pairs < 3 * np.take(mrope_section, pairs % 3), pairs % 3, 0)
    else:
        stream = np.repeat([0, 1, 2], mrope_section)
    positions = cast(op, positions, INT64)
    tables = []
    for table in (cos, sin):
        rows = table_rows(op, table, positions)  # [3, batch, tokens, pairs]
        chosen = op.Gather(rows, 0)
        for axis in (1, 2):
            chosen = op.Where((stream == axis).tolist(), op.Gather(rows, axis), chosen)
        tables.append(op.Unsqueeze(rounded(op, op.Mul(chosen, float(scale)), x.dtype), [2]))

    # Either layout as [batch, tokens, heads, width], without knowing the rank: rank 4 is
    # [batch, heads, tokens, 1, width] here, and rank 3 [batch, 1, tokens, heads, width].
    shape = op.Shape(x)
    is_4d = op.Equal(op.Size(shape), 4)
    one = [1]
    batch, second, tokens, last = (op.Gather(shape, [axis]) for axis in (0, 1, -2, -1))
    inner = op.Where(is_4d, one, [max(num_heads, 1)])
    outer = op.Where(is_4d, second, one)
    split = op.Concat(batch, outer, tokens, inner, op.Div(last, inner), axis=0)
    tables = [op.Unsqueeze(table, [1]) for table in tables]
    empty = {"allowzero": 1} if op.builder.graph.opset_imports[""] >= 14 else {}
    y = op.Reshape(cast(op, x, FLOAT), split, **empty)
    y = rotate(op, y, tables, 2 * pairs.size, interleaved, rank=5)
    return [cast(op, op.Reshape(y, shape, **empty), x.dtype)]


def _sliced(op: Any, x: Value, start: int, width: int) -> Value:
    x = cast(op, x, FLOAT)
    return channels(op, x, start, start + width) if width else x


def _by_prefill(
    op: Any, compute: Callable[[int], list[Value]], given: Value, attribute: int
) -> list[Value]:
    """prefill_numerics may be an input, which overrides the attribute."""
    if given is None:
        return compute(attribute)
    prefill = op.Squeeze(op.Cast(given, to=ir.DataType.BOOL))
    return [op.Where(prefill, *ys) for ys in zip(compute(1), compute(0), strict=True)]


def _rms_norm_rotary(
    op: Any,
    x: Value,
    scale: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    prefill_input: Value = None,
    *,
    rotary_embedding_dim: int,
    epsilon: float,
    input_start: int,
    input_width: int,
    use_fp32_arithmetic: int,
    flatten_batch: int,
    prefill_numerics: int,
    **_: Any,
) -> list[Value]:
    dtype = x.dtype
    x = _sliced(op, x, input_start, input_width)

    def flattened(y: Value) -> Value:
        if not flatten_batch:
            return y
        shape = op.Shape(y)
        tokens = op.ReduceProd(channels(op, shape, 0, 2))
        return op.Reshape(y, op.Concat([1], tokens, channels(op, shape, 2, 4), axis=0))

    positions = token_positions(op, positions, op.Gather(op.Shape(flattened(x)), 1))
    tables = [op.Unsqueeze(table_rows(op, table, positions), [2]) for table in (cos, sin)]

    def compute(prefill: int) -> list[Value]:
        normalised = rounded(op, op.Mul(normalise(op, x, epsilon, not prefill), scale), dtype)
        steps = FLOAT if use_fp32_arithmetic and not prefill else dtype
        return [
            rotate(op, flattened(normalised), tables, rotary_embedding_dim, 0, steps),
            normalised,
        ]

    y, normalised = _by_prefill(op, compute, prefill_input, prefill_numerics)
    return [op.Cast(from_heads(op, y, "BSH"), to=dtype), normalised]


def _branchwise_rms_norm(
    op: Any,
    x: Value,
    scale: Value = None,
    prefill_input: Value = None,
    *,
    epsilon: float,
    num_branches: int,
    use_onnx_arithmetic: int,
    input_start: int,
    input_width: int,
    prefill_numerics: int,
) -> list[Value]:
    y = _sliced(op, x, input_start, input_width)
    shape = op.Shape(y)
    if num_branches:
        width = op.Div(op.Gather(shape, [-1]), num_branches)
        branches = [num_branches]
        y = op.Reshape(y, op.Concat(channels(op, shape, 0, -1), branches, width, axis=0))
    else:
        width = op.Gather(shape, [-1])
    (y,) = _by_prefill(
        op,
        lambda prefill: [normalise(op, y, epsilon, bool(use_onnx_arithmetic and not prefill))],
        prefill_input,
        prefill_numerics,
    )
    if scale is not None:
        y = op.Mul(y, op.Reshape(cast(op, scale, FLOAT), op.Concat([-1], width, axis=0)))
    y = op.Cast(op.Reshape(y, shape), to=x.dtype)
    return [y, op.Cast(y, to=FLOAT)]


_COMPOSED: dict[str, Body] = {
    "range": _range,
    "m_rotary_embedding": _m_rotary_embedding,
    "rms_norm_rotary": _rms_norm_rotary,
    "branchwise_rms_norm": _branchwise_rms_norm,
}
