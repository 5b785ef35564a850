"""Builds small models from ONNX's text format, and runs them in every element type."""

import ctypes
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import ropekit as rk
import ropekit.onnx

RNG = np.random.default_rng(0)
TOLERANCE = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 4e-2, "float64": 1e-12}


def floats(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def build(nodes, inputs, outputs, constants=None, opset=18, dynamic=None):
    """A model of `nodes`, typed after the arrays in `inputs`. `dynamic` names axes of inputs.

    `outputs` maps names to dtypes, or lists names that have the first input's.
    """
    graph = onnx.parser.parse_graph(f"model () => () {{ {nodes} }}")
    for name, array in inputs.items():
        shape = [(dynamic or {}).get(name, {}).get(i, n) for i, n in enumerate(array.shape)]
        graph.input.append(_declare(name, array.dtype, shape))
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(outputs, next(iter(inputs.values())).dtype)
    graph.output.extend(_declare(name, dtype, None) for name, dtype in outputs.items())
    used = {name for node in graph.node for name in node.input}
    for name, value in (constants or {}).items():
        if name in used:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    opsets = {"": opset} | {node.domain: 1 for node in graph.node if node.domain}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def _declare(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def census(model):
    """How often each operator occurs. ropekit's aliases count as the operator."""
    return Counter(
        node.op_type.rstrip("0123456789").rstrip("_") if node.domain == "ropekit" else node.op_type
        for node in model.graph.node
    )


def open_session(model, device="cpu", library=True, options=None, **provider_options):
    """Opens a model or a file as it is."""
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.intra_op_num_threads or 1
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(rk.onnx.library_path())
    if device == "cuda":
        provider_options["use_tf32"] = "0"
    provider = f"{device.upper()}ExecutionProvider"
    source = model if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(
        source, options, providers=[(provider, provider_options)], enable_fallback=False
    )
    assert provider in session.get_providers()
    return session


def run(session, inputs):
    """Like session.run, for bf16 and fp8 too."""
    arrays = {given.name: np.array(inputs[given.name], order="C") for given in session.get_inputs()}
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{array.itemsize}"), helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        for name, array in arrays.items()
    }
    results = []
    for value in session.run_with_ort_values(None, values):
        result = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
        if result.size:
            ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
        results.append(result)
    return results


def run_profiled(model, inputs, device):
    """The results with the library, and the (operator, provider) of each kernel that ran."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        session = open_session(model, device, options=options)
        results = run(session, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return results, [(kernel["op_name"], kernel["provider"]) for kernel in kernels]


def assert_close(actual, expected, tolerance=None):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        allowed = tolerance or TOLERANCE.get(got.dtype.name, 0)
        np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), allowed, allowed)


def check_rewrite(model, inputs, device="cpu", claim="faster", expected=None):
    """Returns the rewritten model, once it has matched with the library and without."""
    expected = expected or run(open_session(model, library=False), inputs)
    rewritten = rk.onnx.optimize(model, claim, device=device)
    assert_close(run(open_session(rewritten, device), inputs), expected)
    assert_close(run(open_session(rewritten, library=False), inputs), expected)
    return rewritten
