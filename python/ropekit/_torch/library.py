"""The operators of the fused pass and the norm.

Saved programs name these schemas, so none may change: a new argument needs a new operator.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ropekit import _native
from ropekit._torch.arguments import Maybe, NormOptions, NormTensors, RopeOptions, RopeTensors
from ropekit._torch.autograd import FirstOrderOnly, RmsNorm, Rope
from ropekit._torch.registry import define

_ROTATION = (
    "Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, Tensor? ids, Tensor? starts, "
    "Tensor? cu_seqlens, float q_eps, int q_form, float k_eps, int k_form, int[]? axis_map, "
    "str pairing, int offset, str rounding, str bad_position, bool inverse"
)
_CACHE = (
    "Tensor? v_weight, Tensor(c!) k_cache, Tensor(d!) v_cache, Tensor? slots, "
    "Tensor? k_scale, Tensor? v_scale, float v_eps, int v_form, str layout"
)
_APPEND = f"Tensor v, {_CACHE}"
ANY_ROTATION = _ROTATION.replace("Tensor cos, Tensor sin", "Tensor? cos, Tensor? sin")
ANY_CACHE = _CACHE.replace("Tensor(d!)", "Tensor(d!)?") + (
    ", Tensor? q_scale, SymInt? start, float? q_number, float? k_number, float? v_number, "
    "str? cache_dtype, int? padding_slot, bool padded"
)
_NORM = "Tensor? weight, float eps, bool divide, bool round_before_weight, bool unit_offset"
_NORM_BACKWARD = (
    "Tensor upstream, Tensor? upstream_sum, Tensor x, Tensor? weight, float eps, "
    "bool unit_offset, bool weight_gradient"
)
_GATING = "Tensor? gate, bool gate_first, int? group_size"


def _like(*tensors: Maybe) -> tuple[Maybe, ...]:
    return tuple(None if tensor is None else torch.empty_like(tensor) for tensor in tensors)


def _select(kind: Any, arguments: Any) -> Any:
    """The named tuple `kind`, with None for a field that the operator lacks."""
    return kind._make(getattr(arguments, name, None) for name in kind._fields)


def _differentiate_rope(arguments: Any) -> Any:
    return Rope.apply(_select(RopeOptions, arguments), *_select(RopeTensors, arguments))


def _differentiate_norm(arguments: Any) -> Any:
    return RmsNorm.apply(_select(NormOptions, arguments), *_select(NormTensors, arguments))


def _first_order_only(name: str) -> Callable[[Any], Any]:
    return lambda arguments: FirstOrderOnly.apply(getattr(torch.ops.ropekit, name), *arguments)


def _define_forward(schema: str, native: Callable[..., Any], *others: Any) -> None:
    partial(define, check=native)(schema, native, *others)


def new_q_dtype(a: Any, unscaled: torch.dtype) -> torch.dtype:
    if a.q_scale is None and a.q_number is None:
        return unscaled
    e5m2 = a.k_cache.dtype == torch.float8_e5m2 or a.cache_dtype == "float8_e5m2"
    return torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn


def _fake_serving_append(a: Any) -> Any:
    dtype = new_q_dtype(a, a.q.dtype)
    return torch.empty_like(a.q) if dtype == a.q.dtype else a.q.new_empty(a.q.shape, dtype=dtype)


def _fake_rope_backward(a: Any) -> tuple[Maybe, ...]:
    weights = (a.q_weight, a.k_weight) if a.weight_gradients else (None, None)
    return _like(
        a.q_upstream if a.q is None else a.q, a.k_upstream if a.k is None else a.k, *weights
    )


_define_forward(
    f"rope(Tensor q, Tensor? k, {_ROTATION}) -> (Tensor, Tensor)",
    _native.flat_rope,
    lambda a: _like(a.q, a.k),
    _differentiate_rope,
)
_define_forward(f"rope_(Tensor(a!) q, Tensor(b!)? k, {_ROTATION}) -> ()", _native.flat_rope)
_define_forward(
    f"rope_append(Tensor q, Tensor k, {_ROTATION}, {_APPEND}) -> Tensor",
    _native.flat_rope_append,
    lambda a: torch.empty_like(a.q),
)
_define_forward(
    f"rope_append_(Tensor(a!) q, Tensor k, {_ROTATION}, {_APPEND}) -> ()", _native.flat_rope_append
)
_define_forward(
    f"serving_append(Tensor q, Tensor k, {ANY_ROTATION}, Tensor? v, {ANY_CACHE}) -> Tensor",
    _native.flat_rope_append,
    _fake_serving_append,
)
_define_forward(
    f"serving_append_(Tensor(a!) q, Tensor k, {ANY_ROTATION}, Tensor? v, {ANY_CACHE}) -> ()",
    _native.flat_rope_append,
)
define(
    f"rope_backward(Tensor q_upstream, Tensor? k_upstream, Tensor? q, Tensor? k, {_ROTATION}, "
    "bool weight_gradients) -> (Tensor, Tensor, Tensor, Tensor)",
    _native.rope_backward,
    _fake_rope_backward,
    _first_order_only("rope_backward"),
)
for _prefix, _norm in ("", _NORM), ("gated_", f"{_NORM}, {_GATING}"):
    _define_forward(
        f"{_prefix}rms_norm(Tensor x, {_norm}) -> Tensor",
        _native.flat_rms_norm,
        lambda a: torch.empty_like(a.x),
        _differentiate_norm,
    )
    _define_forward(
        f"{_prefix}add_rms_norm(Tensor x, Tensor residual, {_norm}) -> (Tensor, Tensor)",
        _native.flat_rms_norm,
        lambda a: _like(a.x, a.residual),
        _differentiate_norm,
    )
    _define_forward(
        f"{_prefix}rms_norm_(Tensor(a!) x, Tensor(b!)? residual, {_norm}) -> ()",
        _native.flat_rms_norm,
    )
define(
    f"rms_norm_backward({_NORM_BACKWARD}) -> (Tensor, Tensor)",
    _native.rms_norm_backward,
    lambda a: _like(a.x, a.weight if a.weight_gradient else None),
    _first_order_only("rms_norm_backward"),
)
define(
    f"gated_rms_norm_backward({_NORM_BACKWARD}, {_GATING}) -> (Tensor, Tensor, Tensor)",
    _native.rms_norm_backward,
    lambda a: _like(a.x, a.weight if a.weight_gradient else None, None if a.gate is None else a.x),
    _first_order_only("gated_rms_norm_backward"),
)
