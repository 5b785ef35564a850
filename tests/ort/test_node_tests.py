"""ONNX's own tests of the standard operators, through ONNX Runtime."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases

import ropekit as rk
from tests.ort.models import census, open_session, run, run_profiled

KERNELS = {
    "RotaryEmbedding": "rotary_embedding",
    "RMSNormalization": "rms_normalization",
    "Range": "range",
    "IsInf": "is_inf",
    "IsNaN": "is_nan",
}
# Importing a module records its cases. collect_testcases() would run every operator's.
for module in ("rotaryembedding", "rmsnormalization", "rangeop", "isinf", "isnan"):
    importlib.import_module(f"{cases.__name__}.{module}")
CASES = [
    case
    for case in cases._NodeTestCases
    if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in KERNELS
]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(KERNELS)
    assert len(CASES) >= 37


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_passes_on_ropekits_kernel_and_without_the_library(case, device):
    kernel = KERNELS[case.model.graph.node[0].op_type]
    model = rk.onnx.optimize(case.model, claim="all")
    assert census(model) == {kernel: 1}
    for arrays, expected in case.data_sets:
        inputs = {i.name: as_array(x) for i, x in zip(model.graph.input, arrays, strict=True)}
        results, kernels = run_profiled(model, inputs, device)
        assert kernels == [(kernel, f"{device.upper()}ExecutionProvider")]
        for got in (*results, *run(open_session(model, library=False), inputs)):
            wanted = as_array(expected[0])
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), case.rtol, case.atol)
