"""The three ONNX rotary operators and rotary_stride against the reference, bit for bit."""

import numpy as np
import pytest
import torch

import ropekit as rk
from ropekit import ops
from testing import reference
from testing.arrays import BF16, FP16, FP32, assert_same_bits, to_numpy
from tests.ops.inputs import each_dtype, each_layout, normal, place, positions, run, tables

ROWS = 40


def rotated(x, cos, sin, interleaved=0, rounding="fp32"):
    """x is [B, N, S, D], and the tables are [B, S, R/2]."""
    pairing = "interleaved" if interleaved else "half"
    return reference.rotate(x.swapaxes(1, 2), cos, sin, pairing, 0, rounding).swapaxes(1, 2)


def rank3(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


@each_dtype
@each_layout
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("width", "dim"), [(128, 0), (80, 32), (7, 4), (2, 0), (1030, 1026)])
def test_rotary_embedding(device, dtype, layout, interleaved, width, dim):
    x, ids = normal((2, 3, 5, width), dtype), positions((2, 5), ROWS)
    cos, sin = tables((ROWS, (dim or width) // 2), dtype)
    expected = rotated(x, cos[ids], sin[ids], interleaved)
    options = {"interleaved": interleaved, "rotary_embedding_dim": dim, "layout": layout}
    assert_same_bits(run("rotary_embedding", device, x, cos, sin, ids, **options), expected)
    assert_same_bits(run("rotary_embedding", device, x, cos[ids], sin[ids], **options), expected)
    flat = run("rotary_embedding", device, rank3(x), cos, sin, ids, num_heads=3, **options)
    assert_same_bits(flat, rank3(expected))


@each_layout
@pytest.mark.parametrize(("batch", "tokens"), [(2, 5), (1, 5), (3, 1), (1, 1), (2, 0)])
def test_batch_and_tokens_may_be_one_axis(device, layout, batch, tokens):
    x, ids = normal((batch, 3, tokens, 64), FP16), positions((batch, tokens), ROWS)
    cos, sin = tables((ROWS, 32), FP16)
    expected, flat = rotated(x, cos[ids], sin[ids]), ids.ravel()
    for inputs in (cos, sin, flat), (cos[flat], sin[flat]):
        assert_same_bits(run("rotary_embedding", device, x, *inputs, layout=layout), expected)


def test_rank_3_input_has_its_heads_last(device):
    x, ids = normal((2, 3, 32), FP32), positions((2, 3), ROWS)
    cos, sin = tables((ROWS, 4), FP32)
    flat = run("rotary_embedding", device, x, cos, sin, ids, num_heads=4)
    heads = run("rotary_embedding", device, x.reshape(2, 3, 4, 8).swapaxes(1, 2), cos, sin, ids)
    assert_same_bits(flat, rank3(to_numpy(heads)))


def test_num_heads_is_ignored_for_rank_4_and_tokens_may_outnumber_rows(device):
    x, ids = normal((1, 2, 9, 8), FP32), positions((1, 9), 4).astype(np.int32)
    cos, sin = tables((4, 4), FP32)
    result = run("rotary_embedding", device, x, cos, sin, ids, num_heads=7)
    assert_same_bits(result, rotated(x, cos[ids], sin[ids]))


def test_channels_past_the_rotation_keep_their_bits(device):
    x = np.arange(0x7F81, 0x7F81 + 72, dtype=np.uint16).view(BF16).reshape(1, 1, 1, 72)
    cos, sin = tables((1, 1, 4), BF16)
    result = to_numpy(run("rotary_embedding", device, x, cos, sin, rotary_embedding_dim=8))
    assert (result.view(np.uint16) == x.view(np.uint16))[..., 8:].all()


@each_dtype
@pytest.mark.parametrize("fp32", [0, 1])
@pytest.mark.parametrize("base", [None, (), (1,)])
def test_contrib_rotary_embedding(device, dtype, fp32, base):
    x = normal((2, 3, 5, 64), dtype)
    cos, sin = tables((ROWS, 32), dtype)
    ids = positions((2, 5), ROWS) if base is None else np.arange(ROWS - 5, ROWS)[None]
    given = ids if base is None else np.full(base, ROWS - 5)
    expected = rotated(x, cos[ids], sin[ids], rounding="fp32" if fp32 else "stepwise")
    options = {"use_fp32_arithmetic": fp32, "scale": 3.0}
    name = "contrib_rotary_embedding"
    assert_same_bits(run(name, device, x, given, cos, sin, **options), expected)
    # Without num_heads, the tables give the width of a head.
    assert_same_bits(run(name, device, rank3(x), given, cos, sin, **options), rank3(expected))


def test_packed_batching_allows_more_tokens_than_rows(device):
    x, ids = normal((1, 2, 9, 16), FP16), positions((1, 9), 4)
    cos, sin = tables((4, 4), FP16)
    options = {"is_packed_batching": 1, "rotary_embedding_dim": 8, "num_heads": 2, "interleaved": 1}
    result = run("contrib_rotary_embedding", device, x, ids, cos, sin, **options)
    assert_same_bits(result, rotated(x, cos[ids], sin[ids], interleaved=1))


@each_dtype
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("mrope_layout", [0, 1])
@pytest.mark.parametrize(
    ("sections", "scale"), [((24, 20, 20), 1.0), ((11, 11, 10), 1.3), ((0, 4, 1), 0.7)]
)
def test_m_rotary_embedding(device, dtype, interleaved, mrope_layout, sections, scale):
    pairs = sum(sections)
    x, ids = normal((2, 3, 5, 128), dtype), positions((3, 2, 5), ROWS)
    cos, sin = tables((ROWS, pairs), dtype)
    columns = np.arange(pairs)
    axes = np.repeat([0, 1, 2], sections)
    if mrope_layout == 1:
        axes = np.where(columns < 3 * np.array(sections)[columns % 3], columns % 3, 0)
    index = np.moveaxis(ids[axes], 0, -1), columns
    c, s = ((t[index].astype(FP32) * np.float32(scale)).astype(dtype) for t in (cos, sin))
    result = run(
        "m_rotary_embedding", device, x, ids, cos, sin,
        mrope_section=sections, mrope_layout=mrope_layout, interleaved=interleaved,
        scale=scale, num_heads=3, rotary_embedding_dim=2 * pairs,
    )  # fmt: skip
    assert_same_bits(result, rotated(x, c, s, interleaved))


def test_every_row_of_multimodal_positions_is_read(device):
    table = rk.Table.from_frequencies([1, 1, 1], rows=4)
    x, ids = np.float32([[[[1, 1, 1, 0, 0, 0]]]]), np.array([1, 2, 3]).reshape(3, 1, 1)
    result = run("m_rotary_embedding", device, x, ids, table.cos, table.sin, mrope_section=[1] * 3)
    expected = [0.5403, -0.4161, -0.9900, 0.8415, 0.9093, 0.1411]
    np.testing.assert_allclose(to_numpy(result).ravel(), expected, atol=1e-4)


def test_any_head_width_works(device):
    table = rk.Table.from_frequencies(np.ones(40), rows=2)
    x = np.eye(80, dtype=FP32)[:1].reshape(1, 1, 1, 80)
    result = run("rotary_embedding", device, x, table.cos, table.sin, np.array([[1]]))
    np.testing.assert_allclose(to_numpy(result).ravel()[[0, 40]], [0.5403, 0.8415], atol=1e-4)


def bad_calls():
    """Calls on x [1, 3, 1, 8] or its like, and which of the three tokens are bad."""
    x, ids = normal((1, 1, 3, 8), FP16), np.array([[7, 8, -1]])
    cos, sin = tables((8, 4), FP16)
    streams = np.stack([ids * 0, ids * 0, ids])
    return [
        ("rotary_embedding", (x, cos, sin, ids), {}, [0, 1, 1]),
        ("contrib_rotary_embedding", (x, ids, cos, sin), {}, [0, 1, 1]),
        ("contrib_rotary_embedding", (x, np.array([6]), cos, sin), {}, [1, 1, 1]),
        ("contrib_rotary_embedding", (x, np.array(-1), cos, sin), {}, [1, 1, 1]),
        # The bad stream's section is empty.
        ("m_rotary_embedding", (x, streams, cos, sin), {"mrope_section": (2, 2, 0)}, [0, 1, 1]),
    ]


@pytest.mark.parametrize(("name", "inputs", "options", "bad"), bad_calls())
def test_bad_positions(device, name, inputs, options, bad):
    bad = np.array(bad, bool)
    kept = to_numpy(run(name, device, *inputs, bad_position="keep", **options))
    assert ((kept == inputs[0]).all(axis=-1).ravel() == bad).all()
    rk.check()
    if device == "cpu":
        with pytest.raises(IndexError, match=f"{name}: .*8"):
            run(name, device, *inputs, **options)
        return
    poisoned = to_numpy(run(name, device, *inputs, **options))
    assert (np.isnan(poisoned).all(axis=-1).ravel() == bad).all()
    with pytest.raises(IndexError):
        rk.check()


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 0, 3, 8), (2, 2, 0, 8), (2, 2, 3, 0)])
def test_empty_input(device, shape):
    x, ids = np.zeros(shape, FP32), np.zeros((shape[0], shape[2]), np.int64)
    cos, sin = tables((ROWS, shape[3] // 2), FP32)
    sections = (shape[3] // 2, 0, 0)
    results = [
        run("rotary_embedding", device, x, cos, sin, ids),
        run("contrib_rotary_embedding", device, x, ids, cos, sin),
        run("m_rotary_embedding", device, x, np.stack([ids] * 3), cos, sin, mrope_section=sections),
    ]
    assert [result.shape for result in results] == [shape] * 3


def round_ties_away(values, dtype):
    nearest = values.astype(dtype)
    mirrored = 2 * values.astype(np.float64) - nearest.astype(np.float64)
    is_tie = mirrored.astype(dtype).astype(np.float64) == mirrored
    return np.where(is_tie & (abs(mirrored) > abs(values)), mirrored.astype(dtype), nearest)


def stride_reference(x, sin, cos, out, dim, ids):
    half = dim // 2
    a, b = x[..., -dim:-half].astype(FP32), x[..., -half:].astype(FP32)
    c, s = (table[np.maximum(ids, 0)][:, :, None].astype(FP32) for table in (cos, sin))
    first, second = a * c[..., :half] - b * s[..., half:], b * c[..., half:] + a * s[..., :half]
    new = round_ties_away(np.concatenate([first, second], axis=-1), x.dtype)
    expected = out.copy()
    expected[ids >= 0, :, -dim:] = new[ids >= 0]
    return expected


@each_layout
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("stride", "dim"), [(192, 64), (64, 64), (13, 6)])
@pytest.mark.parametrize("past", [None, [7, -2, -9]])
@pytest.mark.parametrize("inplace", [False, True])
def test_rotary_stride(device, layout, dtype, stride, dim, past, inplace):
    x = normal((3, 5, 4, stride), dtype)
    out = x if inplace else normal(x.shape, dtype, 9)
    cos, sin = tables((ROWS, dim), dtype)
    ids = np.array(past or [0, 5, 10])[:, None] + np.arange(5)
    source, sine, cosine = (place(array, device, layout) for array in (x, sin, cos))
    target = source if inplace else place(out, device, layout)
    lengths = past and place(np.int32(past), device, layout)
    assert ops.rotary_stride(source, sine, cosine, target, dim, lengths) is target
    assert_same_bits(target, stride_reference(x, sin, cos, out, dim, ids))


def test_rotary_stride_rounds_ties_away_from_zero(device):
    # 1 + 2^-8 is halfway between two bfloat16 values, and the even one is 1.
    x = torch.tensor([1, 1, -1, -1], dtype=torch.bfloat16, device=device).reshape(1, 1, 2, 2)
    cos, sin = (x.new_tensor([row]) for row in ([1, 1], [2**-8, -(2**-8)]))
    result = ops.rotary_stride(x, sin, cos, x, 2)
    assert result.ravel().tolist() == [1 + 2**-7] * 2 + [-1 - 2**-7] * 2


def test_rotary_stride_past_the_table(device):
    x = torch.ones(1, 2, 1, 4, dtype=torch.float16, device=device)
    table, out = x.new_full((1, 2), 2), torch.zeros_like(x)
    ops.rotary_stride(x, table, table, out, 2, bad_position="keep")
    assert out.ravel().tolist() == [0, 0, 0, 4, 0, 0, 1, 1]
    with pytest.raises(IndexError):  # noqa: PT012
        ops.rotary_stride(x, table, table, out, 2)
        rk.check()
