"""`torch.ops.ropekit`: schemas, kernels and fake kernels.

An operator cannot return None, so an output that does not exist is an empty tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ropekit import _native
from ropekit._torch import flat
from ropekit._torch.autograd import FirstOrderOnly, RmsNorm, Rope, below_autograd
from ropekit._torch.flat import Maybe

_LIBRARY = torch.library.Library("ropekit", "FRAGMENT")

_ROTATION = (
    "Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, Tensor? ids, Tensor? starts, "
    "Tensor? cu_seqlens, float q_eps, int q_form, float k_eps, int k_form, int[]? axis_map, "
    "str pairing, int offset, str rounding, str bad_position, bool inverse"
)
_APPEND = (
    "Tensor v, Tensor? v_weight, Tensor(c!) k_cache, Tensor(d!) v_cache, Tensor? slots, "
    "Tensor? k_scale, Tensor? v_scale, float v_eps, int v_form, str layout"
)
_NORM = "Tensor? weight, float eps, bool divide, bool round_before_weight, bool unit_offset"

# Where q, k and _ROTATION divide into tensors and options, and where they end.
_TENSORS, _END = 9, 19


def _define(
    schema: str,
    native: Callable[[tuple[Any, ...], bool], Any],
    fake: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
) -> None:
    """`native` takes the arguments and the native module's `guard`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.ropekit, name).default
    returns_nothing = schema.endswith("-> ()")

    def returned(result: Any) -> Any:
        return None if returns_nothing else _filled(*result) if type(result) is tuple else result

    def kernel(*arguments: Any) -> Any:
        return returned(native(arguments, False))

    def autograd(*arguments: Any) -> Any:
        # Plain tensors, as a compiled graph passes, are spared a second dispatch.
        if (result := native(arguments, True)) is not NotImplemented:
            return returned(result)
        reverse = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if not reverse and not _any_tangent(arguments):
            return below_autograd(operator, *arguments)
        if differentiate is None:
            raise RuntimeError(
                f"ropekit.{name} writes to its arguments and has no gradient, but an input "
                "requires one: call it under torch.no_grad(), or use ropekit.rope"
            )
        return differentiate(*arguments)

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)


def _any_tangent(arguments: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    )


def _filled(*outputs: Any) -> tuple[Tensor, ...]:
    return tuple([outputs[0].new_empty(0) if output is None else output for output in outputs])


def _like(*tensors: Maybe) -> tuple[Tensor, ...]:
    return _filled(*(None if tensor is None else torch.empty_like(tensor) for tensor in tensors))


def _nothing(*arguments: Any) -> None:
    pass


def _rope(inplace: bool, arguments: tuple[Any, ...], guard: bool) -> Any:
    return flat.rope(arguments[:_TENSORS], arguments[_TENSORS:], inplace, guard)


def _rope_append(inplace: bool, arguments: tuple[Any, ...], guard: bool) -> Any:
    tensors, options = arguments[:_TENSORS], arguments[_TENSORS:_END]
    return flat.rope_append(tensors, options, arguments[_END:], inplace, guard)


def _rope_backward(arguments: tuple[Any, ...], guard: bool) -> Any:
    q_upstream, k_upstream, *rest = arguments
    tensors, options = rest[:_TENSORS], rest[_TENSORS:_END]
    return flat.rope_backward(q_upstream, k_upstream, tensors, options, rest[_END], guard)


def _fake_rope_backward(
    q_upstream: Tensor, k_upstream: Maybe, q: Maybe, k: Maybe, *arguments: Any
) -> tuple[Tensor, ...]:
    weights = arguments[:2] if arguments[-1] else (None, None)
    return _like(q_upstream if q is None else q, k_upstream if k is None else k, *weights)


def _rms_norm(inplace: bool, arguments: tuple[Any, ...], guard: bool) -> Any:
    x, residual, weight, eps, divide, round_first, unit_offset = arguments
    return _native.rms_norm(
        x, weight, eps, residual, divide, round_first, unit_offset, inplace, guard
    )


def _rms_norm_backward(arguments: Any, guard: bool) -> Any:
    return _native.rms_norm_backward(*(*arguments, guard))


_define(
    f"rope(Tensor q, Tensor? k, {_ROTATION}) -> (Tensor, Tensor)",
    partial(_rope, False),
    lambda q, k, *rest: _like(q, k),
    lambda *arguments: _filled(*Rope.apply(arguments[_TENSORS:], *arguments[:_TENSORS])),
)
_define(f"rope_(Tensor(a!) q, Tensor(b!)? k, {_ROTATION}) -> ()", partial(_rope, True), _nothing)
_define(
    f"rope_append(Tensor q, Tensor k, {_ROTATION}, {_APPEND}) -> Tensor",
    partial(_rope_append, False),
    lambda q, *rest: torch.empty_like(q),
)
_define(
    f"rope_append_(Tensor(a!) q, Tensor k, {_ROTATION}, {_APPEND}) -> ()",
    partial(_rope_append, True),
    _nothing,
)
_define(
    f"rope_backward(Tensor q_upstream, Tensor? k_upstream, Tensor? q, Tensor? k, {_ROTATION}, "
    "bool weight_gradients) -> (Tensor, Tensor, Tensor, Tensor)",
    _rope_backward,
    _fake_rope_backward,
    lambda *arguments: FirstOrderOnly.apply(torch.ops.ropekit.rope_backward, *arguments),
)
_define(
    f"rms_norm(Tensor x, {_NORM}) -> Tensor",
    lambda arguments, guard: _rms_norm(False, (arguments[0], None, *arguments[1:]), guard),
    lambda x, *rest: torch.empty_like(x),
    lambda x, weight, *options: RmsNorm.apply(x, None, weight, options),
)
_define(
    f"add_rms_norm(Tensor x, Tensor residual, {_NORM}) -> (Tensor, Tensor)",
    partial(_rms_norm, False),
    lambda x, residual, *rest: _like(x, residual),
    lambda x, residual, weight, *options: RmsNorm.apply(x, residual, weight, options),
)
_define(
    f"rms_norm_(Tensor(a!) x, Tensor(b!)? residual, {_NORM}) -> ()",
    partial(_rms_norm, True),
    _nothing,
)
_define(
    "rms_norm_backward(Tensor upstream, Tensor? upstream_sum, Tensor x, Tensor? weight, float eps, "
    "bool unit_offset, bool weight_gradient) -> (Tensor, Tensor)",
    _rms_norm_backward,
    lambda upstream, total, x, weight, *options: _like(x, weight if options[-1] else None),
    lambda *arguments: FirstOrderOnly.apply(torch.ops.ropekit.rms_norm_backward, *arguments),
)
