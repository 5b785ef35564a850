"""Workloads as FlashInfer does them. None means that it cannot."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from benchmarks.common.harness import Call
from benchmarks.peers.serving import contender, in_turn, joined_table, layer_result, norm_weights
from benchmarks.workloads import EPS, HiddenBuffers, LayerBuffers

WIDTHS = (64, 128, 256, 512)


def _page_table(buffers: LayerBuffers) -> dict[str, Any]:
    """One sequence that owns every page."""
    pages, slots, paged = buffers.cache.k, buffers.slots.int(), buffers.cache.layout == "paged"
    return {
        "batch_indices": torch.zeros_like(slots),
        "positions": slots,
        "kv_indices": torch.arange(len(pages)).to(slots),
        "kv_indptr": slots.new_tensor([0, len(pages)]),
        "kv_last_page_len": slots.new_tensor([pages.shape[1 if paged else 2]]),
        "kv_layout": "NHD" if paged else "HND",
    }


def _layer(buffers: LayerBuffers) -> Call | None:
    """In place: two norms, the rotation and the append. Its table must be fp32."""
    import flashinfer

    layer, (q, k, *v) = buffers.layer, buffers.inputs
    if layer.width not in WIDTHS:
        return None
    table, rows = joined_table(buffers, torch.float32)
    rotation = rows, q.flatten(1), k.flatten(1), layer.width, table, layer.pairing == "half"
    norms = zip((q, k), norm_weights(buffers), strict=False)
    steps: list[Call] = [partial(flashinfer.rmsnorm, x, weight, EPS, out=x) for x, weight in norms]
    steps.append(partial(flashinfer.apply_rope_with_cos_sin_cache_inplace, *rotation))
    if layer.cache:
        pages = buffers.once("page table", partial(_page_table, buffers))
        caches = buffers.cache.k, buffers.cache.v
        steps.append(
            partial(flashinfer.append_paged_kv_cache, k, *v, paged_kv_cache=caches, **pages)
        )
    return in_turn(steps, layer_result(buffers))


def _hidden(buffers: HiddenBuffers) -> Call:
    """With a residual it works only in place."""
    import flashinfer

    x, residual, weight = buffers.x, buffers.residual, buffers.weight
    if residual is None:
        return partial(flashinfer.rmsnorm, x, weight, EPS)
    return in_turn([partial(flashinfer.fused_add_rmsnorm, x, residual, weight, EPS)], (x, residual))


flashinfer = contender(_layer, _hidden)
