"""Range's length, and the shapes that ropekit takes beyond stock ONNX Runtime's."""

import numpy as np
import pytest

import ropekit as rk
from ropekit import ops
from testing.arrays import BF16, FP16, FP32
from tests.ort.models import build, census, check_rewrite, floats, open_session, run

IDS = np.array([[3, 0, 7], [1, 2, 9]])
RANGE = "y = Range(start, limit, delta)"


def scalars(numbers, dtype, shape=()):
    names = ("start", "limit", "delta")
    return {name: np.full(shape, x, dtype) for name, x in zip(names, numbers, strict=True)}


@pytest.mark.parametrize("opset", [23, 27])
@pytest.mark.parametrize(
    ("numbers", "count"), [((0, 0.3, 0.1), 4), ((0, -0.3, -0.1), 4), ((0.1, 0.4, 0.1), 3)]
)
def test_range_has_stocks_length(numbers, count, opset, device):
    inputs = scalars(numbers, FP32)
    expected = run(open_session(build(RANGE, inputs, ["y"], opset=23), library=False), inputs)
    assert len(expected[0]) == count
    model = build(RANGE, inputs, ["y"], opset=opset)
    assert census(check_rewrite(model, inputs, device, "all", expected)) == {"range": 1}


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16, np.float64, np.int16, np.int64], ids=str)
def test_range_of_matrices(dtype, device):
    inputs = scalars((1, 9, 2), dtype, (1, 1))
    expected = [np.array([1, 3, 5, 7], dtype)]
    opset = 27 if dtype in (FP16, BF16) else 23
    check_rewrite(build(RANGE, inputs, ["y"], opset=opset), inputs, device, expected=expected)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("flat", ["ids", "tables"])
def test_a_rotation_whose_batch_and_tokens_are_one_axis(flat, dtype, device):
    """Beside a node of the usual shapes, and a Transpose that could be fused with it."""
    x, cos, sin = (floats(*shape, dtype=dtype) for shape in [(2, 4, 3, 16), (12, 8), (12, 8)])
    y = ops.rotary_embedding(x, cos, sin, IDS)
    if flat == "ids":
        usual, odd = [cos, sin, IDS], [cos, sin, IDS.ravel()]
    else:
        usual, odd = ([cos[ids], sin[ids]] for ids in (IDS, IDS.ravel()))
    a, b = ({f"{n}{i}": v for i, v in enumerate(vs)} for n, vs in (("a", usual), ("b", odd)))
    nodes = f"""
        y = RotaryEmbedding(x, {", ".join(a)})
        r = RotaryEmbedding(x, {", ".join(b)})
        t = Transpose <perm = [0, 2, 1, 3]> (r)
    """
    inputs = {"x": x, **a, **b}
    model = build(nodes, inputs, ["y", "t"], opset=23)
    check_rewrite(model, inputs, device, "all", [y, y.transpose(0, 2, 1, 3)])
    assert census(rk.onnx.optimize(model))["rotary_embedding"] == 1 + (dtype == BF16)
