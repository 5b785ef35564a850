"""Gradients. Plain tensors go straight to the native module, and all others to the operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _native
from ropekit._torch import flat
from ropekit._torch.flat import NO_NORM, Maybe


def below_autograd(operator: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class Rope(torch.autograd.Function):
    """Takes `flat.rope`'s options, then its tensors."""

    @staticmethod
    def forward(ctx: Any, options: Sequence[Any], *tensors: Maybe) -> tuple[Tensor, Maybe]:
        needed = ctx.needs_input_grad
        if needed[5] or needed[6]:
            raise RuntimeError(
                "ropekit.rope has no gradient for the table, but cos or sin requires one: "
                "detach them"
            )
        result = flat.rope(tensors, options, False, True)
        if result is NotImplemented:
            result = below_autograd(torch.ops.ropekit.rope.default, *tensors, *options)
        q, k = tensors[:2]
        ctx.options, ctx.has_k = options, k is not None
        ctx.save_for_backward(
            None if options[1] == NO_NORM else q, None if options[3] == NO_NORM else k, *tensors[2:]
        )
        return result[0], result[1] if ctx.has_k else None

    @staticmethod
    def backward(ctx: Any, q_upstream: Tensor, k_upstream: Maybe) -> tuple[Maybe, ...]:
        needed, tensors = ctx.needs_input_grad, ctx.saved_tensors
        weights = needed[3] or needed[4]
        arguments = q_upstream, k_upstream, tensors, ctx.options, weights
        if (
            is_dynamo_compiling()
            or (gradients := flat.rope_backward(*arguments, True)) is NotImplemented
        ):
            gradients = torch.ops.ropekit.rope_backward.default(
                q_upstream, k_upstream, *tensors, *ctx.options, weights
            )
        dq, dk, dq_weight, dk_weight = gradients
        return (
            None, dq, dk if needed[2] else None,
            dq_weight if needed[3] else None, dk_weight if needed[4] else None,
            None, None, None, None, None,
        )  # fmt: skip


class RmsNorm(torch.autograd.Function):
    """`options` are eps, divide, round_before_weight and unit_offset."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Maybe, weight: Maybe, options: Sequence[Any]) -> Any:
        eps, divide, round_first, unit_offset = options
        result = _native.rms_norm(
            x, weight, eps, residual, divide, round_first, unit_offset, False, True
        )
        if result is NotImplemented and residual is None:
            result = below_autograd(torch.ops.ropekit.rms_norm.default, x, weight, *options)
        elif result is NotImplemented:
            operator = torch.ops.ropekit.add_rms_norm.default
            result = below_autograd(operator, x, residual, weight, *options)
        ctx.options = eps, unit_offset
        ctx.set_materialize_grads(False)
        # The sum stands for both x and the residual, at half their size.
        ctx.save_for_backward(x if residual is None else result[1], weight)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Maybe, upstream_sum: Maybe = None) -> tuple[Maybe, ...]:
        needed = ctx.needs_input_grad
        dx, dweight = upstream_sum, None
        if upstream is not None:
            x, weight = ctx.saved_tensors
            eps, unit_offset = ctx.options
            if x.ndim > 4:  # the kernel follows at most three leading strides
                x, upstream = x.contiguous(), upstream.contiguous()
                upstream_sum = None if upstream_sum is None else upstream_sum.contiguous()
            arguments = upstream, upstream_sum, x, weight, eps, unit_offset, needed[2]
            if (
                is_dynamo_compiling()
                or (gradients := _native.rms_norm_backward(*arguments, True)) is NotImplemented
            ):
                gradients = torch.ops.ropekit.rms_norm_backward.default(*arguments)
            dx, dweight = gradients
        return dx, dx if needed[1] else None, dweight if needed[2] else None, None


class FirstOrderOnly(torch.autograd.Function):
    """Runs a backward operator so that differentiating its result is an error, not a zero."""

    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], *arguments: Any) -> Any:
        return below_autograd(operator, *arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("ropekit has no second-order gradients")
