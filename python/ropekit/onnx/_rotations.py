"""Finds rotations: the formulas that transformers writes out, and the RotaryEmbedding operators."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ropekit.onnx import _named
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute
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
    require_followed,
    require_private,
)
from ropekit.onnx._tables import Pairs, table_layout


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
    unbatched: bool = False  # x lacks the layout's first axis, as in vision towers

    @property
    def decomposed(self) -> bool:
        return self.anchor.op_type != "RotaryEmbedding"


@dataclass(frozen=True)
class _Span:
    node: ir.Node
    source: ir.Value
    channels: range


def find_rotations(editor: Editor) -> list[Rotation]:
    rotations: list[Rotation] = []
    pairs = Pairs(editor.facts)
    for node in editor.nodes():
        try:
            if is_op(node, "Concat") and len(node.inputs) == 2:
                found = _by_swapping(node, editor.facts, pairs) or _by_products(node, editor.facts)
                rotations += filter(None, [found])
            elif node.op_type == "RotaryEmbedding" and node.domain in ("", "com.microsoft"):
                rotations.append(_single(node, editor.facts))
        except NearMiss as reason:
            if is_op(node, "Concat"):  # a single node may still be taken as a named operator
                editor.leave("decomposed rotation", node, reason)
    return rotations


def _by_swapping(swap: ir.Node, facts: Facts, pairs: Pairs) -> Rotation | None:
    """x * cos + swapped * sin, where each pair (a, b) of x is (-b, a) in `swapped`."""
    nodes, swapped = [swap], swap.outputs[0]
    parts = [operand(swap), operand(swap, 1)]
    stacked = [node for part in parts if (node := producer(part, "Unsqueeze"))]
    flatten = any_reader(swapped, "Reshape")
    interleaved = len(stacked) == 2 and flatten is not None
    if interleaved and flatten is not None:
        nodes += [*stacked, flatten]
        parts, swapped = [operand(node) for node in stacked], flatten.outputs[0]
    negate = producer(parts[0], "Neg")
    by_sin = any_reader(swapped, "Mul")
    add = by_sin and any_reader(by_sin.outputs[0], "Add")
    if negate is None or by_sin is None or add is None:
        return None
    x, slices = _halves(parts[1], operand(negate), interleaved, facts)
    dims = facts.dims(x)
    joined = (*dims[:-1], dims[-1] // 2, 2) if interleaved else dims
    require(
        is_last_axis(attribute(swap, "axis"), facts, swap.outputs[0])
        and (facts.dims(swap.outputs[0]), facts.dims(swapped)) == (joined, dims),
        "it joins them along another axis",
    )
    by_cos = producer(other_operand(add, by_sin.outputs[0]), "Mul")
    if by_cos is None or x not in by_cos.inputs:
        raise NearMiss("the tensor that it swaps is not the one that it multiplies by the cosine")
    tables = other_operand(by_cos, x), other_operand(by_sin, swapped)
    nodes += [*slices, negate, by_sin, by_cos, add]
    rotation = _checked(swap, nodes, x, tables, dims[-1], facts)
    require(
        all(pairs.agree(table, interleaved) for table in tables),
        "nothing shows that both channels of a pair get the same cosine and sine",
    )
    return replace(rotation, interleaved=interleaved)


def _by_products(join: ir.Node, facts: Facts) -> Rotation | None:
    """Concat(a * cos - b * sin, b * cos + a * sin)"""
    first, second = producer(join.inputs[0], "Sub"), producer(join.inputs[1], "Add")
    if first is None or second is None:
        return None
    products = [n for term in (*first.inputs, *second.inputs) if (n := producer(term, "Mul"))]
    if len(products) != 4:
        return None
    (a, cos), (b, sin) = (
        (operand(n), operand(n, 1)) if _span(operand(n), facts) else (operand(n, 1), operand(n))
        for n in products[:2]
    )
    if {frozenset(n.inputs) for n in products[2:]} != {frozenset((b, cos)), frozenset((a, sin))}:
        return None
    x, slices = _halves(a, b, False, facts)
    require(is_last_axis(attribute(join, "axis"), facts, x), "it joins them along another axis")
    nodes = [*slices, *products, first, second, join]
    return _checked(join, nodes, x, (cos, sin), facts.dims(x)[-1] // 2, facts)


def _halves(
    a: ir.Value, b: ir.Value, interleaved: bool, facts: Facts
) -> tuple[ir.Value, list[ir.Node]]:
    """The tensor whose pairs are (a, b), and the nodes that cut it."""
    if cut := producer(a, "Slice", "Split"):
        require_followed(cut.inputs[0], facts)
    lower, upper = _span(a, facts), _span(b, facts)
    if upper is None or lower is None or upper.source is not lower.source:
        raise NearMiss("its halves are not fixed slices of one tensor's last axis")
    whole = range(facts.dims(lower.source)[-1])
    half = len(whole) // 2
    wanted = (whole[::2], whole[1::2]) if interleaved else (whole[:half], whole[half:])
    require(
        half and len(whole) % 2 == 0 and (lower.channels, upper.channels) == wanted,
        "its slices are not the two halves",
    )
    return lower.source, [lower.node, upper.node]


def _checked(
    anchor: ir.Node,
    nodes: list[ir.Node],
    x: ir.Value,
    tables: tuple[ir.Value, ir.Value],
    table_width: int,
    facts: Facts,
) -> Rotation:
    """The last of `nodes` gives the result."""
    result, dims, dtype = nodes[-1].outputs[0], facts.dims(x), facts[x].dtype
    require_private(nodes, result)
    require(len(dims) in (3, 4), f"its input has rank {len(dims)}, not 3 or 4")
    require(dtype in FLOATS, f"its type is {dtype or 'unknown'}, not fp32, fp16 or bf16")
    for table in tables:
        if not facts.dims(table):
            require_followed(table, facts)
    layout, other = (table_layout(table, x, table_width, facts) for table in tables)
    require(layout == other, "its cosine and sine have different shapes")

    # Partial rotation: Concat(rotated x[:R], x[R:]).
    head, join = _span(x, facts), only_reader(result, "Concat")
    if join and len(join.inputs) == 2 and is_last_axis(attribute(join, "axis"), facts, result):
        leading = head and head.channels == range(dims[-1]) and is_private(x, nodes)
        whole = head.source if head and leading else x
        tail = _span(operand(join, 1), facts)
        if tail and (tail.source, tail.channels) == (whole, range(dims[-1], facts.dims(whole)[-1])):
            nodes = [*nodes, tail.node, join, *([head.node] if head and leading else [])]
            x, result = whole, join.outputs[0]
    sizes = facts.dims(x)[-1], dims[-1]
    stepwise = dtype != ir.DataType.FLOAT

    # Casts to fp32 and back are what ropekit does anyway.
    up, down = producer(x, "Cast"), only_reader(result, "Cast")
    if up and down and not stepwise and is_private(x, nodes):
        narrow = facts[up.inputs[0]].dtype
        if narrow in FLOATS and narrow == attribute(down, "to"):
            nodes, x, result = [*nodes, up, down], operand(up), down.outputs[0]
    rotation = Rotation(anchor, tuple(nodes), x, result, layout, *sizes, *tables)
    return replace(rotation, stepwise=stepwise, unbatched=len(dims) == 3)


def _single(node: ir.Node, facts: Facts) -> Rotation:
    answer = _named.ask(node, facts)
    require(answer.supported, answer.reason)
    require(not _named.has_odd_shapes(node, facts), "flat ids or tables")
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
        return _Span(node, source, range(sum(sizes[:index]), sum(sizes[: index + 1])))
    bounds = [facts.integers(bound) for bound in node.inputs[1:]]
    match bounds + [[1]] * (4 - len(bounds)):
        case [[start], [stop], [axis], [step]] if len(bounds) >= 3 and step > 0:
            if is_last_axis(axis, facts, source):
                return _Span(node, source, range(dims[-1])[start:stop:step])
    return None
