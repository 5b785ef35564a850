"""Removes the repetition of key and value heads, which copies the whole cache on every step.

The Attention operator reads grouped heads as they are. A MatMul does once the query heads that
share a key head are seen as more rows of one matrix.
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ropekit.onnx._contrib import CONTRIB
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute
from ropekit.onnx._graph import (
    NearMiss,
    any_reader,
    is_op,
    only_reader,
    operand,
    other_operand,
    producer,
    require,
    require_followed,
    require_private,
    scalar,
)
from ropekit.onnx._leftovers import is_quantised

_WHAT = "repetition of KV heads"


@dataclass(frozen=True)
class Repeat:
    nodes: tuple[ir.Node, ...]
    x: ir.Value  # [batch, groups, tokens, width]
    result: ir.Value  # [batch, heads, tokens, width], or with its first two axes as one
    groups: int
    heads: int


def remove_repeats(editor: Editor) -> None:
    for expand in editor.nodes():
        if not is_op(expand, "Expand") or expand.graph is None:
            continue
        try:
            if (repeat := _match(expand, editor.facts)) is None:
                continue
            if attention := only_reader(repeat.result, "Attention"):
                _group_attention(attention, editor)
            else:
                _group_product(repeat, editor)
        except NearMiss as reason:
            editor.leave(_WHAT, expand, reason)


def _match(expand: ir.Node | None, facts: Facts) -> Repeat | None:
    """Reshape(Expand(Unsqueeze(x)))"""
    widen = expand and producer(expand.inputs[0], "Unsqueeze", "Reshape")
    merge = expand and any_reader(expand.outputs[0], "Reshape")
    if expand is None or widen is None or merge is None:
        return None
    x, result = operand(widen), merge.outputs[0]
    dims, expanded = facts.dims(x), facts.dims(expand.outputs[0])
    if len(dims) != 4 or len(expanded) != 5 or facts.dims(widen.outputs[0])[2:3] != (1,):
        return None
    batch, groups, tokens, width = dims
    copies = expanded[2]
    merged = [(batch, groups * copies, tokens, width), (batch * groups * copies, tokens, width)]
    require(
        isinstance(groups, int)
        and isinstance(copies, int)
        and facts.dims(widen.outputs[0]) == (batch, groups, 1, tokens, width)
        and expanded == (batch, groups, copies, tokens, width)
        and facts.dims(result) in merged,
        "its sizes are not known to be those of a plain repetition",
    )
    require_private((widen, expand, merge), result)
    return Repeat((widen, expand, merge), x, result, groups, groups * copies)


def _group_attention(attention: ir.Node, editor: Editor) -> None:
    merges = [producer(value, "Reshape") for value in attention.inputs[1:3]]
    k, v = (_match(m and producer(m.inputs[0], "Expand"), editor.facts) for m in merges)
    if k is None or v is None or (k.groups, k.heads) != (v.groups, v.heads):
        raise NearMiss("keys and values are not repeated alike")
    require(len(editor.facts.dims(k.result)) == 4, "its Attention takes another layout")
    require(
        all(only_reader(repeat.result, "Attention") for repeat in (k, v)),
        "the repeated heads are also used elsewhere",
    )
    require(
        not any(attention.inputs[4:6]) and not any(out.name for out in attention.outputs[1:3]),
        "its Attention keeps a cache of the repeated heads",
    )
    if editor.device != "cpu":
        scores = any(output.name for output in attention.outputs[3:])
        key_width, value_width = (editor.facts.dims(repeat.x)[-1] for repeat in (k, v))
        require(
            isinstance(key_width, int) and key_width == value_width and not scores,
            "on CUDA, ONNX Runtime 1.26 refuses grouped heads with qk_matmul_output or with values "
            "of another width; optimize for the CPU alone to take it",
        )
    if "kv_num_heads" in attention.attributes:
        attention.attributes.add(ir.AttrInt64("kv_num_heads", k.groups))
    for index, repeat in ((1, k), (2, v)):
        attention.replace_input_with(index, repeat.x)
        editor.fused(_WHAT, repeat.nodes[1], "removed; Attention reads grouped heads")
        editor.discard(repeat.nodes)


def _group_product(repeat: Repeat, editor: Editor) -> None:
    facts = editor.facts
    nodes = list(repeat.nodes)
    steps: list[tuple[str, list[ir.Value], dict[str, Any]]] = []  # to do again, on fewer heads
    while True:
        value = nodes[-1].outputs[0]
        node = only_reader(value, "Mul", "Cast")
        if transposition := _transposition(value, repeat, facts):
            nodes += transposition
            steps.append(("Transpose", [], {"perm": [0, 1, 3, 2]}))
        elif node is not None and node.op_type == "Cast":
            nodes.append(node)
            steps.append(("Cast", [], {"to": attribute(node, "to")}))
        elif node is not None and facts[other_operand(node, value)].dims in ((), (1,)):
            nodes.append(node)
            steps.append(("Mul", [other_operand(node, value)], {}))
        else:
            break
    product = only_reader(nodes[-1].outputs[0], "MatMul", f"{CONTRIB}.FusedMatMul")
    require(not is_quantised(nodes[-1].outputs[0]), "its result is quantised")
    if product is None or product.inputs[0] is nodes[-1].outputs[0]:
        raise NearMiss("its only reader is not an Attention node or a MatMul")
    require(len(facts.dims(nodes[-1].outputs[0])) == 4, "its MatMul takes another layout")
    left = operand(product)
    dims = facts.dims(left)
    if not dims:
        require_followed(left, facts)
    moved = any(attribute(product, name) for name in ("transA", "transBatchA", "transBatchB"))
    require(not moved, "its FusedMatMul transposes the other side, or the heads")
    require(len(dims) == 4 and dims[1] == repeat.heads, "the MatMul's other side has other heads")

    # Scaling and transposition stay next to the MatMul, where ONNX Runtime folds them into it.
    right = repeat.x
    for op_type, operands, attributes in steps:
        right = editor.add(product, op_type, right, *operands, **attributes)
    scaled = producer(left, "Mul")
    factor = operand(scaled, 1) if scaled and scalar(scaled.inputs[1]) is not None else None
    unscaled = operand(scaled) if scaled and factor else left
    by_group, by_head = _row_shapes(unscaled, repeat, product, editor)
    rows = editor.add(product, "Reshape", unscaled, by_group)
    if factor is not None:
        rows = editor.add(product, "Mul", rows, factor)
    settings = {name: given.value for name, given in product.attributes.items()}
    grouped = editor.add(product, product.op_type, rows, right, domain=product.domain, **settings)
    result = editor.add(product, "Reshape", grouped, by_head)
    editor.fused(_WHAT, repeat.nodes[1], "removed; MatMul reads grouped heads")
    editor.replace({product.outputs[0]: result}, nodes)


def _row_shapes(
    left: ir.Value, repeat: Repeat, near: ir.Node, editor: Editor
) -> tuple[ir.Value | list[int], ir.Value | list[int]]:
    """What to reshape `left` to, and then the product. Reshape copies the size where it reads 0."""
    if all(map(editor.facts.is_positive, editor.facts.dims(repeat.x))):
        return [0, repeat.groups, -1, 0], [0, repeat.heads, -1, 0]
    # It cannot work out a -1 beside an empty axis.
    shape = editor.add(near, "Shape", left)
    rows = editor.add(near, "Mul", shape, [0, 0, repeat.heads // repeat.groups, 0])
    by_group = editor.add(near, "Add", rows, [0, repeat.groups, 0, 0])
    return by_group, editor.add(near, "Mul", shape, [0, 1, 1, 0])


def _transposition(x: ir.Value, repeat: Repeat, facts: Facts) -> list[ir.Node]:
    """The nodes that swap the last two axes: a Transpose, or the same on a rank-3 view."""
    rows, columns = facts.dims(x)[-2:]
    flatten = only_reader(x, "Reshape")
    swap = only_reader(flatten.outputs[0] if flatten else x, "Transpose")
    if swap is None or facts.dims(swap.inputs[0])[-2:] != (rows, columns):
        return []
    restore = only_reader(swap.outputs[0], "Reshape")
    match list(attribute(swap, "perm", ())):
        case [0, 1, 3, 2] if flatten is None:
            return [swap]
        case [0, 2, 1] if restore is not None:
            whole = (facts.dims(repeat.x)[0], repeat.heads, columns, rows)
            if facts.dims(restore.outputs[0]) == whole:
                return [*filter(None, [flatten]), swap, restore]
    return []
