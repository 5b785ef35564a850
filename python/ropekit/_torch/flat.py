"""The native calls with flat arguments, tensors first: the form that autograd and schemas need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ropekit import _native
from ropekit._arguments import Cache, Norm, Positions
from ropekit._table import Table

# A norm's form is the C API's flags, or NO_NORM.
NO_NORM = -1
DIVIDE, ROUND_BEFORE_WEIGHT, UNIT_OFFSET, ACROSS_HEADS, AFTER_ROTATION = 1, 2, 4, 8, 16
_FLAGS = ("divide", "round_before_weight", "unit_offset", "across_heads", "after_rotation")
_KEYWORDS = {
    form: {name: True for bit, name in enumerate(_FLAGS) if form >> bit & 1} for form in range(32)
}

Maybe: TypeAlias = Tensor | None


class Options(NamedTuple):
    """Everything about a rotation that is not a tensor."""

    q_eps: float
    q_form: int
    k_eps: float
    k_form: int
    axis_map: Sequence[int] | None
    pairing: str
    offset: int
    rounding: str
    bad_position: str
    inverse: bool


def intercepted() -> bool:
    """Whether a tracer or a transform is watching, which a direct native call would escape."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def split_norm(name: str, norm: Norm | None) -> tuple[Maybe, float, int]:
    if norm is None:
        return None, 0.0, NO_NORM
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} must be a ropekit.Norm or None, got {type(norm).__name__}")
    form = (
        (DIVIDE if norm.divide else 0)
        | (ROUND_BEFORE_WEIGHT if norm.round_before_weight else 0)
        | (UNIT_OFFSET if norm.unit_offset else 0)
        | (ACROSS_HEADS if norm.across_heads else 0)
        | (AFTER_ROTATION if norm.after_rotation else 0)
    )
    return norm.weight, norm.eps, form


def join_norm(weight: Maybe, eps: float, form: int) -> Norm | None:
    if form == NO_NORM:
        return None
    if form not in _KEYWORDS:
        raise ValueError(f"a norm's form must be from -1 to 31, got {form}")
    return Norm(weight, eps, **_KEYWORDS[form])


def _bundle(tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...]:
    """The table, the positions and both norms, from what follows q and k in a schema."""
    q_weight, k_weight, cos, sin, positions, starts, cu_seqlens = tensors
    q_eps, q_form, k_eps, k_form, axis_map = options[:5]
    if starts is not None or cu_seqlens is not None or axis_map is not None:
        positions = Positions(positions, axis_map=axis_map, starts=starts, cu_seqlens=cu_seqlens)
    q_norm, k_norm = join_norm(q_weight, q_eps, q_form), join_norm(k_weight, k_eps, k_form)
    return Table(cos, sin), positions, q_norm, k_norm


def rope(tensors: Sequence[Any], options: Sequence[Any], inplace: bool, guard: bool) -> Any:
    """`tensors` are q, k, their weights, cos, sin, ids, starts and cu_seqlens."""
    arguments: Any = *tensors[:2], *_bundle(tensors[2:], options), *options[5:], inplace, guard
    return _native.rope(*arguments)


def rope_backward(
    q_upstream: Tensor,
    k_upstream: Maybe,
    tensors: Sequence[Any],
    options: Sequence[Any],
    weight_gradients: bool,
    guard: bool,
) -> Any:
    arguments: Any = (
        *tensors[:2],
        *_bundle(tensors[2:], options),
        *options[5:],
        weight_gradients,
        guard,
    )
    return _native.rope_backward(q_upstream, k_upstream, *arguments)


def rope_append(
    tensors: Sequence[Any],
    options: Sequence[Any],
    appended: Sequence[Any],
    inplace: bool,
    guard: bool,
) -> Any:
    v, v_weight, k_cache, v_cache, slots, k_scale, v_scale, v_eps, v_form, layout = appended
    table, positions, q_norm, k_norm = _bundle(tensors[2:], options)
    cache = Cache(k_cache, v_cache, slots, layout=layout, k_scale=k_scale, v_scale=v_scale)
    norms = q_norm, k_norm, join_norm(v_weight, v_eps, v_form)
    arguments: Any = *tensors[:2], v, table, positions, cache, *norms, *options[5:], inplace, guard
    return _native.rope_append(*arguments)
