"""The fused pass and the norm.

Each function calls the native module, which hands torch tensors that need torch's dispatcher on to
`ropekit._torch`: those that need gradients, subclasses, and any under a tracer. Dynamo cannot look
into the native module, so under it the call goes there at once.
"""

from __future__ import annotations

import sys
from typing import Any

from ropekit import _native
from ropekit._arguments import Array, BadPosition, Cache, Norm, Pairing, Positions, Rounding
from ropekit._table import Table


def compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")  # torch's own attributes take longer to find
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # an old torch, or one that another thread is still importing
        return False


def traceable() -> Any:
    import ropekit._torch

    return ropekit._torch


def rope(
    q: Array,
    k: Array | None,
    table: Table,
    positions: Array | Positions | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    pairing: Pairing = "half",
    offset: int = 0,
    rounding: Rounding = "fp32",
    inplace: bool = False,
    bad_position: BadPosition = "error",
    *,
    inverse: bool = False,
) -> tuple[Array, Array | None]:
    """Normalises (optionally) and rotates q and k in one pass, and returns them.

    Args:
        q: `[tokens, heads, width]` or `[batch, tokens, heads, width]`, with any strides.
        k: likewise, with its own head count and width, or None.
        table: its width is half the number of rotated channels.
        positions: ids `[tokens]` or `[batch, tokens]`, a `Positions`, or None when the table has
            one row for each token.
        offset: the first rotated channel. A negative one counts from the end of each head.
        rounding: "fp32" rounds once; "stepwise" rounds each step, as eager PyTorch does.
        bad_position: "keep" leaves a token outside the table unrotated, with no error.
        inverse: rotate the opposite way.
    """
    result: tuple[Array, Array | None] = (traceable() if compiling() else _native).rope(
        q,
        k,
        table,
        positions,
        q_norm=q_norm,
        k_norm=k_norm,
        pairing=pairing,
        offset=offset,
        rounding=rounding,
        bad_position=bad_position,
        inverse=inverse,
        inplace=inplace,
    )
    return result


def rope_append(
    q: Array,
    k: Array,
    v: Array | None,
    table: Table | None,
    positions: Array | Positions | None,
    cache: Cache,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    pairing: Pairing = "half",
    offset: int = 0,
    rounding: Rounding = "fp32",
    inplace: bool = False,
    bad_position: BadPosition = "error",
    *,
    v_norm: Norm | None = None,
    q_scale: Array | float | None = None,
    inverse: bool = False,
) -> Array:
    """Does what `rope` does, writes the new k and v to `cache`, and returns the new q.

    k and v themselves are never changed, and v is not rotated.

    Args:
        v: None if the cache has no v.
        table: None for a layer that does not rotate. Positions then serve only as missing slots.
        q_scale: like the cache's scales. The new q is then `q / q_scale` in the k cache's float8
            type, or else in float8_e4m3fn.
    """
    return (traceable() if compiling() else _native).rope_append(
        q,
        k,
        v,
        table,
        positions,
        cache,
        q_norm=q_norm,
        k_norm=k_norm,
        v_norm=v_norm,
        q_scale=q_scale,
        pairing=pairing,
        offset=offset,
        rounding=rounding,
        bad_position=bad_position,
        inverse=inverse,
        inplace=inplace,
    )


def rms_norm(
    x: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    residual: Array | None = None,
    gate: Array | None = None,
    gate_first: bool = False,
    group_size: int | None = None,
    divide: bool = False,
    round_before_weight: bool = False,
    unit_offset: bool = False,
    inplace: bool = False,
) -> Array:
    """Normalises the last axis of x. `Norm` describes the options.

    With `residual`, normalises `x + residual` and returns `(result, x + residual)`. `inplace` puts
    the result in x and the sum in `residual`. The residual, and so the sum, has x's dtype or is
    float32.

    Args:
        gate: like x. The result is `norm(x) * silu(gate)`. It cannot go with `residual`.
        gate_first: `norm(x * silu(gate))` instead, as Mamba-2 does.
        group_size: each run of this many channels has its own rms. The weight is still `[width]`.
    """
    return (traceable() if compiling() else _native).rms_norm(
        x,
        weight,
        eps=eps,
        residual=residual,
        gate=gate,
        gate_first=gate_first,
        group_size=group_size,
        divide=divide,
        round_before_weight=round_before_weight,
        unit_offset=unit_offset,
        inplace=inplace,
    )


def check() -> None:
    """Waits for the GPU, then raises IndexError if a kernel met a bad position or slot."""
    _native.check()
