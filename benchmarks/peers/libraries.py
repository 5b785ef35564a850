"""Workloads as FlashInfer and Liger do them, on a GPU. None means that a library cannot."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common.harness import Call
from benchmarks.common.workloads import EPS, Buffers, HiddenBuffers, Layer, LayerBuffers
from benchmarks.peers.pytorch import destinations

FLASHINFER_WIDTHS = (64, 128, 256, 512)


def _is_usual(layer: Layer) -> bool:
    """Both libraries want rows of whole heads, rotated from their start after any plain norm."""
    forms = {"unit_offset", "across_heads", "after_rotation"}
    return (
        layer.layout in ("packed", "dense")
        and layer.offset == 0
        and len({width for _, width in layer.shapes}) == 1
        and not forms.intersection(layer.norm or ())
        and not (layer.fp8 or layer.v_norm or layer.batch > 1)
    )


def _weights(buffers: LayerBuffers) -> list[Any]:
    return [norm.weight for norm in buffers.norms if norm]


def _flashinfer_append(buffers: LayerBuffers) -> Call:
    import flashinfer

    cache, slots = buffers.cache, buffers.slots.int()
    paged = cache.layout == "paged"
    return partial(
        flashinfer.append_paged_kv_cache,
        *buffers.inputs[1:],
        batch_indices=torch.zeros_like(slots),
        positions=slots,
        paged_kv_cache=(cache.k, cache.v),
        kv_indices=torch.arange(len(cache.k)).to(slots),
        kv_indptr=slots.new_tensor([0, len(cache.k)]),
        kv_last_page_len=slots.new_tensor([cache.k.shape[1 if paged else 2]]),
        kv_layout="NHD" if paged else "HND",
    )


def _flashinfer_layer(buffers: LayerBuffers) -> Call | None:
    """In place: two norms, the rotation and the append. Its table must be fp32."""
    import flashinfer

    layer, (q, k) = buffers.layer, buffers.inputs[:2]
    if not _is_usual(layer) or layer.backward or layer.dtype == torch.float32:
        return None
    if layer.width not in FLASHINFER_WIDTHS or "_to_" in layer.pairing:
        return None
    if not layer.inplace and (layer.rotated or layer.width) < layer.width:
        return None  # It would leave out the copy of the other channels.
    table, rows = torch.cat(buffers.table_rows(), dim=1).float(), torch.arange(len(q)).to(q.device)
    rotation = rows, q.flatten(1), k.flatten(1), layer.width, table, layer.pairing == "half"
    norms = zip((q, k), _weights(buffers), strict=False)
    steps: list[Call] = [partial(flashinfer.rmsnorm, x, weight, EPS, out=x) for x, weight in norms]
    steps.append(partial(flashinfer.apply_rope_with_cos_sin_cache_inplace, *rotation))
    steps += [_flashinfer_append(buffers)] if layer.cache else []

    def call() -> Any:
        for step in steps:
            step()
        return q if layer.cache else (q, k)

    return call


def _flashinfer_hidden(buffers: HiddenBuffers) -> Call | None:
    """With a residual it works only in place."""
    import flashinfer

    def add_and_normalise() -> tuple[Tensor, Tensor]:
        flashinfer.fused_add_rmsnorm(buffers.x, buffers.residual, buffers.weight, EPS)
        return buffers.x, buffers.residual

    hidden = buffers.hidden
    if hidden.backward or hidden.unaligned or hidden.dtype == torch.float32:
        return None
    if buffers.residual is None:
        return partial(flashinfer.rmsnorm, buffers.x, buffers.weight, EPS)
    return add_and_normalise


def flashinfer(buffers: Buffers) -> Call | None:
    if isinstance(buffers, LayerBuffers):
        return _flashinfer_layer(buffers)
    return _flashinfer_hidden(buffers)


def _liger_norm(x: Tensor, weight: Tensor) -> Any:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, EPS)


def _liger_norm_backward(x: Tensor, weight: Tensor) -> Any:
    """Runs the forward pass, and returns its backward as a function of the upstream gradient."""
    from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward

    _, rows, inverse, block, warps, casting = rms_norm_forward(x, weight, EPS, 0.0, "llama", None)
    saved = rows, weight, inverse, 0.0, casting, block, warps, False, None
    return lambda upstream: rms_norm_backward(upstream, *saved)


def _liger_layer(buffers: LayerBuffers) -> Call | None:
    """It is given dense inputs, and rotates them in place. It has no append, so torch's is used."""
    from liger_kernel.ops.rope import LigerRopeFunction, rope_backward

    layer, weights = buffers.layer, _weights(buffers)
    if not _is_usual(layer) or layer.pairing != "half":
        return None
    if not layer.inplace and not weights and (layer.rotated or layer.width) < layer.width:
        return None  # It would leave out the copy of the other channels.
    q, k, *v = (x.contiguous() for x in buffers.inputs)
    upstream = [x.contiguous() for x in buffers.upstream]
    cos, sin = (half.repeat(1, 2)[None] for half in buffers.table_rows())

    def rotate(kernel: Any, q: Tensor, k: Tensor) -> list[Tensor]:
        q, k = kernel(q[None].transpose(1, 2), k[None].transpose(1, 2), cos, sin)[:2]
        return [q[0].transpose(0, 1), k[0].transpose(0, 1)]

    if layer.backward and not weights:
        return partial(rotate, rope_backward, *upstream)
    if layer.backward:
        norms = list(map(_liger_norm_backward, (q, k), weights))

        def backward() -> list[Tensor]:
            q, k = (f(x) for f, x in zip(norms, rotate(rope_backward, *upstream), strict=True))
            return [q[0], k[0], q[1], k[1]]

        return backward
    caches = destinations(buffers) if layer.cache else []

    def forward() -> Any:
        new_q, new_k = rotate(
            LigerRopeFunction.apply, *(map(_liger_norm, (q, k), weights) if weights else (q, k))
        )
        for cache, x in zip(caches, (new_k, *v), strict=False):
            cache.write(x)
        return new_q if caches else (new_q, new_k)

    return forward


def _liger_hidden(buffers: HiddenBuffers) -> Call | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    x, weight, residual = buffers.x, buffers.weight, buffers.residual
    if buffers.hidden.backward:
        if residual is not None:
            return None
        return partial(_liger_norm_backward(x, weight), buffers.upstream)
    if residual is None:
        return partial(_liger_norm, x, weight)
    return partial(LigerFusedAddRMSNormFunction.apply, x, residual, weight, EPS)


def liger(buffers: Buffers) -> Call | None:
    return _liger_layer(buffers) if isinstance(buffers, LayerBuffers) else _liger_hidden(buffers)
