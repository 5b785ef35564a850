"""Holds back the norm and the transpose of q and k, so that the rotation can take them in."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ropekit.hf._norm import Step, inline_step


class Pending:
    """`x`, then its norm if any, then `transpose(1, 2)` if `swapped`.

    With `across_heads`, the norm came before the last axis was split in two.
    """

    __slots__ = ("across_heads", "norm", "swapped", "x")

    def __init__(self, x: Tensor, norm: Step | None, swapped: bool, across_heads: bool) -> None:
        self.x = x
        self.norm = norm
        self.swapped = swapped
        self.across_heads = across_heads

    def normalise(self) -> None:
        if self.norm is not None:
            x = self.x
            self.x = (
                self.norm.run(x.flatten(-2)).view(x.shape)
                if self.across_heads
                else self.norm.run(x)
            )
            self.norm, self.across_heads = None, False


def force(value: Any) -> Any:
    """What the model's own code would have at this point."""
    if type(value) is not Pending:
        return value
    value.normalise()
    if value.swapped:
        value.x, value.swapped = value.x.transpose(1, 2), False
    return value.x


def defer(module: Any, value: Any) -> Any:
    """`module(value)`."""
    x, swapped = value, False
    if type(value) is Pending:
        value.normalise()
        x, swapped = value.x, value.swapped
    step = inline_step(module, x)
    return module(force(value)) if step is None else Pending(x, step, swapped, False)


def swap(value: Any) -> Any:
    """`value.transpose(1, 2)`."""
    if type(value) is Pending:
        if value.x.ndim == 4:
            return Pending(value.x, value.norm, not value.swapped, value.across_heads)
    elif type(value) is Tensor and value.ndim == 4:
        return Pending(value, None, True, False)
    return force(value).transpose(1, 2)


def reshape(value: Any, method: str, *shape: Any) -> Any:
    """`value.view(*shape)` or `value.reshape(*shape)`."""
    if type(value) is Pending and not value.swapped and not value.across_heads:
        x = value.x
        if x.is_contiguous():
            new = getattr(x, method)(*shape)
            if new.dtype is x.dtype and new.ndim >= 2:
                if new.shape[-1] == x.shape[-1]:
                    return Pending(new, value.norm, False, False)
                if new.shape[:-2] == x.shape[:-1]:
                    return Pending(new, value.norm, False, value.norm is not None)
    return getattr(force(value), method)(*shape)
