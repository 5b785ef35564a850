"""Two gloo processes on loopback. They start once, and run every check."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import ropekit as rk
from tests.hf import families
from tests.pytorch.cases import make_table, random

EXACT = {"rtol": 0, "atol": 0}


def shard(tensor, mesh, placement):
    local = tensor.detach().clone()
    return distribute_tensor(local, mesh, [placement]).requires_grad_(tensor.requires_grad)


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def compare(mesh, function, inputs, placements, gathers=False):
    """A placement of None leaves that input a plain tensor."""
    expected = function(*inputs)
    upstream = [torch.randn_like(y) for y in expected]
    wanted = torch.autograd.grad(expected, inputs, upstream)
    sharded = [
        x if p is None else shard(x, mesh, p) for x, p in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() as forward:
        actual = function(*sharded)
    assert (forward.get_total_counts() > 0) == gathers
    assert_close(whole(actual), list(expected), **EXACT)
    upstream = [shard(g, mesh, y.placements[0]) for g, y in zip(upstream, actual, strict=True)]
    with CommDebugMode() as backward:
        found = torch.autograd.grad(actual, sharded, upstream)
    if not gathers and None not in placements:
        assert backward.get_total_counts() == 0
    assert_close(whole(found), list(wanted), rtol=1e-4, atol=1e-4)


def check_rope(mesh):
    table = make_table(4)
    q, k = random(3, 7, 4, 16, grad=True), random(3, 7, 2, 16, grad=True)
    weights = random(16, grad=True), random(2, 16, grad=True)
    ids = torch.randint(64, (3, 7))
    ways = [
        (table, ids),
        (table, ids[0]),
        (rk.Table(table.cos[ids], table.sin[ids]), None),
        (table, rk.Positions(starts=ids[:, 0] % 50)),
        (table, rk.Positions(torch.stack([ids, ids // 2]), axis_map=[0, 1, 1, 0])),
    ]
    for way in ways:

        def rope(q, k, wq, wk, way=way):
            return rk.rope(q, k, *way, rk.Norm(wq), rk.Norm(wk))

        for axis in range(3):
            per_head = Shard(0) if axis == 2 else Replicate()
            compare(mesh, rope, (q, k, *weights), (Shard(axis), Shard(axis), Replicate(), per_head))
    compare(mesh, rope, (q, k, *weights), (Shard(1), Shard(1), None, None))
    compare(mesh, rope, (q, k, *weights), (Shard(2), Replicate(), Replicate(), Replicate()))
    compare(mesh, rope, (q, k, *weights), (Shard(3), Shard(3), None, None), gathers=True)

    def across(q, weight):
        return rk.rope(q, None, table, ids, rk.Norm(weight, across_heads=True))[:1]

    inputs = q, random(64, grad=True)
    compare(mesh, across, inputs, (Shard(1), Replicate()))
    compare(mesh, across, inputs, (Shard(2), Replicate()), gathers=True)

    def flat_weight(q, weight):
        return rk.rope(q, None, table, ids, rk.Norm(weight))[:1]

    compare(mesh, flat_weight, inputs, (Shard(2), None))
    packed = rk.Positions(cu_seqlens=torch.tensor([0, 2, 6, 7]), starts=torch.tensor([5, 0, 9]))
    inputs = [random(7, 4, 16, grad=True)]
    compare(mesh, lambda q: rk.rope(q, None, table, packed)[:1], inputs, [Shard(0)])

    target = shard(q.detach(), mesh, Shard(1))
    rk.rope(target, None, table, shard(ids, mesh, Shard(1)), inplace=True)
    assert_close(target.full_tensor(), rk.rope(q, None, table, ids)[0], **EXACT)


def check_rms_norm(mesh):
    def norm(x, residual, weight):
        return rk.rms_norm(x, weight, residual=residual)

    inputs = random(3, 5, 32, grad=True), random(3, 5, 32, grad=True), random(32, grad=True)
    for axis in range(3):
        compare(mesh, norm, inputs, (Shard(axis), Shard(axis), Replicate()), gathers=axis == 2)
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    sharded = [
        shard(x, mesh, p) for x, p in zip(inputs, (Shard(1), Shard(1), Replicate()), strict=True)
    ]
    assert_close(whole(compiled(*sharded)), list(norm(*inputs)), **EXACT)

    def gated(x, gate, weight):
        return [rk.rms_norm(x, weight, gate=gate, gate_first=True, group_size=8)]

    for axis in range(3):
        compare(mesh, gated, inputs, (Shard(axis), Shard(axis), Replicate()), gathers=axis == 2)
    compare(mesh, gated, inputs, (Shard(1), None, None))

    x = shard(inputs[0].detach(), mesh, Shard(1))
    for residual, error in (x, ValueError), (inputs[1].detach(), TypeError):
        with pytest.raises(error, match="written"):
            rk.rms_norm(x, None, residual=residual, inplace=True)
    assert_close(x.full_tensor(), inputs[0].detach(), **EXACT)


def check_append(mesh):
    q, k, v = (random(5, heads, 16) for heads in (4, 2, 2))
    table, slots = make_table(8), torch.tensor([7, 0, 3, -1, 2])
    caches = [torch.zeros(2, 4, 2, 16) for _ in range(2)]
    sharded_caches = [shard(cache, mesh, Shard(2)) for cache in caches]
    expected = rk.rope_append(q, k, v, table, slots.abs(), rk.Cache(*caches, slots))
    arguments = table, slots.abs(), rk.Cache(*sharded_caches, slots)
    actual = rk.rope_append(*(shard(x, mesh, Shard(1)) for x in (q, k, v)), *arguments)
    assert_close(whole([actual, *sharded_caches]), [expected, *caches], **EXACT)
    with pytest.raises(ValueError, match=r"cache\.k is written"):
        rk.rope_append(*(shard(x, mesh, Shard(0)) for x in (q, k, v)), *arguments)


def check_serving(mesh):
    q, k = random(5, 4, 16), random(5, 2, 16)
    flat, slots = torch.zeros(8, 2, 16), torch.tensor([7, 0, 3])

    def append(q, k, pool):
        cache = rk.Cache(pool, None, slots, padding_slot=0, padded=True)
        positions, scale = rk.Positions(starts=2), torch.arange(4) + 0.5
        new_q = rk.rope_append(q, k, None, make_table(8), positions, cache, q_scale=scale)
        return new_q.float(), pool

    actual = append(*(shard(x, mesh, Shard(1)) for x in (q, k, flat)))
    assert_close(whole(actual), list(append(q, k, flat)), **EXACT)
    q, rows = (shard(x, mesh, Shard(0)) for x in (random(2, 1, 2, 16), torch.zeros(4, 2, 8, 16)))
    with pytest.raises(ValueError, match="must have q's batch"):
        rk.rope_append(
            q, q, None, None, rk.Positions(starts=0), rk.Cache(rows, None, layout="dense")
        )


def check_fsdp(mesh):
    stock = families.build("qwen3")[0].train()
    ids = torch.randint(200, (4, 9))
    mine = ids.chunk(2)[dist.get_rank()]

    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()
        return whole(model.parameters())

    expected = train(copy.deepcopy(stock), ids)
    for order, dtype in ("before", None), ("after", None), ("before", torch.bfloat16):
        model = copy.deepcopy(stock)
        if order == "before":
            rk.hf.patch(model)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        if order == "after":
            rk.hf.patch(model)
            model.gradient_checkpointing_enable()
        with families.counting() as counts:
            actual = train(model, mine)
        assert min(counts["rotation with norm"], counts["norm with add"]) >= 6
        assert_close(actual, expected, rtol=0, atol=2e-2 if dtype else 1e-5)


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for check in check_rope, check_rms_norm, check_append, check_serving, check_fsdp:
        torch.manual_seed(0)
        check(mesh)
    dist.destroy_process_group()


def test_dtensor_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
