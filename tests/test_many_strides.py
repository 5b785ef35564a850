"""Norms over more leading axes than one launch has, none of which merge."""

import pytest
import torch

import ropekit as rk
from ropekit import ops
from testing import reference
from testing.arrays import assert_same_bits, to_numpy
from tests.cases import Rows
from tests.checks import check

SHAPE = (3, 2, 4, 2, 3, 40)


@pytest.mark.parametrize("layout", ["padded", "transposed"])
@pytest.mark.parametrize("mode", [{}, {"inplace": True}, {"backward": True}], ids=str)
def test_rms_norm(device, layout, mode):
    check(Rows(shape=SHAPE, layout=layout, residual="padded", **mode), device)


@pytest.mark.parametrize("row_axes", [1, 2, 3])
def test_rms_normalization(device, row_axes):
    x = torch.randn([size + 1 for size in SHAPE], device=device)[1:, 1:, 1:, 1:, 1:, 1:]
    scale = torch.randn(3, 1, 4, 1, 3, 1, device=device)
    rows = to_numpy(x).reshape(*SHAPE[:-row_axes], -1)
    expected = reference.rms_norm(rows, None, 1e-5).reshape(SHAPE) * to_numpy(scale)
    assert_same_bits(ops.rms_normalization(x, scale, axis=-row_axes), expected)


@pytest.mark.parametrize("axis", range(5))
def test_overlap_along_any_axis_is_refused(device, axis):
    buffer = torch.randn(2, 4, 4, 4, 4, 4, 8, device=device)
    original = buffer.clone()
    x, other = buffer[:, :2, :2, :2, :2, :2]
    with pytest.raises(ValueError, match="the sum is written, so its elements must not share"):
        rk.rms_norm(x, None, residual=other.narrow(axis, 0, 1).expand_as(x), inplace=True)
    shifted = x.as_strided(x.shape, x.stride(), x.stride(axis))
    with pytest.raises(ValueError, match="overlaps"):
        rk.rms_norm(x, None, residual=shifted, inplace=True)
    with pytest.raises(ValueError, match="the output overlaps a norm's weight"):
        rk.rms_norm(x, x[1, 1, 1, 1, 1], inplace=True)
    assert_same_bits(buffer, original)
