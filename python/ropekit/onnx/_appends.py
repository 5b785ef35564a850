"""Finds appends to a KV cache [batch, heads, tokens, width]: one that grows, or a static one."""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute
from ropekit.onnx._graph import is_op, is_private, only_reader, operand, producer

_ANCHORS = ("Concat", "TensorScatter", "ScatterElements", "ScatterND")
_TOKENS_FIRST = {(2, 0, 1, 3): "BNSD", (1, 0, 2, 3): "BSND"}  # the layout that each Transpose reads


@dataclass(frozen=True)
class Append:
    anchor: ir.Node
    past: ir.Value
    new: ir.Value
    result: ir.Value
    # TensorScatter's start for each batch row, or the other scatters' place for each token.
    index: ir.Value | None = None
    layout: str = "BNSD"  # of `new`
    around: tuple[ir.Node, ...] = ()  # Transposes and Reshapes that go with it

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return self.anchor, *self.around

    @property
    def static(self) -> bool:
        return self.anchor.op_type != "Concat"


def append_at(node: ir.Node | None, facts: Facts) -> Append | None:
    if node is None or node.graph is None or not is_op(node, *_ANCHORS):
        return None
    if len(node.inputs) < 2 or attribute(node, "reduction", "none") != "none":
        return None
    if node.op_type == "ScatterND":
        return _between_transposes(node, facts) or _by_coordinates(node, facts)
    new, index = operand(node, 1), None
    if node.op_type == "Concat":
        fits = len(node.inputs) == 2
    elif node.op_type == "TensorScatter":
        index = (*node.inputs, None)[2]
        fits = attribute(node, "mode", "linear") == "linear"
    else:
        new, index = operand(node, 2), _spread(new, facts)
        cache, given = facts.dims(node.inputs[0]), facts.dims(new)
        fits = index is not None and (cache[:2], cache[3:]) == (given[:2], given[3:])
    axis = attribute(node, "axis", -2 if node.op_type == "TensorScatter" else 0)
    fits = fits and axis in (2, -2) and len(facts.dims(new)) == 4 and new is not node.inputs[0]
    return Append(node, operand(node), new, node.outputs[0], index) if fits else None


def append_of(new: ir.Value, facts: Facts) -> Append | None:
    """The append that alone reads `new`."""
    turn = only_reader(new, "Transpose", "Reshape")
    found = append_at(only_reader(turn.outputs[0] if turn else new, *_ANCHORS), facts)
    return found if found and found.new is new else None


def neighbours(editor: Editor) -> dict[ir.Node, list[ir.Node]]:
    """For each append, the few around it, nearest first."""
    found = [node for node in editor.nodes() if append_at(node, editor.facts)]
    return {
        node: sorted(
            found[max(index - 3, 0) : index] + found[index + 1 : index + 4],
            key=lambda other: abs(editor.order[other] - editor.order[node]),
        )
        for index, node in enumerate(found)
    }


def slots(append: Append, tokens: tuple[ir.Value, int], editor: Editor) -> ir.Value:
    """Each token's place, [batch or 1, tokens]. `tokens` is a tensor and its axis that counts them.

    ropekit skips a slot of -1, so whatever stock refuses becomes a slot that ropekit refuses too.
    ONNX Runtime merges the layers' copies of these nodes.
    """

    def add(op_type: str, *inputs: ir.Value | list[int], **attributes: Any) -> ir.Value:
        return editor.add(append.anchor, op_type, *inputs, **attributes)

    def size(value: ir.Value, axis: int) -> ir.Value:
        known = editor.facts.dims(value)[axis:][:1]
        if known and isinstance(known[0], int):
            return editor.constant(append.anchor, known[0])
        return add("Gather", add("Shape", value), editor.constant(append.anchor, axis))

    def refusing_negatives(index: ir.Value) -> ir.Value:
        return add("Where", add("Less", index, [0]), [2**31 - 1], index)

    if append.anchor.op_type == "TensorScatter":
        zero, one = (editor.constant(append.anchor, number) for number in (0, 1))
        counted = add("Range", zero, size(*tokens), one)
        editor.kept.update(filter(None, [counted.producer()]))  # it is not the user's, to report
        steps = add("Unsqueeze", counted, [0])
        if append.index is None:
            return steps
        return add("Add", add("Unsqueeze", refusing_negatives(append.index), [1]), steps)
    assert append.index is not None
    index = add("Reshape", add("Cast", append.index, to=ir.DataType.INT64), [1, -1])
    from_the_end = add("Add", index, size(append.past, 2))
    return refusing_negatives(add("Where", add("Less", index, [0]), from_the_end, index))


def _between_transposes(scatter: ir.Node, facts: Facts) -> Append | None:
    """How the dynamo exporter writes index_copy: the tokens become the first axis."""
    cache, new = (producer(scatter.inputs[index], "Transpose") for index in (0, 2))
    back = only_reader(scatter.outputs[0], "Transpose")
    if cache is None or new is None or back is None:
        return None
    perms = [tuple(attribute(node, "perm", ())) for node in (cache, new, back)]
    fits = (perms[0], perms[2]) == ((2, 0, 1, 3), (1, 2, 0, 3)) and perms[1] in _TOKENS_FIRST
    fits = fits and facts.dims(scatter.inputs[1])[1:] == (1,)
    if not (fits and is_private(new.outputs[0], [scatter])):
        return None
    return Append(
        scatter,
        operand(cache),
        operand(new),
        back.outputs[0],
        operand(scatter, 1),
        _TOKENS_FIRST[perms[1]],
        (cache, new, back),
    )


def _by_coordinates(scatter: ir.Node, facts: Facts) -> Append | None:
    """How the TorchScript exporter writes cache[:, :, places] = new: [batch, head, place] each."""
    join, same = producer(scatter.inputs[1], "Concat"), producer(scatter.inputs[2], "Reshape")
    cache, given = facts.dims(scatter.inputs[0]), facts.dims(scatter.inputs[2])
    if join is None or attribute(join, "axis") not in (3, -1) or len(cache) != 4:
        return None
    sources = []
    for part in join.inputs:
        widen = producer(part, "Unsqueeze")
        expand = widen and producer(widen.inputs[0], "Expand")
        if expand is None or not facts.dims(expand.outputs[0]) == given[:3] == facts.dims(part)[:3]:
            return None
        sources.append(operand(expand))
    shapes = [(1, 1, 1, *facts.dims(source))[-3:] for source in sources]
    if len(given) != 4 or shapes != [(cache[0], 1, 1), (1, cache[1], 1), (1, 1, given[2])]:
        return None
    if not all(_counts_from_0(source, facts) for source in sources[:2]):
        return None
    append = Append(scatter, operand(scatter), operand(scatter, 2), scatter.outputs[0], sources[2])
    if same and facts.dims(same.inputs[0]) == given and is_private(append.new, [scatter]):
        return replace(append, new=operand(same), around=(same,))
    return append


def _counts_from_0(value: ir.Value, facts: Facts) -> bool:
    if (numbers := facts.integers(value)) is not None:
        return numbers == list(range(len(numbers)))
    shaped = producer(value, "Reshape", "Unsqueeze")
    steps = shaped and producer(shaped.inputs[0], "Range")
    return steps is not None and facts.counts_from_0(steps)


def _spread(indices: ir.Value, facts: Facts) -> ir.Value | None:
    """How the TorchScript exporter writes index_copy: one place for each token, expanded."""
    expand = producer(indices, "Expand")
    widen = expand and producer(expand.inputs[0], "Unsqueeze", "Reshape")
    dims = facts.dims(widen.outputs[0]) if widen else ()
    return operand(widen) if widen and (dims[:2], dims[3:]) == ((1, 1), (1,)) else None
