"""Recognises RMS norms, and runs them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from ropekit import _native, rms_norm
from ropekit._torch.arguments import Maybe
from ropekit.hf import _probe
from ropekit.hf._probe import Mismatch
from ropekit.hf._source import watched

ROUND_BEFORE_WEIGHT = _native.NORM_FLAGS["round_before_weight"]
UNIT_OFFSET = _native.NORM_FLAGS["unit_offset"]
_FORMULAS = {
    0: "(x / rms) * w",
    ROUND_BEFORE_WEIGHT: "round(x / rms) * w",
    UNIT_OFFSET: "(x / rms) * (1 + w)",
}


class Step(NamedTuple):
    """One module's norm, for one kind of input."""

    weight: Maybe
    eps: float
    form: int
    dtype: torch.dtype  # of the result: under autocast an fp32 weight may widen it

    def run(self, x: Tensor, residual: Maybe = None) -> Any:
        weight, eps, form, dtype = self
        if x.dtype is not dtype:
            x = x.to(dtype)
        round_first, unit_offset = form == ROUND_BEFORE_WEIGHT, form == UNIT_OFFSET
        return rms_norm(
            x,
            weight,
            eps,
            residual=residual,
            round_before_weight=round_first,
            unit_offset=unit_offset,
        )


def _epsilons(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and type(value) is float]


def resembles_norm(module: nn.Module) -> bool:
    """Whether a module is worth a probe, and a line in the report if it fails."""
    return not module._modules and (bool(_epsilons(module)) or "Norm" in type(module).__name__)


def identity(module: nn.Module) -> Hashable:
    """Equal for modules that one probe can speak for."""
    settings = [(name, repr(value)) for name, value in vars(module).items() if name[0] != "_"]
    shapes = [(name, weight.shape) for name, weight in module.named_parameters()]
    return type(module), *settings, *shapes, *module._buffers


class NormRule:
    """What a kind of module computes. Each new dtype, rank and width is probed when first met."""

    def __init__(self, module: nn.Module) -> None:
        weights = dict(module.named_parameters())
        epsilons = _epsilons(module)
        if isinstance(module, nn.LayerNorm):
            raise Mismatch("it is not an RMS norm")
        if len(weights) > 1 or module._buffers or any(w.ndim != 1 for w in weights.values()):
            raise Mismatch("it holds a buffer, or more than one weight vector")
        if len(inspect.signature(type(module).forward).parameters) != 2:
            raise Mismatch("it takes more than one input")
        if len(epsilons) != 1:
            raise Mismatch("it does not have exactly one epsilon")
        self.eps_name = epsilons[0]
        self.weight_name = next(iter(weights), None)
        self.weight_shape = weights[self.weight_name].shape if self.weight_name else None
        self.template = copy.copy(module)
        self.template._parameters = dict.fromkeys(module._parameters)
        # Autocast has its own rule for this one function, which differs between devices.
        self.follows_autocast = "rms_norm" in type(module).forward.__code__.co_names
        self.forms: dict[Hashable, tuple[int, torch.dtype] | None] = {}
        self.fallbacks: set[str] = set()

        width = (self.weight_shape or getattr(module, "normalized_shape", None) or [64])[-1]
        self._match(torch.float32, torch.float32, 3, width)
        try:
            form = self._match(torch.bfloat16, torch.bfloat16, 3, width)[0]
        except Mismatch:
            raise Mismatch("it is an RMS norm, but rounds in a way that ropekit does not") from None
        self.description = _FORMULAS[form] if self.weight_name else "x / rms"
        self.forward = self._make_forward()

    def _match(
        self, dtype: torch.dtype, weight_dtype: torch.dtype | None, rank: int, width: int
    ) -> tuple[int, torch.dtype]:
        if dtype not in _probe.DTYPES or weight_dtype not in (*_probe.DTYPES, None) or width < 2:
            raise Mismatch("ropekit has no kernel for it")
        eps = getattr(self.template, self.eps_name)
        shape = (*[1] * rank, 2, 3, 5, width)[-rank:]
        with _probe.isolated():
            # Rows run from where only eps matters to where any clamp would, and have a mean.
            x = _probe.noise(shape, torch.float32, 0) + 0.5
            scales = torch.logspace(-4, 3, x.numel() // width).view(*shape[:-1], 1)
            x = (x * scales).to(dtype).requires_grad_()
            module, weight, inputs = copy.copy(self.template), None, [x]
            if self.weight_name is not None:
                assert self.weight_shape is not None
                weight = nn.Parameter(_probe.noise(self.weight_shape, weight_dtype or dtype, 1))
                module._parameters = {**module._parameters, self.weight_name: weight}
                inputs.append(weight)
            results = []
            for training in (False, True):
                module.training = training
                results.append(_probe.run_theirs(type(module).forward, module, x))
            theirs = results[0]
            if isinstance(theirs, Tensor) and theirs.dtype in (dtype, torch.float32):
                for form in _FORMULAS if weight is not None else [0]:
                    ours = _probe.run_theirs(Step(weight, eps, form, theirs.dtype).run, x)
                    if not all(_probe.agree(ours, result, dtype) for result in results):
                        continue
                    # fp16 gradients of the smallest rows underflow, each side in its own way.
                    if dtype == torch.float16 or _probe.same_gradients(
                        [ours], [theirs], inputs, dtype
                    ):
                        return form, theirs.dtype
        raise Mismatch("it is not an RMS norm")

    def step(self, module: nn.Module, x: Any) -> Step | None:
        """How to run `module` on x, or None if only its own code can."""
        if type(x) is not Tensor or (self.follows_autocast and torch._C._is_any_autocast_enabled()):
            return None
        weight = weight_dtype = None
        if self.weight_name is not None:
            weight = module._parameters.get(self.weight_name)
            if type(weight) is not nn.Parameter and type(weight) is not Tensor:
                return None
            weight_dtype = weight.dtype
        shape = x.shape
        key = x.dtype, weight_dtype, len(shape), shape[-1], x.device
        try:
            form = self.forms[key]
        except KeyError:
            form = self.forms[key] = self._try(*key)
        return None if form is None else Step(weight, getattr(module, self.eps_name), *form)

    def _try(
        self,
        dtype: torch.dtype,
        weight_dtype: torch.dtype | None,
        rank: int,
        width: int,
        device: torch.device,
    ) -> tuple[int, torch.dtype] | None:
        try:
            if not _probe.supported(device):
                raise Mismatch("this build has no kernel for the device")
            return self._match(dtype, weight_dtype, rank, width)
        except Mismatch as mismatch:
            name = type(self.template).__name__
            self.fallbacks.add(f"{name} on {dtype} of width {width} on {device}: {mismatch}")
            return None

    def _make_forward(self) -> Callable[..., Any]:
        def forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            if not watched() and len(arguments) == 1 and not keywords:
                step = self.step(module, arguments[0])
                if step is not None:
                    return step.run(arguments[0])
            return type(module).forward(module, *arguments, **keywords)

        forward.ropekit = forward, self  # type: ignore[attr-defined]
        return forward


def inline_step(module: Any, x: Any) -> Step | None:
    """Like `NormRule.step`, for a caller that would skip the module's call. Hooks forbid that."""
    forward = getattr(module, "forward", None)
    if type(forward) is not MethodType:
        return None
    function, rule = getattr(forward, "ropekit", (None, None))
    if (
        function is not forward.__func__  # functools.wraps copies the mark to a wrapper
        or type(rule) is not NormRule
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    ):
        return None
    return rule.step(module, x)


def add_norm(module: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """`module(x + y)` and `x + y`."""
    if type(x) is Tensor and type(y) is Tensor and x.dtype is y.dtype and x.shape == y.shape:
        # Otherwise the results might be laid out unlike torch's, and a later view would fail.
        alike = x.stride() == y.stride() or (x.is_contiguous() and y.is_contiguous())
        step = inline_step(module, x) if alike else None
        if step is not None and step.dtype is x.dtype:
            result: tuple[Any, Any] = step.run(y, x)
            return result
    total = x + y
    return module(total), total
