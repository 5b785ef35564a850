"""The rewriter's stages, in order."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ropekit.onnx._arguments import check_claim, parse_device
from ropekit.onnx._capture import capture_blockers
from ropekit.onnx._editor import DOMAIN, DOMAIN_VERSION, Editor
from ropekit.onnx._files import Source
from ropekit.onnx._graph import is_op, is_output
from ropekit.onnx._heads import fuse_heads
from ropekit.onnx._leftovers import report_leftovers
from ropekit.onnx._named import lower_contrib_opset, lower_opset, schema_of, take_named
from ropekit.onnx._norms import find_norms, fuse_norm
from ropekit.onnx._protos import NotRewritable, deserialize
from ropekit.onnx._repeats import remove_repeats
from ropekit.onnx._report import Finding, Report

_OLDEST_OPSET = 13  # function bodies share the model's opset
_UNVERSIONED = 1000  # what ONNX Runtime takes for the last version of a custom domain
_WHOLE = "the whole model"


@dataclass
class Result:
    source: Source
    report: Report
    model: ir.Model | None = None

    def to_proto(self) -> onnx.ModelProto:
        """The source's very own, if nothing was fused."""
        if self.model is None or not self.report.fused:
            return self.source.proto
        return ir.serde.serialize_model(self.model)


def rewrite(source: Source, claim: str, device: str | None) -> Result:
    check_claim(claim)
    kind = None if device is None else parse_device(device)[0]
    try:
        model = deserialize(source.proto, str(source.path or "the model"))
    except NotRewritable as reason:
        name = source.proto.graph.name or "graph"
        left = Finding(_WHOLE, name, str(reason))
        unknown = Finding(_WHOLE, name, "it was not examined")
        return Result(source, Report(left=[left], capture_blockers=[unknown]))
    if source.data or source.embedded:
        ir.external_data.set_base_dir(model.graph, source.folder or "")
    return Result(source, _rewrite(model, claim, kind), model)


def _rewrite(model: ir.Model, claim: str, device: str | None) -> Report:
    """Changes `model` in place."""
    # Once the library is registered, ONNX Runtime adds its domain to every model that it saves.
    if model.opset_imports.get(DOMAIN) == _UNVERSIONED and not any(
        node.domain == DOMAIN for node in ir.traversal.RecursiveGraphIterator(model.graph)
    ):
        del model.opset_imports[DOMAIN]
    if (version := model.opset_imports.get(DOMAIN, DOMAIN_VERSION)) != DOMAIN_VERSION:
        raise ValueError(
            f"the model uses version {version} of ropekit's operators, and this release has "
            f"version {DOMAIN_VERSION}: upgrade ropekit"
        )
    opset = model.opset_imports.setdefault("", _OLDEST_OPSET)
    editor = Editor(model, claim, device)
    if opset < _OLDEST_OPSET:
        reason = f"its opset is {opset}; convert it to {_OLDEST_OPSET} or later"
        editor.report.left.append(Finding(_WHOLE, model.graph.name or "graph", reason))
    else:
        with editor.editing():
            lowered = lower_opset(editor)
            _remove_identities(editor)
            norms = find_norms(editor)
            fuse_heads(editor, norms)
            for norm in norms.values():
                fuse_norm(norm, editor)
            remove_repeats(editor)
            take_named(editor, lowered)
            lower_contrib_opset(editor)
            report_leftovers(editor)
        _report_functions(editor)
    editor.report.capture_blockers = capture_blockers(editor)
    return editor.report


def _remove_identities(editor: Editor) -> None:
    """The TorchScript exporter leaves Casts to the same type in the middle of every pattern."""
    for node in editor.nodes():
        if is_op(node, "Cast", "Identity") and not is_output(node.outputs[0]):
            dtype = editor.facts[node.inputs[0]].dtype
            if dtype is not None and dtype == editor.facts[node.outputs[0]].dtype:
                editor.bypass(node)


def _report_functions(editor: Editor) -> None:
    """Another library may have a kernel for a function, so none is inlined."""
    for function in editor.model.functions.values():
        if function.domain != DOMAIN:
            for node in function:
                if schema_of(node) is not None or is_op(node, "ReduceMean", "Neg"):
                    reason = "functions are not entered; inline it with onnx.inliner first"
                    editor.leave(f"function {function.name}", node, reason)
                    break
