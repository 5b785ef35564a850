"""The projections in NumPy, with each product summed in float64.

Where fp32 holds every partial sum exactly, in any order, these are the bits of every device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ropekit import Cache, Norm
from testing import reference
from testing.arrays import FP32, to_numpy
from testing.reference import Values, widen


def exact_product(h: Any, weight: Any, bias: Any = None) -> Values:
    product: Values = to_numpy(h).astype(np.float64) @ to_numpy(weight).astype(np.float64).T
    return product if bias is None else product + widen(bias)


def _input(x: Any, norm: Norm | None) -> Values:
    values = to_numpy(x)
    if norm is None or values.size == 0:
        return values
    return reference.normalise(values[..., None, :], norm)[..., 0, :]


@np.errstate(all="ignore")
def _linear(h: Values, weight: Any, bias: Any) -> Values:
    return exact_product(h, weight, bias).astype(FP32).astype(h.dtype)


@np.errstate(all="ignore")
def project(
    x: Any,
    weight: Any,
    norm: Norm | None = None,
    bias: Any = None,
    gate: Any = None,
    residual: Any = None,
    gate_bias: Any = None,
) -> Values:
    """The gate's activation is SiLU."""
    h = _input(x, norm)
    y = _linear(h, weight, bias)
    if gate is not None:
        activated, _ = reference.silu(_linear(h, gate, gate_bias))
        y = (reference.rounded(activated, h.dtype) * widen(y)).astype(h.dtype)
    return y if residual is None else (widen(residual) + widen(y)).astype(h.dtype)


def project_append(
    x: Any,
    weights: Sequence[Any],
    cache: Cache,
    norm: Norm | None = None,
    biases: Sequence[Any] | None = None,
    **options: Any,
) -> tuple[Values, ...]:
    """Returns q, and what the k and v caches hold afterwards."""
    h = _input(x, norm)
    widths = cache.k.shape[-1], cache.k.shape[-1], cache.v.shape[-1]
    q, k, v = (
        _linear(h, weight, bias).reshape(*h.shape[:-1], len(weight) // width, width)
        for weight, bias, width in zip(weights, biases or [None] * 3, widths, strict=True)
    )
    return reference.rope_append(q, k, v, cache=cache, **options)
