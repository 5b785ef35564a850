"""ONNX's own node tests, through ropekit.ops."""

import importlib
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

from ropekit import ops
from testing.arrays import to_numpy
from tests.ops.inputs import run

COUNTS = {"RotaryEmbedding": 8, "RMSNormalization": 19, "Range": 4, "IsInf": 4, "IsNaN": 2}
NAMES = {s.onnx_name: name for name, s in ops.schemas().items() if s.onnx_domain == ""}


def node_tests():
    # Importing a module makes its cases. collect_testcases() would make every operator's.
    for module in ("rotaryembedding", "rmsnormalization", "rangeop", "isinf", "isnan"):
        importlib.import_module(f"{node.__name__}.{module}")
    cases = [case for case in node._NodeTestCases if "_expanded" not in case.name]
    return [case for case in cases if case.model.graph.node[0].op_type in COUNTS]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_none_is_missing():
    found = Counter(case.model.graph.node[0].op_type for case in node_tests())
    assert found >= Counter(COUNTS)


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_node(device, case):
    (operator,) = case.model.graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
    ((inputs, (expected,)),) = case.data_sets
    inputs, expected = [np.asarray(as_array(value)) for value in inputs], as_array(expected)
    actual = to_numpy(run(NAMES[operator.op_type], device, *inputs, **attributes))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), case.rtol, case.atol)
