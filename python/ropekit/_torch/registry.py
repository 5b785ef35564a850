"""Registers an operator of `torch.ops.ropekit`: its schema, kernel, fake kernel and gradient."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, profiler

from ropekit._torch import outline, overlapping_inputs, written_views

_LIBRARY = torch.library.Library("ropekit", "FRAGMENT")
_PLAIN = Tensor, torch.nn.Parameter
_has_function_mode = torch._C._is_torch_function_mode_enabled
written_views.prepare(_LIBRARY)


def below_autograd(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return function(*arguments)


def filled(outputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an output that does not exist is an empty tensor."""
    for output in outputs:
        if output is None:
            return tuple([outputs[0].new_empty(0) if x is None else x for x in outputs])
    return outputs


def has_tangent(arguments: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    )


def _require_one_device(arguments: Any, host_inputs: Collection[str]) -> None:
    """One meta tensor sends a whole call to the fake kernel, which computes nothing."""
    tensors = [pair for pair in arguments._asdict().items() if isinstance(pair[1], Tensor)]
    first_name, first = tensors[0]
    for name, tensor in tensors:
        # On a GPU the native module decides whether a scalar may stand for a number.
        may_be_on_host = name in host_inputs or (first.is_cuda and tensor.ndim == 0)
        if tensor.device != first.device and not (may_be_on_host and tensor.is_cpu):
            raise ValueError(
                f"{name} must be on the device of {first_name}, {first.device}, got {tensor.device}"
            )


def define(
    schema: str,
    native: Callable[..., Any],
    fake: Callable[[Any], Any] = lambda arguments: None,
    differentiate: Callable[[Any], Any] | None = None,
    host_inputs: Collection[str] = (),
    check: Callable[..., Any] | None = None,
) -> None:
    """Each function gets the call's arguments as one named tuple, with the schema's names.

    Args:
        native: computes. It also takes `inplace`, true if the operator returns nothing, and
            `guard`, with which it returns NotImplemented for tensors that need the dispatcher.
        fake: returns empty results.
        differentiate: runs in place of `native` if an input needs a gradient. Without it that is an
            error.
        host_inputs: those that may be on the CPU when the rest are not.
        check: is called as `native` is, with outlines, for a call on meta tensors.
    """
    parts = native, fake, differentiate, host_inputs, check
    fields = [argument.name for argument in torch._C.parse_schema(schema).arguments]
    named = partial(tuple.__new__, namedtuple("Arguments", fields))  # `_make` without its frame
    operator = _register(schema, named, *parts)
    if indices := [fields.index(name) for name in written_views.written(schema)]:
        twin = _register(
            written_views.twin_schema(schema),
            lambda values: named(written_views.with_views(values, indices)),
            *parts,
        )
        rule = written_views.rule(twin, indices)
        torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=_LIBRARY)


def _register(
    schema: str,
    named: Callable[[Any], Any],
    native: Callable[..., Any],
    fake: Callable[[Any], Any],
    differentiate: Callable[[Any], Any] | None,
    host_inputs: Collection[str],
    check: Callable[..., Any] | None,
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.ropekit, name).default
    count, inplace = len(operator._schema.arguments), not operator._schema.returns

    def returned(result: Any) -> Any:
        return None if inplace else filled(result) if type(result) is tuple else result

    def kernel(*values: Any) -> Any:
        return returned(native(named(values), inplace=inplace, guard=False))

    def fake_kernel(*values: Any) -> Any:
        arguments = named(values)
        _require_one_device(arguments, host_inputs)
        overlapping_inputs.guard(getattr(arguments, x) for x in written_views.written(schema))
        # A compiler's tensors are checked when its graph runs. Meta tensors never get that far.
        if check is not None and type(values[0]) in _PLAIN:
            outline.check(check, arguments, inplace=inplace)
        return returned(fake(arguments))

    def autograd_kernel(*values: Any) -> Any:
        reverse = torch.is_grad_enabled() and torch._C._any_requires_grad(*values)
        if not reverse and not has_tangent(values):
            return below_autograd(operator, *values)
        if differentiate is None:
            raise RuntimeError(
                f"ropekit.{name} writes to its arguments and has no gradient, but an input "
                "requires one: call it under torch.no_grad(), or use ropekit.rope"
            )
        return returned(differentiate(named(values)))

    def call(*values: Any, **keywords: Any) -> Any:
        """Spares a compiled graph's plain tensors the dispatcher, which takes longer than we do."""
        is_watched = profiler._is_profiler_enabled or _has_function_mode()
        if len(values) == count and type(values[0]) in _PLAIN and not (keywords or is_watched):
            try:
                result = native(named(values), inplace=inplace, guard=True)
            except TypeError:  # the dispatcher takes it, as it does a proxy, or raises again
                result = NotImplemented
            if result is not NotImplemented:
                return returned(result)
        return dispatch(*values, **keywords)

    dispatch, operator._op = operator._op, call  # first, since it may be the operator's hash
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd_kernel, "Autograd")
    # The native module reads negated views itself, and refuses to write one. Torch's fallback would
    # write first and fail afterwards.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(operator, fake_kernel, lib=_LIBRARY)
    return operator
