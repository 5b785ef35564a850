"""Range, IsInf and IsNaN."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from ropekit import ops
from testing.arrays import BF16, FLOATS, FP16, FP32, assert_same_bits
from tests.ops.inputs import each_layout, place, run

FP8 = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
SMALL = [FP16, BF16, *(np.dtype(getattr(ml_dtypes, name)) for name in FP8)]
FP64 = np.dtype(np.float64)


def codes(dtype):
    """Every code of a small type. Of a wide one, every top 16 bits over several low bits."""
    bits = np.arange(1 << min(16, 8 * dtype.itemsize), dtype=f"u{dtype.itemsize}")
    if dtype.itemsize > 2:
        shift = 8 * dtype.itemsize - 16
        low = np.array([0, 1, (1 << shift) - 1], bits.dtype)
        bits = ((bits << bits.dtype.type(shift))[:, None] | low).ravel()
    return bits.view(dtype)


@np.errstate(invalid="ignore")
def check_predicates(device, x, layout="dense"):
    wide = x.astype(FP64)
    assert_same_bits(run("is_nan", device, x, layout=layout), np.isnan(wide))
    for positive, negative in itertools.product([0, 1], [0, 1]):
        expected = (wide == np.inf) & bool(positive) | (wide == -np.inf) & bool(negative)
        flags = {"detect_positive": positive, "detect_negative": negative}
        assert_same_bits(run("is_inf", device, x, layout=layout, **flags), expected)


@pytest.mark.parametrize("dtype", [*SMALL, FP32, FP64], ids=str)
def test_predicates_on_every_code(device, dtype):
    check_predicates(device, codes(dtype))


@pytest.mark.parametrize("dtype", [*SMALL, FP32, FP64], ids=str)
def test_predicates_on_every_instruction_set(cpu_target, dtype):
    check_predicates("cpu", codes(dtype))


@each_layout
@pytest.mark.parametrize("dtype", [np.dtype(ml_dtypes.float8_e5m2), BF16, FP32, FP64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (4099,), (300, 67), (3, 2, 5, 1, 3), (9, 64)])
def test_predicates_on_any_shape(device, layout, dtype, shape):
    values = np.random.default_rng(0).choice([1, np.nan, np.inf, -np.inf], shape)
    check_predicates(device, np.asarray(values).astype(dtype), layout)


def test_predicates_on_negative_and_zero_strides():
    x = np.float32([[np.nan, 1, 2], [3, 4, np.nan], [5, np.nan, 6]])
    for view in (x[::-1, ::-1], np.broadcast_to(x[:, None], (3, 200_000, 3))):
        assert_same_bits(ops.is_nan(view), np.isnan(view))


def scalars(dtype, *values):
    return [np.array(value, dtype) for value in values]


FLOAT_RANGES = [(0, 1000, 0.1), (5, -7.3, -0.37), (1, 1, 1), (3, 1, 1), (0, 5, 7), (-8, 6e4, 1)]


def check_float_range(device, dtype, values):
    inputs = scalars(dtype, *values)
    start, limit, delta = (value.astype(FP64 if dtype == FP64 else FP32) for value in inputs)
    steps = np.arange(np.ceil((float(limit) - float(start)) / float(delta))).astype(start.dtype)
    assert_same_bits(run("range", device, *inputs), (start + steps * delta).astype(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, FP64], ids=str)
@pytest.mark.parametrize("values", FLOAT_RANGES)
def test_range_of_floats(device, dtype, values):
    check_float_range(device, dtype, values)


@pytest.mark.parametrize("dtype", [*FLOATS, FP64], ids=str)
def test_range_on_every_instruction_set(cpu_target, dtype):
    for values in FLOAT_RANGES:
        check_float_range("cpu", dtype, values)


@pytest.mark.parametrize(
    ("values", "count"), [((0, 0.3, 0.1), 4), ((0, -0.3, -0.1), 4), ((-1e-9, 3, 1), 4)]
)
def test_range_counts_in_double(device, values, count):
    """In float32 each of these quotients would be exactly 3."""
    assert len(run("range", device, *scalars(FP32, *values))) == count


def test_range_takes_one_value_of_any_rank(device):
    start, limit, delta = np.int32([[2]]), np.int32([[[9]]]), np.array(3, np.int32)
    assert run("range", device, start, limit, delta).tolist() == [2, 5, 8]


def test_range_is_not_a_running_sum(device):
    assert run("range", device, *scalars(FP32, 0, 1e5, 0.1))[-1].item() == np.float32(99999.9)


def test_range_past_the_integers_of_float32(device):
    check_float_range(device, FP32, (0.5, 5.1e6, 0.3))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.int16, (-32768, 32767, 1)),
        (np.int16, (32767, -32768, -32768)),
        (np.int32, (-2_000_000_000, 2_000_000_000, 1_000_000_000)),
        (np.int32, (10, 4, -2)),
        (np.int32, (4, 10, -2)),
        (np.int32, (0, 1_000_003, 1)),
        (np.int64, (2**60, 2**60 + 3, 1)),
        (np.int64, (-(2**63), 2**63 - 1, 2**63 - 1)),
        (np.int64, (2**63 - 1, -(2**63), -(2**63))),
        (np.int64, (7, 7, 1)),
    ],
)
def test_range_of_integers_is_exact(device, dtype, values):
    expected = np.array(range(*values), dtype)
    assert_same_bits(run("range", device, *scalars(dtype, *values)), expected)
    assert_same_bits(run("range", device, *np.array(values, dtype)[:, None]), expected)


def test_range_refuses_device_scalars_under_capture(cuda):
    inputs = [place(value, cuda) for value in scalars(FP32, 0, 4, 1)]
    x = torch.zeros(5, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(NotImplementedError, match=r"depends on start.*CUDA graph capture"):
            ops.range(*inputs)
        flags = ops.is_nan(x)
    x[3] = torch.nan
    graph.replay()
    assert flags.tolist() == [False, False, False, True, False]


def test_cupy(cuda):
    cupy = pytest.importorskip("cupy")
    values = ops.range(*(cupy.asarray(value) for value in scalars(FP32, -1, 2, 1)))
    flags = ops.is_inf(1 / values)
    assert isinstance(flags, cupy.ndarray)
    assert flags.tolist() == [False, True, False]
    result = ops.rms_normalization(values, cupy.ones(3, FP32), epsilon=1 / 3)
    np.testing.assert_allclose(result.get(), [-1, 0, 1], rtol=1e-6)


def test_more_than_2_to_the_32_elements(cuda):
    count = 2**32 + 77
    x = torch.zeros(count + 1, dtype=torch.uint8, device=cuda)
    x[-2] = 0x7F
    for view in (x[:-1], x[1:]):
        flags = ops.is_nan(view.view(torch.float8_e4m3fn))
        assert flags[-3:].tolist() == (view[-3:] != 0).tolist()
        assert not flags[:-3].any()
    del x, view, flags
    values = ops.range(*(place(value, cuda) for value in scalars(BF16, 0, 1.5 * 2**32, 1)))
    assert (len(values), values[2**32].item(), values[-1].item()) == (3 << 31, 2**32, 3 << 31)
