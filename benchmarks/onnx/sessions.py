"""Times a stock ONNX Runtime session beside ropekit's, on bound buffers, after comparing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper

import ropekit as rk
import ropekit.onnx
from benchmarks.common import harness

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Setting:
    device: str
    threads: int = 1
    graph: bool = False  # enable_cuda_graph
    seconds: float = 0.1
    slack: float = 0  # relative error that is allowed besides the type's

    @property
    def provider(self) -> str:
        return f"{self.device.upper()}ExecutionProvider"

    def open(
        self, model: onnx.ModelProto | Path, sizes: Mapping[str, int] | None = None
    ) -> onnxruntime.InferenceSession:
        """With all of ONNX Runtime's optimisations. A CUDA graph needs the `sizes` fixed."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = self.threads
        options.register_custom_ops_library(rk.onnx.library_path())
        for name, size in (sizes or {}).items() if self.graph else ():
            options.add_free_dimension_override_by_name(name, size)
        settings = {"enable_cuda_graph": "1"} if self.graph else {}
        source = model if isinstance(model, Path) else model.SerializeToString()
        session = onnxruntime.InferenceSession(
            source, options, providers=[(self.provider, settings)], enable_fallback=False
        )
        assert self.provider in session.get_providers()
        return session


class Bound:
    """A session with its inputs and outputs in place on the device."""

    def __init__(self, session: onnxruntime.InferenceSession, inputs: Inputs, device: str) -> None:
        self.session, self.binding = session, session.io_binding()
        self.inputs = {
            given.name: torch.from_numpy(inputs[given.name]).to(device)
            for given in session.get_inputs()
        }
        for name, tensor in self.inputs.items():
            self.binding.bind_input(name, *self._place(tensor))
        # The first run, outside any CUDA graph, finds the outputs' shapes.
        uncaptured = onnxruntime.RunOptions()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        names = [output.name for output in session.get_outputs()]
        results = session.run(names, {name: inputs[name] for name in self.inputs}, uncaptured)
        self.outputs = {
            name: torch.zeros_like(torch.from_numpy(result), device=device)
            for name, result in zip(names, results, strict=True)
        }
        for name, tensor in self.outputs.items():
            self.binding.bind_output(name, *self._place(tensor))
        if device != "cpu":
            torch.cuda.synchronize()
        for _ in range(4):  # ONNX Runtime captures after a few plain runs
            self.run()

    @staticmethod
    def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        return tensor.device.type, 0, dtype, list(tensor.shape), tensor.data_ptr()

    def run(self) -> None:
        """Returns when the device has finished."""
        self.session.run_with_iobinding(self.binding)


def make_model(
    nodes: Sequence[onnx.NodeProto], inputs: Inputs, outputs: Mapping[str, np.dtype[Any]]
) -> onnx.ModelProto:
    def value(name: str, dtype: np.dtype[Any], shape: Sequence[int] | None = None) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    given = [value(name, x.dtype, x.shape) for name, x in inputs.items()]
    graph = helper.make_graph(nodes, "timed", given, [value(*each) for each in outputs.items()])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=11, opset_imports=opsets)


def compare(stock: Bound, ours: Bound, seconds: float, slack: float = 0) -> tuple[float, float]:
    """Microseconds per run of each. They take turns, so that drift touches both."""
    narrow = any(tensor.dtype == torch.float16 for tensor in ours.inputs.values())
    for name, actual in ours.outputs.items():
        expected = stock.outputs[name].float()
        error = (actual.float() - expected).norm() / expected.norm().clamp(min=1e-30)
        allowed = 2e-2 if narrow else 5e-3 if actual.is_cuda else 1e-4
        assert error < allowed + slack, (name, error)
    turns = [[harness.cpu_time([b.run], seconds / 2) for b in (stock, ours)] for _ in range(2)]
    return min(turn[0] for turn in turns), min(turn[1] for turn in turns)


def title(what: str, setting: Setting) -> str:
    torch.set_num_threads(setting.threads)
    hardware = harness.describe(setting.device).partition(", torch")[0]
    graph = ", CUDA graph" if setting.graph else ""
    return f"{what} (ONNX Runtime {onnxruntime.__version__}, {hardware}{graph})"


def repeated(model: onnx.ModelProto, copies: int, shared: tuple[str, ...]) -> onnx.ModelProto:
    """Side-by-side copies of a graph, which hide the cost of a run. Names gain a prefix "N/"."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.graph.Clear()
    result.graph.name = "repeated"
    for index in range(copies):
        copy = onnx.compose.add_prefix_graph(model.graph, f"{index}/")
        for node in copy.node:
            for position, name in enumerate(node.input):
                if name.partition("/")[2] in shared:
                    node.input[position] = name.partition("/")[2]
        own = [value for value in copy.input if value.name.partition("/")[2] not in shared]
        del copy.input[:]
        copy.input.extend(own)
        result.graph.MergeFrom(copy)
    result.graph.input.extend(value for value in model.graph.input if value.name in shared)
    return result


def repeated_inputs(inputs: Inputs, copies: int, shared: tuple[str, ...]) -> Inputs:
    own = {
        f"{i}/{name}": x.copy()
        for i in range(copies)
        for name, x in inputs.items()
        if name not in shared
    }
    return own | {name: inputs[name] for name in shared}
