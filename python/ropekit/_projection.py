"""A layer's matrix products with the small steps around them. `_functions` tells how calls travel.

The native module returns None, having only checked the arguments, where the framework's own product
is the faster one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ropekit import _native, _unfused
from ropekit._arguments import (
    Activation,
    Array,
    BadPosition,
    Cache,
    Norm,
    Pairing,
    Positions,
    Rounding,
)
from ropekit._functions import compiling, rope_append, traceable
from ropekit._table import Table


def project(
    x: Array,
    weight: Array,
    norm: Norm | None = None,
    bias: Array | None = None,
    gate: Array | None = None,
    activation: Activation = "silu",
    residual: Array | None = None,
    *,
    gate_bias: Array | None = None,
    inplace: bool = False,
) -> Array:
    """Returns `residual + activation(h @ gate.T) * (h @ weight.T + bias)`, where h is x's norm.

    Every part but x and `weight` is optional. Up to 16 tokens it is one kernel. It has no gradient.

    Args:
        x: `[tokens, hidden]` or `[batch, tokens, hidden]`.
        weight: `[outputs, hidden]`, as `nn.Linear` holds it, in x's dtype. So is `gate`.
        inplace: put the result in `residual`.
    """
    result = (traceable() if compiling() else _native).project(
        x,
        weight,
        norm=norm,
        bias=bias,
        gate=gate,
        gate_bias=gate_bias,
        activation=activation,
        residual=residual,
        inplace=inplace,
    )
    if result is not None:
        return result
    linears = (weight, bias), (gate, gate_bias)
    return _unfused.project(x, norm, *linears, activation, residual, inplace)


def _three(name: str, values: Sequence[Array]) -> Sequence[Array]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} must be a tuple for q, k and v, got {type(values).__name__}")
    if len(values) != 3:
        raise ValueError(f"{name} must have one entry each for q, k and v, got {len(values)}")
    return values


def project_append(
    x: Array,
    weights: Sequence[Array | None],
    table: Table | None,
    positions: Array | Positions | None,
    cache: Cache,
    norm: Norm | None = None,
    biases: Sequence[Array | None] | None = None,
    *,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    q_scale: Array | float | None = None,
    pairing: Pairing = "half",
    offset: int = 0,
    rounding: Rounding = "fp32",
    bad_position: BadPosition = "error",
    inverse: bool = False,
) -> Array:
    """Projects x's norm to q, k and v, does what `rope_append` does with them, and returns q.

    Args:
        x: `[tokens, hidden]` or `[batch, tokens, hidden]`.
        weights: those of q, k and v, each `[heads * width, hidden]`. They may be slices of one. The
            cache gives the widths, and q's is k's. That of v is None if the cache has no v.
        biases: those of q, k and v, any of which may be None.
    """
    wq, wk, wv = _three("weights", weights)
    bq, bk, bv = (None, None, None) if biases is None else _three("biases", biases)
    result = (traceable() if compiling() else _native).project_append(
        x, wq, wk, wv, table, positions, cache, norm=norm, bq=bq, bk=bk, bv=bv,
        q_norm=q_norm, k_norm=k_norm, v_norm=v_norm, pairing=pairing, offset=offset,
        rounding=rounding, bad_position=bad_position, inverse=inverse, q_scale=q_scale,
    )  # fmt: skip
    if result is not None:
        return result
    append = partial(
        rope_append, table=table, positions=positions, cache=cache,
        q_norm=q_norm, k_norm=k_norm, v_norm=v_norm, pairing=pairing, offset=offset,
        rounding=rounding, bad_position=bad_position, inverse=inverse, q_scale=q_scale,
    )  # fmt: skip
    return _unfused.project_append(x, norm, weights, (bq, bk, bv), (cache.k, cache.v), append)
