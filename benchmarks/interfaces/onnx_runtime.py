"""Workloads as graphs of ONNX Runtime's own fused nodes, and as ropekit rewrites those."""

from __future__ import annotations

from typing import Any

import onnx
import onnxruntime
from onnx import helper

import ropekit as rk
import ropekit.onnx
from benchmarks.common.harness import Call
from benchmarks.common.timing import OURS
from benchmarks.onnx.sessions import Bound, Setting, make_model
from benchmarks.workloads import EPS, Buffers, HiddenBuffers, LayerBuffers, verify

Graph = tuple[list[onnx.NodeProto], dict[str, Any], list[str]]  # nodes, inputs, outputs


def _hidden(buffers: HiddenBuffers) -> Graph:
    inputs = {"x": buffers.x[None], "weight": buffers.weight}
    if buffers.residual is None:
        return (
            [helper.make_node("RMSNormalization", list(inputs), ["y"], epsilon=EPS)],
            inputs,
            ["y"],
        )
    node = helper.make_node(
        "SkipSimplifiedLayerNormalization",
        ["x", "skip", "weight"],
        ["y", "", "", "sum"],
        domain="com.microsoft",
        epsilon=EPS,
    )
    return [node], inputs | {"skip": buffers.residual[None]}, ["y", "sum"]


def _layer(buffers: LayerBuffers) -> Graph:
    inputs = {"cos": buffers.table.cos, "sin": buffers.table.sin, "ids": buffers.positions[None]}
    nodes = [helper.make_node("Constant", [], ["flat"], value_ints=[0, 0, -1])]
    for name, x, norm in zip("qk", buffers.inputs, buffers.norms, strict=True):
        inputs[name], rows = x[None], name
        if norm:
            inputs[f"{name}_weight"], rows = norm.weight, f"{name}_normed"
            operands = [name, f"{name}_weight"]
            nodes.append(helper.make_node("RMSNormalization", operands, [rows], epsilon=EPS))
            nodes.append(helper.make_node("Reshape", [rows, "flat"], [rows := f"{name}_rows"]))
        else:
            inputs[name] = x[None].flatten(2)
        operands, heads = [rows, "cos", "sin", "ids"], x.shape[1]
        nodes.append(
            helper.make_node("RotaryEmbedding", operands, [f"{name}_out"], num_heads=heads)
        )
    return nodes, inputs, ["q_out", "k_out"]


def calls(buffers: Buffers) -> dict[str, Call]:
    """Each run waits for the device. ONNX has no paged cache or gate, and nothing in place."""
    setting = Setting(buffers.device)
    if setting.provider not in onnxruntime.get_available_providers():
        return {}
    if isinstance(buffers, HiddenBuffers):
        if buffers.hidden.gate or buffers.hidden.fp32_residual:
            return {}
        (nodes, tensors, outputs), shapes = _hidden(buffers), [buffers.x.shape] * 2
    elif not isinstance(buffers, LayerBuffers) or buffers.layer.inplace or buffers.layer.cache:
        return {}
    else:
        (nodes, tensors, outputs), shapes = _layer(buffers), [x.shape for x in buffers.inputs]
    inputs = {name: x.cpu().contiguous().numpy() for name, x in tensors.items()}
    stock = make_model(nodes, inputs, dict.fromkeys(outputs, inputs[nodes[-1].input[1]].dtype))
    models = {OURS: rk.onnx.optimize(stock, "all", device=buffers.device), "stock": stock}
    bound = {name: Bound(setting.open(m), inputs, buffers.device) for name, m in models.items()}
    for each in bound.values():
        results = tuple(
            each.outputs[name].view(s) for name, s in zip(outputs, shapes, strict=False)
        )
        verify(buffers, lambda results=results: results, exact=False)
    return {name: each.run for name, each in bound.items()}
