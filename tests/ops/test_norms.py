"""The norm operators against the reference, bit for bit."""

import itertools
import math

import numpy as np
import pytest

import ropekit as rk
from testing import reference
from testing.arrays import BF16, FLOATS, FP16, FP32, assert_same_bits, to_numpy
from tests.ops.inputs import each_dtype, each_layout, normal, positions, run, tables

ROWS = 40


def normalised(x, scale, axis=-1, eps=1e-5, dtype=None, divide=False):
    """Returns the result and 1 / rms, for any scale that broadcasts to x."""
    outer = x.shape[:axis]
    rows = x.astype(FP32).reshape(math.prod(outer), -1)
    rms = reference.root_mean_square(rows, rk.Norm(None, eps))
    with np.errstate(all="ignore"):
        unit = (rows / rms if divide else rows * (1 / rms)).reshape(x.shape)
        result = (unit if scale is None else unit * scale.astype(FP32)).astype(dtype or x.dtype)
        return result, (1 / rms).reshape(outer + (1,) * (x.ndim - len(outer)))


@each_dtype
@pytest.mark.parametrize(("prefill", "fp32"), list(itertools.product([0, 1], [0, 1])))
@pytest.mark.parametrize(
    ("stride", "start", "width", "dim"),
    [(128, 0, 0, 128), (512, 0, 256, 64), (140, 3, 128, 64), (9, 2, 7, 2), (1100, 0, 0, 1028)],
)
def test_rms_norm_rotary(device, dtype, prefill, fp32, stride, start, width, dim):
    x, ids = normal((2, 5, 3, stride), dtype), positions((2, 5), ROWS)
    scale = normal(width or stride, FP32, 4)
    cos, sin = tables((ROWS, dim // 2), dtype)
    norm, _ = normalised(x[..., start : start + len(scale)], scale, eps=1e-6, divide=not prefill)
    rounding = "fp32" if fp32 and not prefill else "stepwise"
    expected = reference.rotate(norm, cos[ids], sin[ids], rounding=rounding).reshape(2, 5, -1)
    arguments = ("rms_norm_rotary", device, x, scale, ids, cos, sin)
    options = {
        "rotary_embedding_dim": dim, "input_start": start, "input_width": width,
        "prefill_numerics": prefill, "use_fp32_arithmetic": fp32,
    }  # fmt: skip
    assert_same_bits(run(*arguments, **options), expected)
    result, widened = run(*arguments, return_normalized=True, **options)
    assert_same_bits(result, expected)
    assert_same_bits(widened, norm.astype(FP32))


@each_layout
@pytest.mark.parametrize("flatten", [0, 1])
@pytest.mark.parametrize("base", [None, (), (1,), (1, 1)])
def test_rms_norm_rotary_positions(device, layout, flatten, base):
    x, scale = normal((3, 4, 2, 64), BF16), normal(64, FP32, 4)
    cos, sin = tables((ROWS, 16), BF16)
    shape = (1, 12) if flatten else (3, 4)
    first = ROWS - shape[1]
    ids = positions(shape, ROWS) if base is None else first + np.indices(shape)[1]
    norm, _ = normalised(x, scale, eps=1e-6, divide=True)
    expected = reference.rotate(norm.reshape(*shape, 2, 64), cos[ids], sin[ids])
    given = ids if base is None else np.full(base, first)
    result, widened = run(
        "rms_norm_rotary", device, x, scale, given, cos, sin,
        rotary_embedding_dim=32, flatten_batch=flatten, return_normalized=True, layout=layout,
    )  # fmt: skip
    assert_same_bits(result, expected.reshape(*shape, 128))
    assert_same_bits(widened, norm.astype(FP32))


def test_every_token_is_bad_unless_the_whole_run_fits(device):
    x, scale = normal((2, 3, 1, 8), BF16), normal(8, FP32)
    arguments = ("rms_norm_rotary", device, x, scale, np.array([3]), *tables((8, 4), BF16))
    options = {"rotary_embedding_dim": 8, "flatten_batch": 1}
    norm, _ = normalised(x, scale, eps=1e-6, divide=True)
    assert_same_bits(run(*arguments, bad_position="keep", **options), norm.reshape(1, 6, 8))
    with pytest.raises(IndexError, match="3"):  # noqa: PT012
        run(*arguments, **options)
        rk.check()


@each_dtype
@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scale_shape", [None, (72,), (3 * 72,), (3, 72)])
@pytest.mark.parametrize(("exact", "prefill"), [(0, 0), (1, 0), (1, 1)])
def test_branchwise_rms_norm(device, dtype, scale_dtype, scale_shape, exact, prefill):
    x = normal((2, 5, 3, 72), dtype)
    scale = scale_shape and normal(scale_shape, scale_dtype, 4)
    weight = scale_shape and scale.reshape(-1, 72)
    expected, _ = normalised(x, weight, divide=exact and not prefill)
    options = {"use_onnx_arithmetic": exact, "prefill_numerics": prefill}
    assert_same_bits(run("branchwise_rms_norm", device, x, scale, **options), expected)
    flat = run("branchwise_rms_norm", device, x.reshape(10, -1), scale, num_branches=3, **options)
    assert_same_bits(flat, expected.reshape(10, -1))


@each_dtype
@each_layout
@pytest.mark.parametrize(("start", "width"), [(0, 0), (3, 128), (64, 1), (8, 2048)])
def test_branchwise_slice_and_second_output(device, dtype, layout, start, width):
    x, scale = normal((2, 3, 2, 4, 2060), dtype), normal((4, width or 2060), FP32, 4)
    expected, _ = normalised(x[..., start : start + scale.shape[1]], scale, divide=True)
    result, widened = run(
        "branchwise_rms_norm", device, x, scale, use_onnx_arithmetic=1,
        input_start=start, input_width=width, return_fp32=True, layout=layout,
    )  # fmt: skip
    assert_same_bits(result, expected)
    assert_same_bits(widened, expected.astype(FP32))


@each_dtype
@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 96, 4096, 5001])
def test_the_result_has_the_dtype_of_the_scale(device, dtype, scale_dtype, width):
    x, scale = normal((4, 6, width), dtype), normal(width, scale_dtype, 4)
    expected, inverse = normalised(x, scale, dtype=scale_dtype)
    assert_same_bits(run("rms_normalization", device, x, scale), expected)
    both = run("simplified_layer_normalization", device, x, scale, return_inv_std_var=True)
    assert_same_bits(both[0], expected)
    assert_same_bits(both[1], inverse)


@each_layout
@pytest.mark.parametrize("axis", [0, 1, 2, -2, -1])
def test_every_axis_with_every_broadcast_of_the_scale(device, layout, axis):
    x = normal((2, 3, 4, 5, 24), FP16)
    shapes = [*itertools.product(*((1, size) for size in x.shape)), (), (24,), (5, 1)]
    for shape in shapes:
        scale = normal(shape, FP16, 4)
        options = {"axis": axis, "epsilon": 0.1, "return_inv_std_var": True, "layout": layout}
        results = run("simplified_layer_normalization", device, x, scale, **options)
        for result, expected in zip(results, normalised(x, scale, axis, 0.1), strict=True):
            assert_same_bits(result, expected, f"scale {shape}")


@pytest.mark.parametrize("stash_type", [0, 1, 10, 11])
def test_special_rows(device, stash_type):
    x = np.float32([[0, 0], [np.nan, 1], [np.inf, 1], [1e30, 1e30]])
    result = run("rms_normalization", device, x, np.ones(2, FP32), stash_type=stash_type)
    assert_same_bits(result, np.float32([[0, 0], [np.nan, np.nan], [np.nan, 0], [0, 0]]))
    large = run("rms_normalization", device, np.float16([6e4, -6e4]), np.ones(2, FP16))
    assert large.tolist() == [1, -1]


@each_dtype
@each_layout
@pytest.mark.parametrize("width", [40, 1024, 4100])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(
    ("outer", "skip_outer"),
    [((2, 3), (2, 3)), ((2, 3), (1, 3)), ((2, 3), (3,)), ((8,), (8,)), ((5,), (1, 5))],
)
def test_skip_norm(device, dtype, layout, width, with_bias, outer, skip_outer):
    x, skip = normal((*outer, width), dtype), normal((*skip_outer, width), dtype, 1)
    gamma, bias = normal(width, dtype, 2), normal(width, dtype, 3) if with_bias else None
    total = (x.astype(FP32) + skip.astype(FP32)).reshape(x.shape)
    total = total + bias.astype(FP32) if with_bias else total
    y, inverse = normalised(total, gamma, eps=1e-12, dtype=dtype)
    arguments = ("skip_simplified_layer_normalization", device, x, skip, gamma, bias)
    assert_same_bits(run(*arguments, layout=layout), y)
    results = run(*arguments, return_statistics=True, return_sum=True, layout=layout)
    expected = (y, np.zeros_like(inverse), inverse, total.astype(dtype))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_a_row_does_not_depend_on_the_batch(device):
    x, scale = normal((4096, 256), BF16), normal(256, BF16, 4)
    chunks = [run("rms_normalization", device, x[i : i + 255], scale) for i in range(0, 4096, 255)]
    whole = run("rms_normalization", device, x, scale)
    assert_same_bits(np.concatenate([to_numpy(chunk) for chunk in chunks]), whole)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty_input(device, shape):
    x, scale = np.zeros(shape, FP32), np.ones(shape[-1], FP32)
    assert run("rms_normalization", device, x, scale).shape == shape
    assert run("branchwise_rms_norm", device, x, scale).shape == shape
    assert run("skip_simplified_layer_normalization", device, x, x, scale).shape == shape


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_rms_norm_rotary(device, shape):
    inputs = (np.zeros(shape, FP32), np.ones(8, FP32), np.array([0]), *tables((4, 4), FP32))
    result = run("rms_norm_rotary", device, *inputs, rotary_embedding_dim=8)
    assert result.shape == (*shape[:2], shape[2] * 8)
