"""Kinds of fault that users of other libraries have met, each on a small input."""

import mmap

import numpy as np
import pytest
import torch

import ropekit as rk
from testing.arrays import assert_same_bits


@pytest.fixture
def random(device):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device).bfloat16()


def make_table(rows, frequencies, device):
    angles = torch.arange(rows, device=device)[:, None] * torch.as_tensor(frequencies).to(device)
    return rk.Table(angles.cos(), angles.sin())


def usual_table(rows, rotated, device):
    return make_table(rows, 1e4 ** -(torch.arange(0, rotated, 2) / rotated), device)


def untouched(count, device):
    """bf16 elements that take no host memory until they are written."""
    if device == "cuda":
        return torch.empty(count, dtype=torch.bfloat16, device=device)
    return torch.frombuffer(mmap.mmap(-1, 2 * count), dtype=torch.bfloat16)


@pytest.mark.parametrize("axis", ["batch", "token", "head"])
def test_offsets_past_32_bits(device, random, axis):
    shape = {"batch": (3, 1, 1, 128), "token": (1, 3, 1, 128), "head": (1, 1, 3, 128)}[axis]
    q = untouched(2**31 + 128, device).as_strided(shape, (2**30, 2**30, 2**30, 1))
    values, norm = random(*shape), rk.Norm(random(128))
    rest = None, usual_table(8, 128, device), torch.arange(5, 5 + shape[1], device=device), norm
    rk.rope(q.copy_(values), *rest, inplace=True)
    assert_same_bits(q.contiguous(), rk.rope(values, *rest)[0])
    rk.rms_norm(q.copy_(values), norm.weight, inplace=True)
    assert_same_bits(q.contiguous(), rk.rms_norm(values, norm.weight))


def test_cache_and_table_offsets_past_32_bits(device, random):
    far = untouched(2**31 + 384, device).as_strided((3, 1, 3, 128), (2**30, 0, 128, 1))
    table = rk.Table(*far[:, 0, 2].copy_(random(3, 128)).split(64, dim=-1))
    q, k, v, last = random(1, 1, 128), random(1, 1, 128), random(1, 1, 128), one_index(2, device)
    rk.rope_append(q, k, v, table, last, rk.Cache(far[:, :, :1], far[:, :, 1:2], last))
    near = rk.Table(table.cos[2:].clone(), table.sin[2:].clone())
    assert_same_bits(far[2, :, :1], rk.rope(k, None, near)[0])
    assert_same_bits(far[2, :, 1:2], v)


def one_index(value, device):
    return torch.tensor([value], device=device)


def test_dense_tensor_above_2_to_the_31_elements(cuda):
    tokens, table = 2**31 // 4096 + 3, usual_table(8, 128, cuda)
    last, norm = torch.randn(1, 32, 128, device=cuda).bfloat16(), rk.Norm()
    ids = torch.full((tokens,), 5, device=cuda)
    q = last.repeat(tokens, 1, 1)
    rk.rope(q, None, table, ids, norm, inplace=True)
    alone = rk.rope(last, None, table, ids[:1], norm)[0]
    assert all((part == alone).all() for part in q.split(2**16))
    rk.rms_norm(q.flatten(1), None, inplace=True)
    alone = rk.rms_norm(alone.flatten(1), None).view_as(last)
    assert all((part == alone).all() for part in q.split(2**16))


def test_partial_rotation_of_many_tokens_equals_one_by_one(device, random):
    q, k, ids = random(256, 32, 128), random(256, 8, 128), torch.arange(256, device=device)
    table, norms = usual_table(256, 64, device), (rk.Norm(random(128)), rk.Norm(random(128)))
    together = rk.rope(q, k, table, ids, *norms)
    alone = [rk.rope(q[i, None], k[i, None], table, ids[i, None], *norms) for i in range(256)]
    for whole, parts in zip(together, zip(*alone, strict=True), strict=True):
        assert_same_bits(whole, torch.cat(parts))


def test_every_axis_of_multimodal_positions_is_read(device):
    x = torch.tensor([[[1.0, 1, 1, 0, 0, 0]]], device=device)
    positions = rk.Positions(torch.tensor([[1], [2], [3]], device=device), axis_map=[0, 1, 2])
    result, _ = rk.rope(x, None, make_table(4, [1.0] * 3, device), positions)
    expected = [0.5403, -0.4161, -0.9900, 0.8415, 0.9093, 0.1411]
    assert result.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_strides_of_a_slice(device, random):
    buffers, table = (random(4, 16, 192), random(4, 1, 576)), usual_table(4, 64, device)
    expected = [buffer.clone() for buffer in buffers]
    dense = rk.rope(*(buffer[..., -64:].contiguous() for buffer in buffers), table)
    rk.rope(*(buffer[..., -64:] for buffer in buffers), table, inplace=True)
    for buffer, wanted, rotated in zip(buffers, expected, dense, strict=True):
        wanted[..., -64:] = rotated
        assert_same_bits(buffer, wanted)


def test_q_and_k_have_their_own_head_strides(device, random):
    q, k, table = random(8, 64, 256)[..., :64], random(8, 2, 64), usual_table(8, 64, device)
    expected = [rk.rope(x.contiguous(), None, table)[0] for x in (q, k)]
    for actual, wanted in zip(rk.rope(q, k, table, inplace=True), expected, strict=True):
        assert_same_bits(actual, wanted)


def test_position_outside_the_table_is_reported(device, random):
    def call():
        ids = torch.tensor([7, 8, -1], device=device)
        rk.rope(random(3, 2, 64), None, usual_table(8, 64, device), ids)
        rk.check()

    with pytest.raises(IndexError, match=r"token (1 has position 8|2 has position -1)"):
        call()


@pytest.mark.parametrize("slot", [79, 5])
def test_padding_neither_wraps_round_nor_leaks_nan(device, random, slot):
    q, k, v, table = (
        random(2, 4, 64),
        random(2, 2, 64),
        random(2, 2, 64),
        usual_table(2, 64, device),
    )
    q[1] = k[1] = v[1] = np.nan
    caches = random(2, 5, 16, 2, 64)
    expected = caches.clone()
    expected.flatten(1, 2)[:, slot] = torch.stack([rk.rope(k, None, table)[0][0], v[0]])
    rk.rope_append(q, k, v, table, None, rk.Cache(*caches, torch.tensor([slot, -1], device=device)))
    assert_same_bits(caches, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [128, 1000, 4096])
def test_summation_order_does_not_depend_on_the_batch(device, dtype, width):
    x = torch.randn(4096, width, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    chunks = [rk.rms_norm(chunk, None) for chunk in x.split(255)]
    assert_same_bits(rk.rms_norm(x, None), torch.cat(chunks))
    assert_same_bits(rk.rms_norm(x[0], None), chunks[0][0])


def test_width_80(device):
    x = torch.eye(80, device=device)[:1, None]
    result, _ = rk.rope(x, None, make_table(2, [1.0] * 40, device), one_index(1, device))
    assert result.flatten().nonzero().flatten().tolist() == [0, 40]
    assert result[0, 0, ::40].tolist() == pytest.approx([0.5403, 0.8415], abs=1e-4)


def test_channels_past_the_rotated_width_are_only_normalised(device, random):
    q, weight = random(3, 4, 128), random(128)
    result, _ = rk.rope(q, None, usual_table(3, 64, device), None, rk.Norm(weight))
    normalised = rk.rms_norm(q, weight)
    assert_same_bits(result[..., 64:], normalised[..., 64:])
    assert not torch.equal(result[1:, :, :64], normalised[1:, :, :64])
