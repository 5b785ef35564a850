"""Workloads as the kernels of SGLang 1.0 do them. None means that they cannot.

It has three ways to do the pass, each in two kernels, and which is fastest depends on the size.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from benchmarks.common.harness import Call
from benchmarks.peers.serving import contender, in_turn, joined_table, layer_result, norm_weights
from benchmarks.workloads import EPS, HiddenBuffers, LayerBuffers
from benchmarks.workloads.layer import THETA

WIDTHS = (64, 128, 256)


def _applies(buffers: LayerBuffers) -> bool:
    layer = buffers.layer
    whole = (layer.rotated or layer.width) == layer.width
    return whole and layer.width in WIDTHS and layer.cache in (None, "paged")


def _cache_rows(buffers: LayerBuffers) -> list[Tensor]:
    return [x.flatten(0, 1).flatten(1) for x in (buffers.cache.k, buffers.cache.v)]


def _append(buffers: LayerBuffers) -> list[Call]:
    from sglang.kernels.ops.kvcache.kvcache import store_cache

    if not buffers.layer.cache:
        return []
    arguments = *(x.flatten(1) for x in buffers.inputs[1:]), *_cache_rows(buffers), buffers.slots
    return [partial(store_cache, *arguments, reserved_skip_index=-1)]


def _norm_apart(buffers: LayerBuffers) -> Call | None:
    """Any norms, and then the rotation with any append."""
    from sglang.kernels.ops.attention import rope
    from sglang.kernels.ops.layernorm.norm import fused_inplace_qknorm

    if not _applies(buffers):
        return None
    layer, (q, k, *v) = buffers.layer, buffers.inputs
    table, halves = joined_table(buffers, torch.float32), layer.pairing == "half"
    steps: list[Call] = []
    if layer.norm is not None:
        steps.append(partial(fused_inplace_qknorm, q, k, *norm_weights(buffers), EPS))
    if layer.cache:
        arguments = q, k, *v, *_cache_rows(buffers), *table, buffers.slots
        steps.append(partial(rope.apply_rope_inplace_with_kvcache, *arguments, is_neox=halves))
    else:
        steps.append(partial(rope.apply_rope_inplace, q, k, *table, is_neox=halves))
    return in_turn(steps, layer_result(buffers))


def _append_apart(buffers: LayerBuffers) -> Call | None:
    """The norms with the rotation, into a new q, and then any append."""
    from sglang.kernels.ops.attention.qk_norm_rope import qk_norm_rope

    layer, (q, k) = buffers.layer, buffers.inputs[:2]
    if not _applies(buffers) or layer.norm is None or layer.pairing != "half":
        return None
    table, append = joined_table(buffers, torch.float32), in_turn(_append(buffers), None)
    arguments = q.flatten(1), k.flatten(1), *norm_weights(buffers), *table, layer.width, EPS

    def call() -> object:
        new_q = qk_norm_rope(*arguments).view(q.shape)
        append()
        return new_q if layer.cache else (new_q, k)

    return call


def _no_table(buffers: LayerBuffers) -> Call | None:
    """The norms with a rotation that computes its own angles, and then any append."""
    from sglang.kernels.ops.attention.fused_qknorm_rope import fused_qk_norm_rope

    layer = buffers.layer
    wanted = "packed", "consecutive", torch.bfloat16
    if not _applies(buffers) or layer.norm is None:
        return None
    if (layer.layout, layer.positions, layer.dtype) != wanted:
        return None
    step = partial(
        fused_qk_norm_rope, buffers.projection, layer.heads, layer.kv_heads,
        layer.kv_heads if layer.cache else 0, layer.width, EPS, *norm_weights(buffers), THETA,
        layer.pairing == "half", buffers.once("int32 positions", buffers.positions.int),
        factor=1.0, low=0.0, high=0.0, attention_factor=1.0,
    )  # fmt: skip
    return in_turn([step, *_append(buffers)], layer_result(buffers))


def _hidden(buffers: HiddenBuffers) -> Call | None:
    from sglang.kernels.ops.layernorm import norm

    x, residual, weight = buffers.x, buffers.residual, buffers.weight

    def normalise() -> Tensor:
        norm.rmsnorm(x, weight, out := torch.empty_like(x), EPS)
        return out

    if not norm.is_supported_rmsnorm_hidden_size(buffers.hidden.width):
        return None
    if residual is None:
        return normalise
    return in_turn([partial(norm.fused_add_rmsnorm, x, residual, weight, EPS)], (x, residual))


general = contender(_norm_apart, _hidden)
append_apart = contender(_append_apart)
no_table = contender(_no_table)
