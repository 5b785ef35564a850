"""Finds rotations: transformers' rotate_half formula, and the RotaryEmbedding operators."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ropekit.onnx import _named
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute, constant
from ropekit.onnx._graph import (
    FLOATS,
    NearMiss,
    any_reader,
    is_last_axis,
    is_op,
    is_private,
    only_reader,
    operand,
    other_operand,
    producer,
    require,
    require_private,
    scalar,
)


@dataclass(frozen=True)
class Rotation:
    anchor: ir.Node
    nodes: tuple[ir.Node, ...]
    x: ir.Value
    result: ir.Value
    layout: str  # of both: BSH, BSND or BNSD
    head_size: int
    rotary_dim: int
    cos: ir.Value
    sin: ir.Value
    positions: ir.Value | None = None
    interleaved: bool = False
    stepwise: bool = False

    @property
    def decomposed(self) -> bool:
        return self.anchor.op_type != "RotaryEmbedding"


@dataclass(frozen=True)
class _Span:
    """Channels [start, stop) of `source`."""

    node: ir.Node
    source: ir.Value
    start: int
    stop: int


def find_rotations(editor: Editor) -> list[Rotation]:
    rotations = []
    for node in editor.nodes():
        try:
            if is_op(node, "Concat") and (found := _decomposed(node, editor.facts)):
                rotations.append(found)
            elif node.op_type == "RotaryEmbedding" and node.domain in ("", "com.microsoft"):
                rotations.append(_single(node, editor.facts))
        except NearMiss as reason:
            if is_op(node, "Concat"):  # a single node may still be taken as a named operator
                editor.leave("decomposed rotation", node, reason)
    return rotations


def identity(value: ir.Value | None, facts: Facts) -> Hashable:
    """Equal for values that must be equal. Exporters repeat Cos and Sin for every use."""
    node = producer(value, "Cos", "Sin", "Cast", "Unsqueeze")
    if node is None:
        return value
    axes = facts.argument(node, 1, "axes") if node.op_type == "Unsqueeze" else []
    if axes is None:
        return value
    return node.op_type, tuple(axes), attribute(node, "to"), identity(node.inputs[0], facts)


def _decomposed(swap: ir.Node, facts: Facts) -> Rotation | None:
    """x * cos + Concat(-x[half:], x[:half]) * sin"""
    negate = producer(swap.inputs[0], "Neg")
    by_sin = any_reader(swap.outputs[0], "Mul")
    add = by_sin and any_reader(by_sin.outputs[0], "Add")
    if len(swap.inputs) != 2 or negate is None or by_sin is None or add is None:
        return None
    upper, lower = _span(operand(negate), facts), _span(operand(swap, 1), facts)
    if upper is None or lower is None or upper.source is not lower.source:
        raise NearMiss("its halves are not fixed slices of one tensor's last axis")
    x = lower.source
    dims = facts.dims(x)
    require(
        (lower.start, 2 * lower.stop, 2 * upper.start, upper.stop) == (0, *[dims[-1]] * 3),
        "its slices are not the lower and the upper half",
    )
    require(is_last_axis(attribute(swap, "axis"), facts, x), "it joins them along another axis")
    by_cos = producer(other_operand(add, by_sin.outputs[0]), "Mul")
    if by_cos is None or x not in by_cos.inputs:
        raise NearMiss("the tensor that it swaps is not the one that it multiplies by the cosine")
    nodes = [lower.node, upper.node, negate, swap, by_sin, by_cos, add]
    require_private(nodes, add.outputs[0])
    require(len(dims) == 4, f"its input has rank {len(dims)}, not 4")
    dtype = facts[x].dtype
    require(dtype in FLOATS, f"its type is {dtype or 'unknown'}, not fp32, fp16 or bf16")
    cos, sin = other_operand(by_cos, x), other_operand(by_sin, swap.outputs[0])
    layout = _table_layout(cos, x, facts)
    require(_table_layout(sin, x, facts) == layout, "its cosine and sine have different shapes")
    require(
        _repeats_half(cos, facts) and _repeats_half(sin, facts),
        "nothing shows that the two halves of its cosine and sine are equal",
    )

    # Partial rotation: Concat(rotated x[:R], x[R:]).
    result = add.outputs[0]
    head, join = _span(x, facts), only_reader(result, "Concat")
    if join and len(join.inputs) == 2 and is_last_axis(attribute(join, "axis"), facts, result):
        whole = head.source if head and head.start == 0 and is_private(x, nodes) else x
        tail = _span(operand(join, 1), facts)
        if tail and (tail.source, tail.start, tail.stop) == (whole, dims[3], facts.dims(whole)[3]):
            nodes += [tail.node, join, *([head.node] if head and whole is not x else [])]
            x, result = whole, join.outputs[0]
    sizes = facts.dims(x)[3], dims[3]
    stepwise = dtype != ir.DataType.FLOAT
    return Rotation(swap, tuple(nodes), x, result, layout, *sizes, cos, sin, stepwise=stepwise)


def _single(node: ir.Node, facts: Facts) -> Rotation:
    answer = _named.ask(node, facts)
    require(answer.supported, answer.reason)
    x = operand(node)
    cos, sin = (operand(node, i) for i in ((2, 3) if node.domain else (1, 2)))
    positions = operand(node, 1) if node.domain else (*node.inputs, None)[3]
    dims, table = facts.dims(x), facts.dims(cos)
    require(dims and table and isinstance(dims[-1], int), "unknown sizes")
    require(isinstance(table[-1], int) and facts.dims(sin)[-1:] == table[-1:], "unknown sizes")
    heads = attribute(node, "num_heads", 0)
    head_size = dims[3] if len(dims) == 4 else dims[2] // heads if heads else 2 * table[-1]
    rotary_dim = attribute(node, "rotary_embedding_dim", 0) or head_size
    require(rotary_dim == 2 * table[-1] > 0, "the table's width")
    require(facts[positions].dims is not None or positions is None, "unknown sizes")
    return Rotation(
        node,
        (node,),
        x,
        node.outputs[0],
        "BNSD" if len(dims) == 4 else "BSH",
        head_size,
        rotary_dim,
        cos,
        sin,
        positions,
        interleaved=bool(attribute(node, "interleaved", 0)),
        stepwise=not attribute(node, "use_fp32_arithmetic", 1),
    )


def _span(value: ir.Value, facts: Facts) -> _Span | None:
    node = producer(value, "Slice", "Split")
    if node is None:
        return None
    source = operand(node)
    dims = facts.dims(source)
    if not dims or not isinstance(dims[-1], int):
        return None
    if node.op_type == "Split":
        sizes = [(facts.dims(part) or (None,))[-1] for part in node.outputs]
        index = node.outputs.index(value)
        along = is_last_axis(attribute(node, "axis", 0), facts, source)
        if not along or not all(isinstance(size, int) for size in sizes):
            return None
        return _Span(node, source, sum(sizes[:index]), sum(sizes[: index + 1]))
    match [facts.integers(bound) for bound in node.inputs[1:]]:
        case [[start], [stop], [axis]] | [[start], [stop], [axis], [1]]:
            if is_last_axis(axis, facts, source):
                return _Span(node, source, *slice(start, stop).indices(dims[-1])[:2])
    return None


def _table_layout(table: ir.Value, x: ir.Value, facts: Facts) -> str:
    """Which of x's middle axes the table runs along: that one is the tokens."""
    dims, target = facts.dims(table), facts.dims(x)
    require(
        2 <= len(dims) <= 4 and dims[-1] == target[3], "its tables are not as wide as its input"
    )
    dims = (1,) * (4 - len(dims)) + dims
    require(1 in dims[1:3], "its tables may differ from head to head")
    require(
        all(mine == 1 or theirs != 1 for mine, theirs in zip(dims, target, strict=True)),
        "its input is broadcast to the tables",
    )
    return "BNSD" if dims[1] == 1 else "BSND"


def _repeats_half(value: ir.Value | None, facts: Facts, axis: int = -1) -> bool:
    """Whether the second half along `axis`, counted from the end, must equal the first."""
    if (tensor := constant(value)) is not None:
        array = tensor.numpy()
        lower, upper = np.array_split(array, 2, axis)
        return np.array_equal(lower, upper)
    node = None if value is None else value.producer()
    rank = len(facts.dims(value))
    if node is None or node.domain or not node.inputs or rank < -axis:
        return False
    first = node.inputs[0]
    kept = axis == -1 and facts.dims(first)[-1:] == facts.dims(value)[-1:]
    match node.op_type:
        case "Concat" if attribute(node, "axis") in (axis, rank + axis):
            return len(node.inputs) == 2 and identity(first, facts) == identity(
                node.inputs[1], facts
            )
        case "Cos" | "Sin" | "Cast":
            return _repeats_half(first, facts, axis)
        case "Mul" if scalar(node.inputs[0]) is not None:
            return _repeats_half(node.inputs[1], facts, axis)
        case "Mul" if scalar(node.inputs[1]) is not None:
            return _repeats_half(first, facts, axis)
        case "Transpose" if "perm" in node.attributes:
            return _repeats_half(first, facts, attribute(node, "perm")[axis] - rank)
        case "Unsqueeze" | "Squeeze" | "Reshape" | "Expand" if kept:
            return _repeats_half(first, facts)
        case "Gather" if kept:
            along = is_last_axis(attribute(node, "axis", 0), facts, operand(node))
            return not along and _repeats_half(first, facts)
        case "Slice" if kept:
            axes = facts.argument(node, 3, "axes") or [-1]
            return not {-1, rank - 1} & set(axes) and _repeats_half(first, facts)
    return False
