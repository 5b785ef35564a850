"""Finds what keeps ONNX Runtime from replaying a model as a CUDA graph."""

import re
from collections.abc import Container

import onnx_ir as ir

from ropekit import ops
from ropekit.onnx._editor import DOMAIN, Editor, label
from ropekit.onnx._graph import is_op
from ropekit.onnx._report import Finding

# From this input on, the CUDA provider reads an operator's inputs in host memory.
_FIRST_HOST_INPUT = {
    **dict.fromkeys(["Range", "ConstantOfShape"], 0),
    **dict.fromkeys(["Reshape", "Expand", "Slice", "Tile", "Squeeze", "Unsqueeze", "Split"], 1),
    **dict.fromkeys(["Pad", "TopK", "Trilu", "CumSum", "ReduceSum", "ReduceMean"], 1),
}
_TOTAL_SEQUENCE_LENGTH = 6  # of GroupQueryAttention
_DATA_DEPENDENT = ("NonZero", "Unique", "Compress", "NonMaxSuppression")


def capture_blockers(editor: Editor) -> list[Finding]:
    facts = editor.facts
    blockers = []
    fixed: set[ir.Value] = set()  # folded into constants when the session is created
    sizes: set[ir.Value] = set()  # computed on the host from shapes, on every run
    for node in editor.model.graph:
        varying = {
            index: value
            for index, value in enumerate(node.inputs)
            if value
            and value not in fixed
            and (not value.is_initializer() or value.is_graph_input())
        }
        on_host = _host_inputs(node)
        host = [value for index, value in varying.items() if index in on_host]
        data = [value for index, value in varying.items() if index not in on_host]

        reason = None
        if is_op(node, "If", "Loop", "Scan"):
            reason = "control flow is decided on the host"
        elif facts.integers(node.outputs[0]) is not None or not (varying or node.domain):
            fixed.update(node.outputs)
        elif is_op(node, "Shape", "Size") or (
            set(varying.values()) <= sizes
            and (data or facts[node.outputs[0]].contents is not None)
            and not node.domain
        ):
            sizes.update(node.outputs)
        elif is_op(node, *_DATA_DEPENDENT):
            reason = "its output's shape depends on its input's values"
        elif not set(host) <= sizes:
            reason = "it reads a value on the host that is not a constant or a size"
        elif sizes.intersection(data):
            reason = "a size is copied to the GPU on every run; fix the model's input shapes"
        if reason is not None:
            blockers.append(Finding(node.op_type, label(node), reason))
    return blockers


def _host_inputs(node: ir.Node) -> Container[int]:
    if node.domain == DOMAIN:
        schema = ops.schemas().get(re.sub(r"_\d+$", "", node.op_type))
        return [schema.inputs.index(name) for name in schema.host_inputs] if schema else []
    if node.op_type == "GroupQueryAttention":
        return [_TOTAL_SEQUENCE_LENGTH]
    return range(_FIRST_HOST_INPUT.get(node.op_type, len(node.inputs)), len(node.inputs))
