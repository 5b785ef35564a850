"""docs/arithmetic.md as plain NumPy, with no regard for speed.

`rope`, `rope_append` and `rms_norm` take the arguments of their namesakes in ropekit, as NumPy
arrays or torch tensors, and return NumPy arrays. Nothing here changes or validates its arguments.
A bad position gives what a GPU gives: NaN in the rotated channels.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ropekit import Cache, Norm, Positions, Table
from testing.arrays import FP8, FP32, to_numpy

Values: TypeAlias = NDArray[Any]

PARTIALS = 64
NARROW_WIDTH = 1024
SEGMENT = 128
MINUS_LOG2_E = np.float32(-np.log2(np.e))
EXP2_COEFFICIENTS = np.array([1, 0.693147, 0.24022247, 0.05550711, 0.009671292, 0.0013269533], FP32)
REVERSED_PAIRING = {
    "half": "half",
    "interleaved": "interleaved",
    "interleaved_to_half": "half_to_interleaved",
    "half_to_interleaved": "interleaved_to_half",
}


def widen(array: Any) -> Values:
    return to_numpy(array).astype(FP32)


def rounded(values: Values, dtype: np.dtype[Any]) -> Values:
    """`[v]`: fp32 values rounded to `dtype`, to nearest even, and held in fp32 again."""
    return values.astype(dtype).astype(FP32)


# ---- Sums ----


def _split(values: Values, size: int) -> Values:
    """Cuts the last axis into runs of `size`, the last of them padded with zeros."""
    *rows, width = values.shape
    runs = -(-width // size)
    padded = np.zeros((*rows, runs * size), FP32)
    padded[..., :width] = values
    return padded.reshape(*rows, runs, size)


def _narrow_sum(values: Values) -> Values:
    partials = np.zeros((*values.shape[:-1], PARTIALS), FP32)
    for run in np.moveaxis(_split(values, PARTIALS), -2, 0):
        partials += run
    halves = _split(partials, PARTIALS // 2)
    for distance in (16, 8, 4, 2, 1):
        halves = halves[..., :distance] + halves[..., distance:]
    return halves[..., 0, :] + halves[..., 1, :]


def ordered_sum(values: Values) -> Values:
    """The fp32 sum along the last axis, which is kept with a size of 1."""
    if values.shape[-1] > NARROW_WIDTH:
        values = _narrow_sum(_split(values, SEGMENT))[..., 0]
    return _narrow_sum(values)


def _row_sum(values: Values, norm: Norm) -> tuple[Values, np.float32]:
    """The sum over each head, or over all heads of each token, and how many terms it has."""
    if norm.across_heads:
        *tokens, heads, width = values.shape
        values = values.reshape(*tokens, 1, heads * width)
    return ordered_sum(values), np.float32(int(values.shape[-1]))


# ---- Gate ----


@np.errstate(all="ignore")
def sigmoid(z: Values) -> Values:
    exponent = z * MINUS_LOG2_E
    t = np.maximum(exponent, -126)
    n = np.rint(t)
    power = np.zeros_like(t)
    for coefficient in reversed(EXP2_COEFFICIENTS):
        power = power * (t - n) + coefficient
    return np.where(exponent < 125, 1 / (1 + np.ldexp(power, n.astype(np.int32))), 0)


@np.errstate(all="ignore")
def silu(gate: Any) -> tuple[Values, Values]:
    """The SiLU of `gate` and its derivative, in fp32."""
    z = widen(gate)
    sigma = sigmoid(z)
    return z * sigma, sigma * (1 + z * (1 - sigma))


# ---- Norm ----


@np.errstate(all="ignore")
def root_mean_square(x: Values, norm: Norm) -> Values:
    total, count = _row_sum(x * x, norm)
    rms: Values = np.sqrt(total / count + np.float32(norm.eps))
    return rms


def _weighted(values: Values, norm: Norm) -> Values:
    if norm.weight is None:
        return values
    weight: Values = widen(norm.weight).reshape(-1, values.shape[-1])
    if len(weight) == 1:
        weight = weight[0]
    result: Values = values * (1 + weight if norm.unit_offset else weight)
    return result


@np.errstate(all="ignore")
def normalise(x: Any, norm: Norm, dtype: np.dtype[Any] | None = None) -> Values:
    """The norm stage on `[..., heads, width]`. It rounds to `dtype`, by default x's own."""
    dtype = to_numpy(x).dtype if dtype is None else dtype
    x = widen(x)
    rms = root_mean_square(x, norm)
    unit = x / rms if norm.divide else x * (1 / rms)
    if norm.round_before_weight:
        unit = rounded(unit, dtype)
    return _weighted(unit, norm).astype(dtype)


def _grouped(array: Any, group_size: int | None) -> Values:
    """`[..., width]` as `[..., groups, group_size]`, so that each group is a head."""
    values = to_numpy(array)
    *rows, width = values.shape
    return values.reshape(*rows, width // group_size, group_size) if group_size else values


@np.errstate(all="ignore")
def rms_norm(
    x: Any,
    weight: Any,
    eps: float = 1e-6,
    *,
    residual: Any = None,
    gate: Any = None,
    gate_first: bool = False,
    group_size: int | None = None,
    **form: bool,
) -> Any:
    dtype = to_numpy(x).dtype

    def norm_of(values: Any) -> Values:
        result = normalise(_grouped(values, group_size), Norm(weight, eps, **form), dtype)
        return result.reshape(values.shape)

    if residual is not None:
        total = (widen(x) + widen(residual)).astype(to_numpy(residual).dtype)
        return norm_of(total), total
    if gate is None:
        return norm_of(x)
    s, _ = silu(gate)
    return norm_of(widen(x) * s) if gate_first else (widen(norm_of(x)) * s).astype(dtype)


# ---- Positions ----


def position_ids(positions: Any, shape: tuple[int, ...]) -> Values:
    """`[*shape, 1]`, or with an axis map `[*shape, R/2]`. `shape` is q's, less heads and width.

    A token that belongs to no packed sequence gets -1.
    """
    if not isinstance(positions, Positions):
        positions = Positions(positions)
    steps = np.arange(shape[-1])
    starts = np.zeros(1, int) if positions.starts is None else to_numpy(positions.starts).ravel()
    if positions.axis_map is not None:
        ids = np.moveaxis(to_numpy(positions.ids)[list(positions.axis_map)], 0, -1)
        return np.broadcast_to(ids, (*shape, ids.shape[-1]))
    if positions.ids is not None:
        ids = to_numpy(positions.ids)
    elif positions.cu_seqlens is None:
        ids = (starts[:, None] if len(shape) == 2 else starts) + steps
    else:
        bounds = to_numpy(positions.cu_seqlens)
        ids = np.full(shape[-1], -1)
        for i, start in enumerate(np.broadcast_to(starts, len(bounds) - 1)):
            inside = (bounds[i] <= steps) & (steps < bounds[i + 1])
            ids[inside] = start + steps[inside] - bounds[i]
    return np.broadcast_to(ids, shape)[..., None]


def gather(table: Table, positions: Any, shape: tuple[int, ...]) -> tuple[Values, Values, Values]:
    """Each token's cosines and sines in fp32, `[*shape, R/2]`, and whether its position is bad."""
    cos, sin = widen(table.cos), widen(table.sin)
    if positions is None:
        return cos, sin, np.zeros(shape, bool)
    ids = position_ids(positions, shape)
    outside = (ids < 0) | (ids >= len(cos))
    index = np.where(outside, 0, ids), np.arange(cos.shape[-1])
    return cos[index], sin[index], np.asarray(outside.any(axis=-1))


# ---- Rotation ----


def _pair_slices(order: str, offset: int, pairs: int) -> tuple[slice, slice]:
    if order == "half":
        return slice(offset, offset + pairs), slice(offset + pairs, offset + 2 * pairs)
    return slice(offset, offset + 2 * pairs, 2), slice(offset + 1, offset + 2 * pairs, 2)


@np.errstate(all="ignore")
def rotate(
    x: Any,
    cos: Any,
    sin: Any,
    pairing: str = "half",
    offset: int = 0,
    rounding: str = "fp32",
    inverse: bool = False,
    *,
    kept: Any = False,
    poisoned: Any = False,
) -> Values:
    """The rotation stage on `[..., heads, width]`, with tables `[..., R/2]`.

    `kept` and `poisoned` mark the tokens that stay unrotated and those that become NaN.
    """
    result = to_numpy(x).copy()
    dtype, pairs = result.dtype, cos.shape[-1]
    offset += result.shape[-1] if offset < 0 else 0
    read, _, written = pairing.partition("_to_")
    a, b = (widen(result[..., part]) for part in _pair_slices(read, offset, pairs))
    c, s = widen(cos)[..., None, :], widen(sin)[..., None, :]
    s = -s if inverse else s
    if rounding == "stepwise":
        c, s = rounded(c, dtype), rounded(s, dtype)
        first = rounded(a * c, dtype) - rounded(b * s, dtype)
        second = rounded(b * c, dtype) + rounded(a * s, dtype)
    else:
        first, second = a * c - b * s, b * c + a * s
    kept, poisoned = np.asarray(kept)[..., None, None], np.asarray(poisoned)[..., None, None]
    parts = _pair_slices(written or read, offset, pairs)
    for part, new, old in zip(parts, (first, second), (a, b), strict=True):
        result[..., part] = np.where(poisoned, np.nan, np.where(kept, old, new)).astype(dtype)
    return result


def _operand(x: Any, norm: Norm | None, **rotation: Any) -> Values:
    if norm is None:
        return rotate(x, **rotation)
    if norm.after_rotation:
        return normalise(rotate(x, **rotation), norm)
    return rotate(normalise(x, norm), **rotation)


def _rotation(q: Any, table: Table, positions: Any, bad_position: str) -> dict[str, Any]:
    cos, sin, bad = gather(table, positions, tuple(q.shape[:-2]))
    return {"cos": cos, "sin": sin, "kept": bad, "poisoned": bad & (bad_position == "error")}


def rope(
    q: Any,
    k: Any,
    table: Table,
    positions: Any = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    *,
    bad_position: str = "error",
    **options: Any,
) -> tuple[Values, Values | None]:
    options |= _rotation(q, table, positions, bad_position)
    return _operand(q, q_norm, **options), None if k is None else _operand(k, k_norm, **options)


# ---- Cache ----


@np.errstate(all="ignore")
def quantise(x: Any, scale: Any, dtype: np.dtype[Any] = FP8) -> Values:
    """`[..., heads, width]` as saturated fp8."""
    scaled, largest = widen(x) / widen(scale).reshape(-1, 1), float(ml_dtypes.finfo(dtype).max)
    result: Values = np.clip(scaled, -largest, largest).astype(dtype)
    return result


def _append(cache: Any, layout: str, slots: Values, x: Values, scale: Any) -> Values:
    result = to_numpy(cache).copy()
    by_token = result if layout == "paged" else result.swapaxes(1, 2)
    x = x if scale is None else quantise(x, scale, result.dtype)
    slots = np.atleast_2d(slots)
    x = x.reshape(*slots.shape, *x.shape[-2:])
    for b, s in np.argwhere((slots >= 0) & (slots < _capacity(result, layout))):
        place = (b, slots[b, s]) if layout == "dense" else divmod(slots[b, s], by_token.shape[1])
        by_token[place] = x[b, s]
    return result


def _unrotated(x: Any, norm: Norm | None) -> Values:
    return to_numpy(x) if norm is None else normalise(x, norm)


def _capacity(cache: Any, layout: str) -> int:
    block_size: int = cache.shape[1 if layout == "paged" else 2]
    return block_size if layout == "dense" else len(cache) * block_size


def rope_append(
    q: Any,
    k: Any,
    v: Any,
    table: Table | None,
    positions: Any,
    cache: Cache,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    *,
    v_norm: Norm | None = None,
    q_scale: Any = None,
    bad_position: str = "error",
    **options: Any,
) -> tuple[Values, ...]:
    """Returns the new q, and what the caches of k and any v hold afterwards.

    The cache has four axes and its true dtype, and padding has the slot -1.
    """
    shape = tuple(q.shape[:-2])
    if cache.slots is None:
        slots, padding = position_ids(positions, shape)[..., 0], np.zeros(shape, bool)
    else:
        slots = np.broadcast_to(to_numpy(cache.slots), shape)
        padding = slots == -1
    bad_slot = (slots < 0) | (slots >= _capacity(cache.k, cache.layout))
    if table is None:
        q, k = _unrotated(q, q_norm), _unrotated(k, k_norm)
    else:
        options |= _rotation(q, table, positions, bad_position)
        options["poisoned"] = (options["poisoned"] | bad_slot) & ~padding
        q, k = _operand(q, q_norm, **options), _operand(k, k_norm, **options)
    keys = _append(cache.k, cache.layout, slots, k, cache.k_scale)
    if q_scale is not None:
        q = quantise(q, q_scale, keys.dtype if keys.itemsize == 1 else FP8)
    if v is None:
        return q, keys
    return q, keys, _append(cache.v, cache.layout, slots, _unrotated(v, v_norm), cache.v_scale)


# ---- Gradients ----


@np.errstate(all="ignore")
def norm_backward(
    upstream: Any, x: Any, norm: Norm, upstream_sum: Any = None
) -> tuple[Values, Values | None]:
    """The gradient of x, and the fp32 terms `[rows, *weight.shape]` that sum to the weight's.

    The order of that sum is the back end's own, so it has no single right answer to the last bit.
    """
    dtype = to_numpy(x).dtype
    g, x = widen(upstream), widen(x)
    r = 1 / root_mean_square(x, norm)
    t = _weighted(g, norm)
    total, count = _row_sum(t * x, norm)
    gradient = (t - x * (((total * r) * r) / count)) * r
    if upstream_sum is not None:
        gradient = gradient + widen(upstream_sum)
    terms = None if norm.weight is None else (g * (x * r)).reshape(-1, *norm.weight.shape)
    return gradient.astype(dtype), terms


@np.errstate(all="ignore")
def rms_norm_backward(
    upstream: Any,
    upstream_sum: Any,
    x: Any,
    weight: Any,
    eps: float,
    unit_offset: bool,
    gate: Any = None,
    gate_first: bool = False,
    group_size: int | None = None,
) -> tuple[Values, Values | None, Values | None]:
    """The gradient of x, the terms of the weight's as in `norm_backward`, and the gate's."""
    norm, dtype, shape = Norm(weight, eps, unit_offset=unit_offset), to_numpy(x).dtype, x.shape
    g, x = _grouped(widen(upstream), group_size), _grouped(widen(x), group_size)
    if gate is None:
        added = None if upstream_sum is None else _grouped(upstream_sum, group_size)
        dx, terms = norm_backward(g, x, norm, added)
        return dx.astype(dtype).reshape(shape), terms, None
    s, ds = silu(_grouped(gate, group_size))
    if gate_first:
        du, terms = norm_backward(g, x * s, norm)
        dx, dz = du * s, (du * x) * ds
    else:
        dx, terms = norm_backward(g * s, x, norm)
        dz = (g * normalise(x, norm)) * ds
    return dx.astype(dtype).reshape(shape), terms, dz.astype(dtype).reshape(shape)


def _operand_backward(
    upstream: Any, x: Any, norm: Norm | None, forward: dict[str, Any]
) -> tuple[Values, Values | None]:
    reverse: dict[str, Any] = forward | {
        "pairing": REVERSED_PAIRING[forward.get("pairing", "half")],
        "inverse": not forward.get("inverse", False),
    }
    if norm is None:
        return rotate(upstream, **reverse), None
    if norm.after_rotation:
        gradient, terms = norm_backward(upstream, rotate(x, **forward), norm)
        return rotate(gradient, **reverse), terms
    return norm_backward(rotate(upstream, **reverse), x, norm)


def rope_backward(
    q_upstream: Any,
    k_upstream: Any,
    q: Any,
    k: Any,
    table: Table,
    positions: Any = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    *,
    bad_position: str = "error",
    **options: Any,
) -> tuple[Values, Values | None, Values | None, Values | None]:
    """The gradients of q and k, and the terms of their weights', as in `norm_backward`."""
    options |= _rotation(q_upstream, table, positions, bad_position)
    dq, q_terms = _operand_backward(q_upstream, q, q_norm, options)
    if k_upstream is None:
        return dq, None, q_terms, None
    dk, k_terms = _operand_backward(k_upstream, k, k_norm, options)
    return dq, dk, q_terms, k_terms
