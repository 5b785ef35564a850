"""What the fused operators compute, in standard operators, for sessions without the library.

Each body is traced for one node's attributes and types. Arithmetic is in fp32, which ONNX Runtime
has on every device, and Casts stand where ropekit rounds.
"""

from typing import Any

import onnx_ir as ir

Value = Any  # an ir.Value under onnxscript's builder `op`
FLOAT = ir.DataType.FLOAT
END = 2**63 - 1


def cast(op: Any, x: Value, dtype: ir.DataType) -> Value:
    if x.dtype == dtype:
        return x
    result = op.Cast(x, to=dtype)
    result.dtype = dtype
    return result


def rounded(op: Any, x: Value, dtype: ir.DataType) -> Value:
    return cast(op, cast(op, x, dtype), FLOAT)


def channels(op: Any, x: Value, start: int, stop: int, step: int = 1) -> Value:
    return op.Slice(x, [start], [stop], [-1], [step])


def nameless(op: Any, x: Value) -> Value:
    """x, uncopied, with sizes whose names ONNX Runtime cannot follow.

    It reuses a buffer wherever the names agree, and fails if one of the sizes is then 1.
    """
    return op.Reshape(x, op.Abs(op.Shape(x)))


def reshape(op: Any, x: Value, *sizes: Value) -> Value:
    """Without the Abs, ONNX Runtime puts -1 for a computed size, which fails on an empty x."""
    return op.Reshape(x, op.Abs(op.Concat(*sizes, axis=0)))


def normalise(op: Any, x: Value, epsilon: float, divide: bool) -> Value:
    mean = op.ReduceMean(op.Pow(x, 2.0), axes=[-1])
    rms = op.Sqrt(op.Add(mean, epsilon))
    return op.Div(x, rms) if divide else op.Mul(x, op.Div(1.0, rms))


def weighted_norm(
    op: Any,
    x: Value,
    weight: Value,
    dtype: ir.DataType,
    epsilon: float,
    divide: int,
    round_before_weight: int,
) -> Value:
    y = normalise(op, x, epsilon, bool(divide))
    if weight is None:
        return y
    return op.Mul(rounded(op, y, dtype) if round_before_weight else y, cast(op, weight, FLOAT))


def table_rows(op: Any, table: Value, positions: Value) -> Value:
    # Gather would count a negative position from the end; past the end, it fails.
    safe = op.Where(op.Less(positions, 0), END, positions)
    return cast(op, op.Gather(table, safe), FLOAT)


def token_positions(op: Any, positions: Value, tokens: Value) -> Value:
    """[batch or 1, tokens], from that or from one start."""
    positions = cast(op, positions, ir.DataType.INT64)
    steps = op.Range(0, tokens, 1)
    one_start = op.Cast(op.Equal(op.Size(positions), 1), to=ir.DataType.INT64)
    return op.Add(positions, op.Unsqueeze(op.Mul(steps, one_start), [0]))


def rotate(
    op: Any,
    x: Value,
    tables: list[Value],
    rotary_dim: int,
    interleaved: int,
    steps: ir.DataType = FLOAT,
    rank: int = 4,
    whole: bool = False,
) -> Value:
    """x is [..., width] and the tables broadcast to its pairs. Products are rounded to `steps`.

    If the `whole` width is rotated, x may also broadcast to the tables.
    """
    (cos, sin), half = tables, rotary_dim // 2
    if interleaved:
        a, b = (channels(op, x, start, rotary_dim, 2) for start in (0, 1))
    else:
        a, b = (channels(op, x, start, start + half) for start in (0, half))
    ac, bs, bc, as_ = (
        rounded(op, op.Mul(u, t), steps) for u, t in ((a, cos), (b, sin), (b, cos), (a, sin))
    )
    parts = [op.Sub(ac, bs), op.Add(bc, as_)]
    if interleaved:
        pairs = op.Concat(*(op.Unsqueeze(part, [-1]) for part in parts), axis=-1)
        parts = [op.Reshape(pairs, [0] * (rank - 1) + [rotary_dim])]
    rest = [] if whole else [channels(op, x, rotary_dim, END)]
    return op.Concat(*parts, *rest, axis=-1)


def to_heads(op: Any, x: Value, layout: str, head_size: int) -> Value:
    """As [batch, tokens, heads, width]."""
    if layout == "BSH":
        heads = op.Div(channels(op, op.Shape(x), 2, 3), head_size)
        return reshape(op, x, [0, 0], heads, [head_size])
    return op.Transpose(x, perm=[0, 2, 1, 3]) if layout == "BNSD" else x


def from_heads(op: Any, x: Value, layout: str) -> Value:
    if layout == "BSH":
        width = op.ReduceProd(channels(op, op.Shape(x), 2, 4))
        return reshape(op, x, [0, 0], width)
    return op.Transpose(x, perm=[0, 2, 1, 3]) if layout == "BNSD" else x


def appended(op: Any, past: Value, new: Value, slots: Value) -> Value:
    if slots is None:
        return op.Concat(past, new, axis=2)
    places = op.Expand(op.Unsqueeze(slots, [1, 3]), op.Shape(new))
    return op.ScatterElements(past, places, new, axis=2)


def rms_norm(
    op: Any, x: Value, weight: Value = None, residual: Value = None, *, width: int, **norm: Any
) -> list[Value]:
    dtype = x.dtype
    y = cast(op, x, FLOAT)
    sums = []
    if residual is not None:
        sums = [cast(op, op.Add(y, cast(op, residual, FLOAT)), dtype)]
        y = cast(op, sums[0], FLOAT)
    if width:  # each axis stays in its place, since Reshape copies the size where it is told 0
        shape = op.Shape(x)
        runs = op.Div(channels(op, shape, -1, END), width)
        y = reshape(op, y, channels(op, shape, 0, -1), runs, [width])
    y = weighted_norm(op, y, weight, dtype, **norm)
    return [cast(op, op.Reshape(y, op.Shape(x)) if width else y, dtype), *sums]


def rope(
    op: Any,
    q: Value,
    cos: Value,
    sin: Value,
    positions: Value = None,
    q_weight: Value = None,
    k: Value = None,
    k_weight: Value = None,
    v: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    slots: Value = None,
    *,
    head_size: int,
    rotary_dim: int,
    interleaved: int,
    stepwise: int,
    input_layout: str,
    output_layout: str,
    norm: int = 0,
    **norm_options: Any,
) -> list[Value]:
    dtype = q.dtype

    def tables_for(heads: Value) -> list[Value]:
        if positions is None:
            tables = [nameless(op, table) for table in (cos, sin)]
        else:
            rows = token_positions(op, positions, op.Gather(op.Shape(heads), 1))
            tables = [table_rows(op, table, rows) for table in (cos, sin)]
        return [
            op.Unsqueeze(channels(op, cast(op, t, FLOAT), 0, rotary_dim // 2), [2]) for t in tables
        ]

    results = []
    for x, weight, past in ((q, q_weight, None), (k, k_weight, past_key), (v, None, past_value)):
        if x is None:
            continue
        y = to_heads(op, x, input_layout, head_size)
        if x is not v:
            y = cast(op, y, FLOAT)
            if norm:
                y = rounded(op, weighted_norm(op, y, weight, dtype, **norm_options), dtype)
            steps, whole = dtype if stepwise else FLOAT, rotary_dim == head_size
            y = rotate(op, y, tables_for(y), rotary_dim, interleaved, steps, whole=whole)
            y = cast(op, y, dtype)
        y = from_heads(op, y, output_layout)
        results.append(y if past is None else appended(op, past, y, slots))
    return results
