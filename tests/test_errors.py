"""Each bad argument of the fused pass and the norm gets its own message, and nothing is written."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ropekit as rk
from testing.arrays import assert_same_bits, to_numpy
from tests.checks import rms_norm_backward, rope_backward
from tests.conftest import GPU_MARKS

FP8 = torch.float8_e4m3fn


@pytest.fixture
def a(device):
    """Valid arguments for 5 tokens of 4 + 2 heads of 16, and makers of other tensors."""
    made = []

    def new(*shape, dtype=torch.bfloat16):
        tensor = (torch.rand(shape, device=device) + 0.5).to(dtype)
        made.append((tensor, to_numpy(tensor).copy()))
        return tensor

    def index(*shape):
        return torch.zeros(shape, dtype=torch.int64, device=device)

    steps = torch.arange(5, device=device)
    arguments = SimpleNamespace(q=new(5, 4, 16), k=new(5, 2, 16), v=new(5, 2, 16), positions=steps)
    arguments.table = rk.Table(new(9, 8), new(9, 8))
    arguments.cache = rk.Cache(new(2, 4, 2, 16), new(2, 4, 2, 16), steps)
    arguments.new, arguments.index = new, index
    yield arguments
    for tensor, original in made:
        assert_same_bits(tensor, original, "an argument of a refused call")


def table(a, *shape, **options):
    return {"table": rk.Table(a.new(*shape, **options), a.new(*shape, **options))}


def positions(*ids, **parts):
    return {"positions": rk.Positions(*ids, **parts)}


def cache(a, **changes):
    return {"cache": dataclasses.replace(a.cache, **changes)}


def fp8_cache(a, **changes):
    return cache(a, k=a.new(2, 4, 2, 16, dtype=FP8), **changes)


def dense_cache(a, batch=1, **changes):
    return cache(a, k=a.new(batch, 2, 9, 16), v=a.new(batch, 2, 9, 16), layout="dense", **changes)


def batched(a):
    return {"q": a.new(2, 5, 4, 16), "k": a.new(2, 5, 2, 16)}


def wide(a, width):
    return {"q": a.new(5, 1, width), "k": a.new(5, 2, width)}


def shifted(a):
    buffer = a.new(5, 5, 16)
    return {"q": buffer[:, :4], "k": buffer[:, 3:]}


ROPE_TYPE_ERRORS = {
    "q must be float32, float16 or bfloat16, got float64": lambda a: {"q": a.q.double()},
    "q must be float32, float16 or bfloat16, got int32": lambda a: {"q": a.q.int()},
    "q must be a NumPy array, a torch tensor or a CuPy array, got list": lambda a: {"q": [1.0]},
    "q must be a NumPy array, a torch tensor or a CuPy array, got None": lambda a: {"q": None},
    "k must be bfloat16, got float16": lambda a: {"k": a.k.half()},
    "cos must be float32, float16 or bfloat16, got float64": lambda a: table(
        a, 9, 8, dtype=torch.float64
    ),
    "sin must be bfloat16, got float32": lambda a: {
        "table": rk.Table(a.table.cos, a.table.sin.float())
    },
    "table must be a … Table, got tuple": lambda a: {"table": (a.table.cos, a.table.sin)},
    "positions must be int32 or int64, got float32": lambda a: {"positions": a.positions.float()},
    "positions must be int32 or int64, got int16": lambda a: {"positions": a.positions.short()},
    "positions must be … got list": lambda a: {"positions": [0, 1, 2, 3, 4]},
    "starts must be int32 or int64, got bfloat16": lambda a: positions(starts=a.new(1)),
    "cu_seqlens must be int32 or int64, got bfloat16": lambda a: positions(cu_seqlens=a.new(2)),
    "q_norm must be a … Norm, got … Tensor": lambda a: {"q_norm": a.new(16)},
    "k_norm's weight must be float32, float16 or bfloat16, got int64": lambda a: {
        "k_norm": rk.Norm(a.index(16))
    },
    "offset must be an integer, got float": lambda a: {"offset": 1.5},
}
ROPE_VALUE_ERRORS = {
    "q must have shape [tokens, heads, width] or … got [5, 64]": lambda a: {"q": a.q.flatten(1)},
    "q must have shape … got [1, 1, 5, 4, 16]": lambda a: {"q": a.q[None, None]},
    "k must have q's leading axes, [5], … got [4, 2, 16]": lambda a: {"k": a.k[:4]},
    "k must have q's leading axes, [5], … got [1, 5, 2, 16]": lambda a: {"k": a.k[None]},
    "sin must have cos's shape, [9, 8], got [8, 8]": lambda a: {
        "table": rk.Table(a.table.cos, a.table.sin[:8])
    },
    "the table must have shape [rows, R/2] … got [8]": lambda a: table(a, 8),
    "the table must have … at least one column, got [9, 0]": lambda a: table(a, 9, 0),
    "with positions the table must have shape [rows, R/2], got [1, 9, 8]": lambda a: table(
        a, 1, 9, 8
    ),
    "one row for each token, [5, R/2] … got [9, 8]": lambda a: {"positions": None},
    "rotates 32 channels from offset 0, … q's width of 16": lambda a: table(a, 9, 16),
    "rotates 16 channels from offset 0, … k's width of 8": lambda a: {"k": a.k[..., :8]},
    "rotates 16 channels from offset 1, … q's width of 16": lambda a: {"offset": 1},
    "rotates 16 channels from offset -8, … q's width of 16": lambda a: {"offset": -8},
    "rotates 16 channels from offset -17, … q's width of 16": lambda a: {"offset": -17},
    "from offset 4294967296, … q's width of 16": lambda a: {"offset": 2**32},
    "positions must have shape [5] or [1, 5], got [4]": lambda a: {"positions": a.index(4)},
    "positions must have shape [5] or [1, 5], got [2, 5]": lambda a: {"positions": a.index(2, 5)},
    "positions must have shape [5] or [1, 5], got []": lambda a: {"positions": a.index()},
    "ids, or else starts and cu_seqlens, not both": lambda a: positions(
        a.positions, starts=a.index(1)
    ),
    "starts must be one value or have shape [1], got [3]": lambda a: positions(starts=a.index(3)),
    "cu_seqlens must have shape [sequences + 1], got [1]": lambda a: positions(
        cu_seqlens=a.index(1)
    ),
    "axis_map needs position ids": lambda a: positions(axis_map=[0] * 8),
    "with an axis_map, … 1 to 4 axes, got [5, 5]": lambda a: positions(
        a.index(5, 5), axis_map=[0] * 8
    ),
    "with an axis_map, positions must have shape [axes, 5] … got [5]": lambda a: positions(
        a.positions, axis_map=[0] * 8
    ),
    "one entry for each of the table's 8 columns, got 3": lambda a: positions(
        a.index(3, 5), axis_map=[0, 1, 2]
    ),
    "axis_map[7] must be below the 3 axes of positions, got 3": lambda a: positions(
        a.index(3, 5), axis_map=[0] * 7 + [3]
    ),
    "axis_map must hold axes … got -1": lambda a: positions(a.index(3, 5), axis_map=[-1] * 8),
    "axis_map must have at most 512 entries, got 513": lambda a: (
        table(a, 9, 513) | positions(a.index(1, 5), axis_map=[0] * 513)
    ),
    "pairing must be … half … got … neox": lambda a: {"pairing": "neox"},
    "rounding must be … stepwise … got … fp16": lambda a: {"rounding": "fp16"},
    "bad_position must be … keep … got … clamp": lambda a: {"bad_position": "clamp"},
    "q_norm's weight must have shape [16], [4, 16] or [64], got [8]": lambda a: {
        "q_norm": rk.Norm(a.new(8))
    },
    "k_norm's weight must have shape [16], [2, 16] or [32], got [4, 16]": lambda a: {
        "k_norm": rk.Norm(a.new(4, 16))
    },
    "q_norm's eps must be finite and not negative, got -1": lambda a: {"q_norm": rk.Norm(eps=-1)},
    "k_norm's eps must be finite … got nan": lambda a: {"k_norm": rk.Norm(eps=np.nan)},
    "q_norm's eps must be finite … got inf": lambda a: {"q_norm": rk.Norm(eps=np.inf)},
    "q_norm's unit_offset needs a weight": lambda a: {"q_norm": rk.Norm(unit_offset=True)},
    "q's output is written, so its elements must not share memory": lambda a: {
        "q": a.q[:1].expand(5, 4, 16)
    },
    "q's output overlaps k": lambda a: {"k": a.q[:, :2]},
    "output overlaps": shifted,
    "q's output overlaps a norm's weight": lambda a: {"q_norm": rk.Norm(a.q[2, 1])},
    "q's output overlaps cos": lambda a: {"table": rk.Table(a.q[:, 0, :8], a.new(5, 8))},
}
ROPE_ONLY_ERRORS = {
    "cu_seqlens needs a batch of 1, got 2": lambda a: batched(a) | positions(cu_seqlens=a.index(2)),
    "a pairing that moves channels takes heads up to 1024 wide, got 1026": lambda a: (
        wide(a, 1026) | {"pairing": "interleaved_to_half"}
    ),
    "k's output is written, so its elements must not share memory": lambda a: {
        "k": a.k[:, :1].expand(5, 2, 16)
    },
}
APPEND_TYPE_ERRORS = {
    "v must be bfloat16, got float32": lambda a: {"v": a.v.float()},
    "cache must be a … Cache, got None": lambda a: {"cache": None},
    "the k cache must be bfloat16, float8_e4m3fn or float8_e5m2, got float16": lambda a: cache(
        a, k=a.cache.k.half()
    ),
    "the v cache must be bfloat16, … got float32": lambda a: cache(a, v=a.cache.v.float()),
    "slots must be int32 or int64, got bfloat16": lambda a: cache(a, slots=a.new(5)),
    "k_scale must be float32, got bfloat16": lambda a: fp8_cache(a, k_scale=a.new(1)),
}
APPEND_VALUE_ERRORS = {
    "v is required": lambda a: {"v": None},
    "v must have q's leading axes, [5], … got [3, 2, 16]": lambda a: {"v": a.v[:3]},
    "v_norm's weight must have shape … got [3]": lambda a: {"v_norm": rk.Norm(a.new(3))},
    "the k cache must have shape [slots, 2, 16], got [8, 4, 16]": lambda a: cache(
        a, k=a.new(8, 4, 16)
    ),
    "the v cache must have shape [blocks, block_size, 2, 16], got [2, 4, 2, 8]": lambda a: cache(
        a, v=a.new(2, 4, 2, 8)
    ),
    "the k cache must have shape [blocks, 2, block_size, 16], got [2, 4, 2, 16]": lambda a: cache(
        a, layout="head_major"
    ),
    "the k cache must have shape [batch, 2, capacity, 16], got [2, 4, 2, 16]": lambda a: cache(
        a, layout="dense"
    ),
    "the v cache must have the k cache's 2 x 4 slots, got 4 x 2": lambda a: cache(
        a, v=a.new(4, 2, 2, 16)
    ),
    "a dense cache must have q's batch of 1, got 3": lambda a: dense_cache(a, 3),
    "layout must be … paged … got … NHD": lambda a: cache(a, layout="NHD"),
    "slots is required for a paged cache": lambda a: cache(a, slots=None),
    "slots is required, unless each token has one position": lambda a: (
        dense_cache(a, slots=None) | table(a, 5, 8) | {"positions": None}
    ),
    "slots is required with cu_seqlens of 2 sequences": lambda a: (
        dense_cache(a, slots=None) | positions(cu_seqlens=a.positions.new_tensor([0, 2, 5]))
    ),
    "slots must have one entry for each token of [1, 5], got [4]": lambda a: cache(
        a, slots=a.index(4)
    ),
    "slots must have one entry for each token of [2, 5], got [5]": lambda a: (
        batched(a) | {"v": a.new(2, 5, 2, 16)}
    ),
    "the k cache is float8_e4m3fn, so k_scale is required": fp8_cache,
    "k_scale must be one value or have shape [2], got [3]": lambda a: fp8_cache(
        a, k_scale=a.new(3, dtype=torch.float32)
    ),
    "v_scale is only for float8, but the v cache is bfloat16": lambda a: cache(
        a, v_scale=a.new(1, dtype=torch.float32)
    ),
    "the v cache overlaps the k cache": lambda a: cache(a, v=a.cache.k),
    "the k cache overlaps v": lambda a: {"v": a.cache.k.flatten(0, 1)[3:]},
    "the k cache is written, so its elements must not share memory": lambda a: cache(
        a, k=a.cache.k[:1].expand(2, 4, 2, 16)
    ),
}
NORM_TYPE_ERRORS = {
    "x must be float32, float16 or bfloat16, got float64": lambda a: {"x": a.q.double()},
    "weight must be float32, float16 or bfloat16, got int64": lambda a: {"weight": a.index(16)},
    "residual must be bfloat16, got float16": lambda a: {"residual": a.q.half()},
    "gate must be bfloat16, got float32": lambda a: {"gate": a.q.float()},
    "eps must be … got str": lambda a: {"eps": "1e-6"},
}
NORM_VALUE_ERRORS = {
    "x must have at least one axis": lambda a: {"x": a.new()},
    "weight must have shape [16], got [15]": lambda a: {"weight": a.new(15)},
    "weight must have shape [16], got [4, 16]": lambda a: {"weight": a.new(4, 16)},
    "eps must be finite and not negative, got -0.5": lambda a: {"eps": -0.5},
    "eps must be finite and not negative, got nan": lambda a: {"eps": np.nan},
    "eps must be finite … got": lambda a: {"eps": 1e39},
    "unit_offset needs a weight": lambda a: {"weight": None, "unit_offset": True},
    "residual must have x's shape, [5, 4, 16], got [5, 2, 16]": lambda a: {"residual": a.k},
    "the output is written, so its elements must not share memory": lambda a: {
        "x": a.q[0].expand(5, 4, 16)
    },
    "gate must have x's shape, [5, 4, 16], got [16]": lambda a: {"gate": a.new(16)},
    "a gate or a residual, got both": lambda a: {"gate": a.new(5, 4, 16), "residual": a.q.clone()},
    "the output overlaps the gate": lambda a: {"gate": a.q},
    "group_size must … divide the width, 16, got 5": lambda a: {"group_size": 5},
    "group_size must … divide the width, 16, got 32": lambda a: {"group_size": 32},
    "weight must have shape [16], got [4]": lambda a: {"weight": a.new(4), "group_size": 4},
    "the output overlaps the residual": lambda a: {"residual": a.q},
    "the output overlaps a norm's weight": lambda a: {"weight": a.q[4, 3]},
}


def refused(error, message):
    """An ellipsis in `message` stands for any text."""
    return pytest.raises(error, match=".*".join(map(re.escape, message.split(" … "))))


def errors(type_errors, value_errors):
    kinds = {TypeError: type_errors, ValueError: value_errors}
    cases = [
        pytest.param(refused(error, message), change, id=message)
        for error, table in kinds.items()
        for message, change in table.items()
    ]
    return pytest.mark.parametrize(("expectation", "change"), cases)


def rope_arguments(a):
    return {"q": a.q, "k": a.k, "table": a.table, "positions": a.positions, "inplace": True}


def append_arguments(a):
    return rope_arguments(a) | {"v": a.v, "cache": a.cache}


@errors(ROPE_TYPE_ERRORS, ROPE_VALUE_ERRORS | ROPE_ONLY_ERRORS)
def test_rope(a, expectation, change):
    arguments = rope_arguments(a) | change(a)
    with expectation:
        rk.rope(**arguments)


@errors(ROPE_TYPE_ERRORS | APPEND_TYPE_ERRORS, ROPE_VALUE_ERRORS | APPEND_VALUE_ERRORS)
def test_rope_append(a, expectation, change):
    arguments = append_arguments(a) | change(a)
    with expectation:
        rk.rope_append(**arguments)


@errors(NORM_TYPE_ERRORS, NORM_VALUE_ERRORS)
def test_rms_norm(a, expectation, change):
    arguments = {"x": a.q, "weight": a.new(16), "inplace": True} | change(a)
    with expectation:
        rk.rms_norm(**arguments)


def test_backward(a):
    options = {"pairing": "half", "offset": 0, "rounding": "fp32", "bad_position": "error"}
    rest = {"table": a.table, "positions": a.positions, "q_norm": rk.Norm(), "inverse": False}
    rest |= {"q_upstream": a.q, "k_upstream": None, "k": None}
    with refused(ValueError, "q is required"):
        rope_backward(q=None, **rest, **options)
    with refused(
        ValueError, "q must have q's upstream gradient's shape, [5, 4, 16], got [5, 2, 16]"
    ):
        rope_backward(q=a.k, **rest, **options)
    norm = {"x": a.q, "weight": None, "eps": 1e-6, "unit_offset": False}
    with refused(TypeError, "the upstream gradient must be bfloat16, got float32"):
        rms_norm_backward(upstream=a.q.float(), upstream_sum=None, **norm)
    with refused(ValueError, "the sum's gradient must have x's shape, [5, 4, 16], got [5, 2, 16]"):
        rms_norm_backward(upstream=a.q, upstream_sum=a.k, **norm)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU_MARKS)])
def test_every_tensor_is_on_one_device(a):
    changes = {
        "k": {"k": a.k.cpu()},
        "v": {"v": a.v.cpu()},
        "cos": {"table": rk.Table(a.table.cos.cpu(), a.table.sin.cpu())},
        "positions": {"positions": np.arange(5)},
        "q_norm's weight": {"q_norm": rk.Norm(torch.ones(16))},
        "the v cache": cache(a, v=a.cache.v.cpu()),
        "slots": cache(a, slots=torch.arange(5)),
        "k_scale": fp8_cache(a, k_scale=torch.ones(1)),
    }
    for name, change in changes.items():
        with refused(ValueError, f"{name} must be on q's device, cuda:0, got cpu"):
            rk.rope_append(**append_arguments(a) | change)


def test_read_only_and_misaligned_numpy_arrays():
    x = np.ones((2, 8), np.float32)
    x.flags.writeable = False
    with refused(ValueError, "x must be writable, got a read-only array"):
        rk.rms_norm(x, None, inplace=True)
    assert rk.rms_norm(x, None, 0.0).tolist() == x.tolist()
    with refused(ValueError, "x must be aligned to its element size, 4 bytes"):
        rk.rms_norm(np.zeros(33, np.uint8)[1:].view(np.float32), None)


def test_oversized_heads_are_refused_before_any_work():
    q = np.broadcast_to(np.float32(1), (0, 2**16, 2**15))
    table = rk.Table(np.ones((0, 1), np.float32), np.ones((0, 1), np.float32))
    with refused(ValueError, "heads x width must be at most 2^30, got 65536 x 32768"):
        rk.rope(q, None, table)
