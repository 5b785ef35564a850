"""Gradients. Plain tensors go straight to the native module, and all others to the operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _native
from ropekit._torch.arguments import (
    NO_NORM,
    Maybe,
    NormOptions,
    NormTensors,
    RopeOptions,
    RopeTensors,
)
from ropekit._torch.registry import below_autograd

_named: Any = tuple.__new__  # a named tuple's `_make`, without its Python frame


def _needed(kind: Any, ctx: Any) -> Any:
    """Which of a function's tensors need a gradient. They follow its options."""
    return kind(*ctx.needs_input_grad[1:])


def _unit_stride(upstream: Any) -> Any:
    """The fast kernels need adjacent channels, but the gradient of `y.sum()` is broadcast."""
    if upstream is None or upstream.stride(-1) == 1:
        return upstream
    return upstream.contiguous()


class Rope(torch.autograd.Function):
    """Takes `RopeOptions`, then each of `RopeTensors`."""

    @staticmethod
    def forward(ctx: Any, options: RopeOptions, *values: Maybe) -> tuple[Tensor, Maybe]:
        tensors, needed = _named(RopeTensors, values), _needed(RopeTensors, ctx)
        if needed.cos or needed.sin:
            raise RuntimeError(
                "ropekit.rope has no gradient for the table, but cos or sin requires one: "
                "detach them"
            )
        result = _native.flat_rope(tensors, options, inplace=False, guard=True)
        if result is NotImplemented:
            result = below_autograd(torch.ops.ropekit.rope.default, *tensors, *options)
        ctx.options, ctx.needed = options, needed
        q, k, *rest = tensors
        ctx.save_for_backward(
            None if options.q_form == NO_NORM else q,
            None if options.k_form == NO_NORM else k,
            *rest,
        )
        new_q, new_k = result
        return new_q, None if k is None else new_k

    @staticmethod
    def backward(ctx: Any, q_upstream: Tensor, k_upstream: Maybe) -> tuple[Maybe, ...]:
        tensors, options, needed = RopeTensors(*ctx.saved_tensors), ctx.options, ctx.needed
        q_upstream, k_upstream = _unit_stride(q_upstream), _unit_stride(k_upstream)
        weights = needed.q_weight or needed.k_weight
        gradients = NotImplemented
        if not is_dynamo_compiling():
            gradients = _native.rope_backward(
                tensors,
                options,
                q_upstream=q_upstream,
                k_upstream=k_upstream,
                weight_gradients=weights,
                guard=True,
            )
        if gradients is NotImplemented:
            gradients = torch.ops.ropekit.rope_backward.default(
                q_upstream, k_upstream, *tensors, *options, weights
            )
        return _only_needed(gradients, needed)


def _only_needed(gradients: Any, needed: tuple[bool, ...]) -> tuple[Maybe, ...]:
    """A backward's result, from the gradients of its first tensors. The options have none."""
    return None, *[gradients[i] if wanted else None for i, wanted in enumerate(needed)]


def call_rms_norm(tensors: NormTensors, options: NormOptions, inplace: bool = False) -> Any:
    """Runs the operator that fits the arguments."""
    x, residual, weight, gate = tensors
    ops = torch.ops.ropekit
    gated = gate is not None or options.group_size is not None
    rest = weight, options.eps, options.divide, options.round_before_weight, options.unit_offset
    gating = (gate, options.gate_first, options.group_size) if gated else ()
    if inplace:
        (ops.gated_rms_norm_ if gated else ops.rms_norm_).default(x, residual, *rest, *gating)
        return x if residual is None else (x, residual)
    if residual is None:
        return (ops.gated_rms_norm if gated else ops.rms_norm).default(x, *rest, *gating)
    operator = ops.gated_add_rms_norm if gated else ops.add_rms_norm
    return operator.default(x, residual, *rest, *gating)


class RmsNorm(torch.autograd.Function):
    """Takes `NormOptions`, then each of `NormTensors`."""

    @staticmethod
    def forward(ctx: Any, options: NormOptions, *values: Maybe) -> Any:
        tensors = _named(NormTensors, values)
        result = _native.flat_rms_norm(tensors, options, inplace=False, guard=True)
        if result is NotImplemented:
            result = below_autograd(call_rms_norm, tensors, options)
        ctx.options = options
        ctx.set_materialize_grads(False)
        # The sum stands for both x and the residual, at half their size.
        normalised = tensors.x if tensors.residual is None else result[1]
        ctx.save_for_backward(normalised, tensors.weight, tensors.gate)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Maybe, upstream_sum: Maybe = None) -> tuple[Maybe, ...]:
        options, needed = ctx.options, _needed(NormTensors, ctx)
        if upstream is None:
            return _only_needed(NormTensors(upstream_sum, upstream_sum, None), needed)
        x, weight, gate = ctx.saved_tensors
        arguments = {
            # The sum of an fp32 residual is fp32. Autograd rounds x's gradient to its dtype.
            "upstream": _unit_stride(upstream if upstream.dtype == x.dtype else upstream.float()),
            "upstream_sum": _unit_stride(upstream_sum),
            "x": x,
            "weight": weight,
            "eps": options.eps,
            "unit_offset": options.unit_offset,
            "weight_gradient": needed.weight,
        }
        gated = gate is not None or options.group_size is not None
        if gated:
            arguments.update(
                gate=gate, gate_first=options.gate_first, group_size=options.group_size
            )
        gradients = NotImplemented
        if not is_dynamo_compiling():
            gradients = _native.rms_norm_backward(**arguments, guard=True)
        if gradients is NotImplemented:
            ops = torch.ops.ropekit
            operator = ops.gated_rms_norm_backward if gated else ops.rms_norm_backward
            gradients = operator.default(*arguments.values())
        dx, *others = gradients
        return _only_needed(NormTensors(dx, dx, *others), needed)


class FirstOrderOnly(torch.autograd.Function):
    """Runs a backward operator so that differentiating its result is an error, not a zero."""

    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], *arguments: Any) -> Any:
        return below_autograd(operator, *arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("ropekit has no second-order gradients")
