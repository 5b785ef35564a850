"""In-place calls that autograd or DTensor must follow: compute new tensors, then `copy_` them.

The copies come one after another, so whatever would stop one has to be found before the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit._torch.arguments import Maybe


def _refusal(tensor: Tensor, gradient: bool) -> str | None:
    """Why autograd would not let `tensor` be written."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor outside inference mode"
    if not gradient:
        return None
    base = tensor._base
    if tensor.requires_grad and (tensor if base is None else base).is_leaf:
        return "a leaf that requires a gradient, or a view of one"
    views: Any = torch._C._autograd
    if base is not None and views._get_creation_meta(tensor) != views.CreationMeta.DEFAULT:
        return "a view made by split, chunk, unbind or a custom function, or without grad mode"
    return None


def require_writable(gradient: bool, **targets: Maybe) -> None:
    (first_name, first), *_ = targets.items()
    for name, tensor in targets.items():
        if tensor is None:
            continue
        if tensor is first and name != first_name:
            raise ValueError(f"{name} and {first_name} are both written, so they must not overlap")
        if hasattr(tensor, "placements") != hasattr(first, "placements"):
            raise TypeError(f"{name} and {first_name} must both be DTensors to be written")
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        if any(stride == 0 and size > 1 for size, stride in axes) and tensor.numel() > 0:
            raise ValueError(f"{name} is written, so it must not be broadcast")
        # The compiler meets autograd's refusals while it traces, before anything has run.
        if not torch.compiler.is_compiling() and (reason := _refusal(tensor, gradient)):
            raise RuntimeError(f"{name} cannot be changed in-place, as it is {reason}")


def reject_traced_overlap(name: str, tensors: Sequence[Maybe], options: Sequence[Any]) -> None:
    """Stands for `write_back`'s `overwrite` under a compiler, where that would be dead code."""
    if torch.compiler.is_compiling():
        from ropekit._torch import traced

        traced.reject_overlap(name, list(tensors), list(options))


def write_back(
    targets: Sequence[Any], results: Sequence[Any], overwrite: Callable[[], Any] | None
) -> tuple[Any, ...]:
    """Copies each result into its target, which may be None, and returns the targets.

    `overwrite` makes the same call in place. It writes the same values, but unlike `copy_` it first
    checks every target's memory against every other argument's.
    """
    if overwrite is not None and not torch.compiler.is_compiling():
        with torch.no_grad():
            overwrite()
    pairs = zip(targets, results, strict=True)
    return tuple([None if target is None else target.copy_(result) for target, result in pairs])
