"""Workloads as Liger does them. None means that it cannot."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.common.harness import Call
from benchmarks.peers.pytorch import destinations
from benchmarks.peers.serving import is_usual, norm_weights
from benchmarks.workloads import EPS, Buffers, HiddenBuffers, LayerBuffers, Rearranged


def _norm(x: Tensor, weight: Tensor) -> Any:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, EPS)


def _norm_backward(x: Tensor, weight: Tensor) -> Any:
    """Runs the forward pass, and returns its backward as a function of the upstream gradient."""
    from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward

    _, rows, inverse, block, warps, casting = rms_norm_forward(x, weight, EPS, 0.0, "llama", None)
    saved = rows, weight, inverse, 0.0, casting, block, warps, False, None
    return lambda upstream: rms_norm_backward(upstream, *saved)


def _layer(buffers: LayerBuffers) -> Call | None:
    """It rotates dense inputs in place. It has no append, so torch's is used."""
    from liger_kernel.ops.rope import LigerRopeFunction, rope_backward

    layer, weights = buffers.layer, norm_weights(buffers)
    if not layer.inplace and not weights and (layer.rotated or layer.width) < layer.width:
        return None  # It would leave out the copy of the other channels.
    (q, k, *v), upstream = buffers.inputs, buffers.upstream
    cos, sin = buffers.once(
        "Liger's rows", lambda: [half.repeat(1, 2)[None] for half in buffers.table_rows()]
    )

    def rotate(kernel: Any, q: Tensor, k: Tensor) -> list[Tensor]:
        q, k = kernel(q[None].transpose(1, 2), k[None].transpose(1, 2), cos, sin)[:2]
        return [q[0].transpose(0, 1), k[0].transpose(0, 1)]

    if layer.backward and not weights:
        return partial(rotate, rope_backward, *upstream)
    if layer.backward:
        norms = list(map(_norm_backward, (q, k), weights))

        def backward() -> list[Tensor]:
            q, k = (f(x) for f, x in zip(norms, rotate(rope_backward, *upstream), strict=True))
            return [q[0], k[0], q[1], k[1]]

        return backward
    caches = destinations(buffers) if layer.cache else []

    def forward() -> Any:
        new_q, new_k = rotate(
            LigerRopeFunction.apply, *(map(_norm, (q, k), weights) if weights else (q, k))
        )
        for cache, x in zip(caches, (new_k, *v), strict=False):
            cache.write(x)
        return new_q if caches else (new_q, new_k)

    return forward


def _hidden(buffers: HiddenBuffers) -> Call | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    x, weight, residual = buffers.x, buffers.weight, buffers.residual
    if buffers.hidden.backward:
        if residual is not None:
            return None
        return partial(_norm_backward(x, weight), buffers.upstream)
    if residual is None:
        return partial(_norm, x, weight)
    return partial(LigerFusedAddRMSNormFunction.apply, x, residual, weight, EPS)


def liger(buffers: Buffers) -> Call | None:
    if isinstance(buffers, HiddenBuffers):
        return None if buffers.hidden.gate or buffers.hidden.fp32_residual else _hidden(buffers)
    assert isinstance(buffers, LayerBuffers)
    if not is_usual(buffers.layer) or buffers.layer.pairing != "half":
        return None
    dense = buffers.with_layout("dense")
    call = _layer(dense)
    return call and Rearranged(call, dense)
