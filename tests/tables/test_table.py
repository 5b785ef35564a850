"""Tables of given frequencies, conversions, axis maps and grids."""

import hashlib

import numpy as np
import pytest
import torch

import ropekit as rk
from testing.arrays import BF16, FLOATS, FP16, FP32, assert_same_bits, to_numpy, torch_dtype

FREQUENCIES = (0.8 ** np.arange(67)).astype(FP32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("frequencies", "rows"), [(FREQUENCIES, 5000), ([-8191.7, 0, 1e-40], 16000)]
)
def test_values_are_correctly_rounded(cpu_target, dtype, frequencies, rows):
    table = rk.Table.from_frequencies(frequencies, rows, 1.25, dtype=dtype)
    angles = (np.arange(rows, dtype=FP32)[:, None] * np.float32(frequencies)).astype(np.float64)
    for actual, exact in ((table.cos, np.cos(angles)), (table.sin, np.sin(angles))):
        np.testing.assert_array_equal(actual, (exact.astype(FP32) * FP32.type(1.25)).astype(dtype))


def test_the_last_possible_row():
    table = rk.Table.from_frequencies([1.0], 2**24)
    assert_same_bits(table.sin[-4096:, 0], np.sin(np.arange(2**24 - 4096, 2**24)).astype(FP32))


def test_bits_do_not_depend_on_the_machine(cpu_target):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    table = rk.Table.from_config({"head_dim": 128, "rope_scaling": scaling}, rows=4096)
    digest = hashlib.sha256(table.cos.tobytes() + table.sin.tobytes()).hexdigest()
    assert digest[:16] == "22450ca9717019f8"


def test_angles_are_float32_under_autocast_and_in_a_16_bit_table(device):
    with torch.autocast(device, torch.bfloat16):
        table = rk.Table.from_frequencies([1.0], 258, dtype=torch.bfloat16, device=device)
        x = torch.tensor([[[1.0, 0.0]]] * 2, device=device)
        result, _ = rk.rope(x, None, table, torch.tensor([256, 257], device=device))
    expected = [[-0.0398, -0.9992], [0.8193, -0.5734]]
    np.testing.assert_allclose(to_numpy(result)[:, 0], expected, atol=4e-3)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_to(device, dtype):
    plain = rk.Table.from_frequencies(FREQUENCIES, 50)
    assert isinstance(plain.cos, np.ndarray)
    assert isinstance(plain.to(dtype).cos, np.ndarray)
    moved = [
        plain.to(device, dtype),
        plain.to(device).to(dtype.name),
        plain.to(dtype).to(device),
        plain.to(torch_dtype(dtype)).to(torch.device(device)),
        rk.Table.from_frequencies(torch.tensor(FREQUENCIES), 50, dtype=dtype, device=device),
    ]
    for table in moved:
        assert table.cos.device.type == table.sin.device.type == device
        assert_same_bits(table.cos, plain.cos.astype(dtype))
        assert_same_bits(table.sin, plain.sin.astype(dtype))


def test_to_cupy_and_back(cuda):
    cupy = pytest.importorskip("cupy")
    table = rk.Table.from_frequencies(FREQUENCIES, 50, dtype="float16", device=cupy.cuda.Device(0))
    assert isinstance(table.cos, cupy.ndarray)
    assert table.to(FP32).cos.dtype == FP32
    expected = rk.Table.from_frequencies(FREQUENCIES, 50, dtype=FP16)
    assert_same_bits(table.to("cpu").sin, expected.sin)
    assert_same_bits(table.to("cuda").to(cupy.cuda.Device(0)).sin.get(), expected.sin)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"rows": 0}, ValueError, "rows must be positive, got 0"),
        ({"rows": 2.5}, TypeError, "rows must be an integer, got float"),
        ({"rows": 2**24 + 1}, ValueError, "rows must be at most 16777216"),
        ({"rows": 2**24, "frequencies": [1] * 256}, ValueError, "at most 8388608 for 256"),
        ({"frequencies": []}, ValueError, "there must be 1 to 16384 frequencies, got 0"),
        ({"frequencies": [[1.0]]}, ValueError, r"frequencies must be \[R/2\], got shape \[1, 1\]"),
        ({"frequencies": [np.nan]}, ValueError, "rows x frequency must be finite"),
        ({"frequencies": [1e9]}, ValueError, "rows x frequency must be finite and at most"),
        ({"attention_factor": np.inf}, ValueError, "attention_factor must be finite, got inf"),
        ({"dtype": np.float64}, TypeError, "float32, float16 or bfloat16, got float64"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        rk.Table.from_frequencies(**{"frequencies": [1.0], "rows": 4} | arguments)


def test_masked_values_do_not_enter_a_table():
    masked = np.ma.array([[1.0, 0.5]], FP32, mask=[[False, True]])
    with pytest.raises(TypeError, match="must not be a masked array"):
        rk.Table(masked, masked).to(torch.float16)
    with pytest.raises(ValueError, match="must be finite"):
        rk.Table.from_frequencies(masked[0], 4)


def test_axis_maps():
    assert rk.axis_map([2, 0, 3]) == (0, 0, 2, 2, 2)
    assert rk.axis_map([24, 20, 20], interleaved=True) == (0, 1, 2) * 20 + (0,) * 4
    assert rk.axis_map([11, 11, 10], interleaved=True) == (0, 1, 2) * 10 + (0, 1)
    with pytest.raises(ValueError, match="there must be 1 to 4 sections, got 5"):
        rk.axis_map([1] * 5)
    with pytest.raises(ValueError, match=r"sections must not be negative.*got \[3, -1\]"):
        rk.axis_map([3, -1])


@pytest.mark.parametrize(("sides", "sections"), [((3, 5), (8, 8)), ((2, 3, 4), (4, 6, 6))])
def test_grids(sides, sections):
    ids = rk.grid_ids(*sides)
    assert ids[:, -2].tolist() == [*(side - 1 for side in sides[:-1]), sides[-1] - 2]
    x = np.zeros((ids.shape[1], 1, 32), FP32)
    x[..., :16] = 1
    table = rk.Table.from_grid(sections, rows=max(sides), theta=100)
    result, _ = rk.rope(x, None, table, rk.Positions(ids, axis_map=rk.axis_map(sections)))
    ladders = [100 ** -(np.arange(pairs) / pairs) for pairs in sections]
    angles = np.hstack([np.outer(*pair) for pair in zip(ids, ladders, strict=True)])
    np.testing.assert_allclose(result[:, 0], np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-6)


def test_bfloat16_tables_round_once():
    table = rk.Table.from_frequencies(FREQUENCIES, 9, dtype="bfloat16")
    assert_same_bits(table.cos, rk.Table.from_frequencies(FREQUENCIES, 9).cos.astype(BF16))
