"""Workloads as the CUDA kernels of vLLM 0.26 do them. None means that they cannot."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch

import ropekit as rk
from benchmarks.common.harness import Call
from benchmarks.peers.serving import contender, in_turn, joined_table, layer_result, norm_weights
from benchmarks.workloads import EPS, HiddenBuffers, LayerBuffers, Rearranged
from benchmarks.workloads.layer import BLOCK_SIZE, PADDING_HEADS

NORM_WIDTHS = (64, 128, 256)


def _operators() -> Any:
    importlib.import_module("vllm._C_stable_libtorch")
    return torch.ops._C


def _layer(buffers: LayerBuffers) -> Call | None:
    """One kernel for any norms and the rotation, and one for the append."""
    layer, (q, k, *v), operators = buffers.layer, buffers.inputs, _operators()
    table, rows = joined_table(buffers, layer.dtype)
    halves = layer.pairing == "half"
    if layer.cache not in (None, "paged"):
        return None
    if layer.norm is None:
        steps = [partial(operators.rotary_embedding, rows, q, k, layer.width, table, halves)]
    elif layer.layout == "packed" and layer.width in NORM_WIDTHS:
        heads = layer.heads, layer.kv_heads, layer.kv_heads if v else 0
        rest = layer.width, EPS, *norm_weights(buffers), table, halves, rows
        steps = [partial(operators.fused_qk_norm_rope, buffers.projection, *heads, *rest)]
    else:
        return None
    if layer.cache:
        cache, one = buffers.cache, buffers.once("one", lambda: torch.ones(1, device=q.device))
        arguments = k, *v, cache.k, cache.v, cache.slots, "auto", one, one
        steps.append(partial(torch.ops._C_cache_ops.reshape_and_cache_flash, *arguments))
    return in_turn(steps, layer_result(buffers))


def _single_kernel(given: LayerBuffers) -> Call | None:
    """MiniMax-M3's, which is vLLM's only one for the whole pass.

    It appends only for rows that end in an indexer's heads, which it is told to skip. It adds 1 to
    its weights, and keeps k and v side by side in one cache.
    """
    layer = given.layer
    if (layer.width, layer.pairing, layer.cache) != (128, "half", "paged") or layer.norm is None:
        return None
    buffers = given.with_layout("padded")
    table, rows = joined_table(buffers, layer.dtype)
    joined = torch.cat([buffers.cache.k, buffers.cache.v], dim=-1)
    k_cache, v_cache = joined.chunk(2, dim=-1)
    buffers.cache = rk.Cache(k_cache, v_cache, buffers.slots)
    weights = [weight - 1 for weight in norm_weights(buffers)]
    unused_cache = joined.new_empty(len(joined), BLOCK_SIZE, layer.width)
    step = partial(
        _operators().fused_minimax_m3_qknorm_rope_kv_insert,
        buffers.projection, *weights, table, rows, layer.heads, layer.kv_heads, table.shape[1], EPS,
        *weights, PADDING_HEADS - 1, buffers.slots, None, joined.transpose(1, 2), unused_cache,
        BLOCK_SIZE, None, None, "auto", True,
    )  # fmt: skip
    return Rearranged(in_turn([step], layer_result(buffers)), buffers)


def _hidden(buffers: HiddenBuffers) -> Call:
    x, residual, weight, operators = buffers.x, buffers.residual, buffers.weight, _operators()

    def normalise() -> torch.Tensor:
        operators.rms_norm(out := torch.empty_like(x), x, weight, EPS)
        return out

    if residual is None:
        return normalise
    return in_turn([partial(operators.fused_add_rms_norm, x, residual, weight, EPS)], (x, residual))


general = contender(_layer, _hidden)
single_kernel = contender(_single_kernel)
