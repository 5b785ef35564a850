"""Reports what the matchers passed over, so that `explain` does not leave it out."""

import onnx_ir as ir

from ropekit.onnx._appends import append_at
from ropekit.onnx._contrib import CONTRIB
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import attribute
from ropekit.onnx._graph import is_op, readers

_QUANTISERS = [
    f"{domain}{step}Linear" for domain in ("", f"{CONTRIB}.") for step in ("Quantize", "Dequantize")
]
_QUANTISED = (
    "it is quantised between its steps, and ropekit does not round there; "
    "quantise only the matrix products"
)


def report_leftovers(editor: Editor) -> None:
    for node in editor.nodes():
        if is_op(node, "Neg"):
            _report_rotation(node, editor)
        elif is_op(node, "ReduceMean"):
            _report_norm(node, editor)
        elif is_op(node, "TensorScatter", "ScatterND", "ScatterElements"):
            _report_scatter(node, editor)


def is_quantised(value: ir.Value) -> bool:
    return any(is_op(node, *_QUANTISERS) for node in readers(value))


def _report_rotation(negate: ir.Node, editor: Editor) -> None:
    """A negated slice that is joined to another."""
    cut, join = _previous(negate, "Slice", "Split"), _next(negate, "Concat")
    if cut and join and (by_sin := _next(join, "Mul")):
        reason = _reason([cut, negate, join, by_sin], "its steps are not those of a rotation")
        editor.leave("decomposed rotation", join, reason)


def _report_norm(mean: ir.Node, editor: Editor) -> None:
    """A mean of squares that ends in a root."""
    square, add = _previous(mean, "Pow", "Mul"), _next(mean, "Add")
    if square is None or not _next(add or mean, "Sqrt", "Pow"):
        return
    if square.op_type != "Mul" or _source(square.inputs[0]) is _source(square.inputs[1]):
        reason = _reason([square, mean, add], "no epsilon is added before its root")
        editor.leave("decomposed norm", mean, reason)


def _report_scatter(scatter: ir.Node, editor: Editor) -> None:
    """An append, or any other write into a graph input that looks like a cache."""
    turn = _previous(scatter, "Transpose")
    cache = _source((turn or scatter).inputs[0])
    if append_at(scatter, editor.facts):
        reason = "it is not one of a pair that takes a fused rotation's k, and v, at one index"
    elif not (cache and cache.is_graph_input() and len(editor.facts.dims(cache)) == 4):
        return
    elif attribute(scatter, "mode") == "circular":
        reason = "it is circular"
    elif attribute(scatter, "reduction", "none") != "none":
        reason = "it has a reduction"
    else:
        reason = "nothing shows that it gives each token one place on axis 2, in every head"
    editor.leave("static cache append", scatter, _reason([scatter], reason))


def _reason(steps: list[ir.Node | None], otherwise: str) -> str:
    quantised = any(is_quantised(node.outputs[0]) for node in steps if node)
    return _QUANTISED if quantised else otherwise


def _is(node: ir.Node | None, op_types: tuple[str, ...]) -> bool:
    return is_op(node, *op_types, *(f"{CONTRIB}.QLinear{op_type}" for op_type in op_types))


def _source(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and is_op(node, *_QUANTISERS):
        value = node.inputs[0]
    return value


def _previous(node: ir.Node, *op_types: str) -> ir.Node | None:
    value = _source(node.inputs[0])
    found = value.producer() if value else None
    return found if _is(found, op_types) else None


def _next(node: ir.Node, *op_types: str) -> ir.Node | None:
    """Past quantisers and changes of shape."""
    pending = readers(node.outputs[0])
    while pending:
        reader = pending.pop()
        if _is(reader, op_types):
            return reader
        if is_op(reader, *_QUANTISERS, "Unsqueeze", "Reshape"):
            pending += readers(reader.outputs[0])
    return None
