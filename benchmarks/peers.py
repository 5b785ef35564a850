"""The fused pass and the rotation as other libraries do them, each in its fastest usual form.

Each function takes a set of buffers of the default `Layer` shape, with or without norm and cache.
Whatever a library could prepare once for all layers of a model is prepared outside the timed call.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Call
from benchmarks.workloads import BLOCK_SIZE, EPS, LayerBuffers


def _normalise(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos[ids, None], sin[ids, None]
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def _whole_pass(
    inputs: list[Tensor],
    weights: list[Tensor],
    table: tuple[Tensor, Tensor, Tensor],
    caches: list[Tensor],
    slots: Tensor,
) -> Tensor:
    q, k = _rotation(_normalise(inputs[0], weights[0]), _normalise(inputs[1], weights[1]), *table)
    caches[0][slots] = k
    caches[1][slots] = inputs[2]
    return q


def _weights(buffers: LayerBuffers) -> list[Any]:
    return [norm.weight for norm in buffers.norms if norm]


def _slot_rows(buffers: LayerBuffers) -> list[Tensor]:
    return [x.flatten(0, 1) for x in (buffers.cache.k, buffers.cache.v)]


def eager(buffers: LayerBuffers, transform: Any = lambda function: function) -> Call:
    table = buffers.table.cos, buffers.table.sin, buffers.positions
    if not buffers.layer.cache:
        return partial(transform(_rotation), *buffers.inputs, *table)
    arguments = buffers.inputs, _weights(buffers), table, _slot_rows(buffers), buffers.slots
    return partial(transform(_whole_pass), *arguments)


@cache
def compile_once(function: Any) -> Any:
    """Each size is compiled on its own, which gives the fastest code."""
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def compiled(buffers: LayerBuffers) -> Call:
    return eager(buffers, compile_once)


def flashinfer(buffers: LayerBuffers) -> Call:
    """In place: two norms, the rotation and the append. Its table must be fp32."""
    import flashinfer

    (q, k, *v), weights = buffers.inputs, _weights(buffers)
    table = torch.cat([buffers.table.cos, buffers.table.sin], dim=1).float()
    arguments = buffers.positions, q.flatten(1), k.flatten(1), q.shape[-1], table

    def rotation() -> tuple[Tensor, Tensor]:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(*arguments)
        return q, k

    if not buffers.layer.cache:
        return rotation

    pages = (buffers.slots[::BLOCK_SIZE] // BLOCK_SIZE).int()
    append = partial(
        flashinfer.append_paged_kv_cache,
        k,
        v[0],
        batch_indices=torch.zeros_like(buffers.positions, dtype=torch.int32),
        positions=buffers.positions.int(),
        paged_kv_cache=(buffers.cache.k, buffers.cache.v),
        kv_indices=pages,
        kv_indptr=pages.new_tensor([0, len(pages)]),
        kv_last_page_len=pages.new_tensor([(buffers.tokens - 1) % BLOCK_SIZE + 1]),
    )

    def whole_pass() -> Tensor:
        flashinfer.rmsnorm(q, weights[0], EPS, out=q)
        flashinfer.rmsnorm(k, weights[1], EPS, out=k)
        rotation()
        append()
        return q

    return whole_pass


def liger(buffers: LayerBuffers) -> Call:
    """On dense inputs and tables gathered per token. It has no append, so torch's is used."""
    from liger_kernel.transformers.functional import liger_rms_norm, liger_rope

    (q, k, *v), weights = (x.contiguous() for x in buffers.inputs), _weights(buffers)
    halves = buffers.table.cos, buffers.table.sin
    cos, sin = (half[buffers.positions].repeat(1, 2)[None] for half in halves)

    def rotation(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = liger_rope(q[None].transpose(1, 2), k[None].transpose(1, 2), cos, sin)
        return q[0].transpose(0, 1), k[0].transpose(0, 1)

    if not buffers.layer.cache:
        return partial(rotation, q, k)
    k_rows, v_rows = _slot_rows(buffers)

    def whole_pass() -> Tensor:
        new_q, new_k = rotation(
            liger_rms_norm(q, weights[0], EPS), liger_rms_norm(k, weights[1], EPS)
        )
        k_rows[buffers.slots] = new_k
        v_rows[buffers.slots] = v[0]
        return new_q

    return whole_pass
