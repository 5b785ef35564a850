"""Results that are held back, so that one call of ropekit can compute several of them.

A lazy value lives only in the variables of rewritten code. That code forces it before anything
else sees it, and settles all of a thread's lazy values before anything that might change a tensor.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, TypeAlias
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ropekit._native import set_class
from ropekit.hf import _checkpoint, _modules

Held: TypeAlias = "list[ref[Lazy]]"
# These two stay empty. Under the first, each operation is a call of its own, and under the second
# the model's own code runs.
AT_ONCE: Held = []
OWN_CODE: Held = []
HELD = "_ropekit_held"  # the variable in which rewritten code has its `Held`
SAME, SWAPPED = (0, 1, 2, 3), (0, 2, 1, 3)

_C = torch._C
_INERT = len, isinstance, getattr, hasattr, int, float, bool, range


class Several(tuple["Lazy", ...]):
    """A tuple of lazy values."""

    def get(self) -> tuple[Tensor, ...]:
        return tuple(each.get() for each in self)


LAZY: set[type] = {Several}
TENSORS: set[type] = {Tensor, nn.Parameter}  # and the lazy values that stand for one


class _Thread(threading.local):
    def __init__(self) -> None:
        self.held: Held = []


_thread = _Thread()


current: Callable[[], Held] = functools.partial(getattr, _thread, "held")


def begin(*owners: Any) -> Held:
    """Where code that starts now keeps its lazy values. `owners` are its first arguments."""
    if _C._are_functorch_transforms_active() or _C._is_tracing() or forward_ad._current_level >= 0:
        return OWN_CODE
    if (run := _checkpoint.current()) is not None:
        if run.was_watched:
            return OWN_CODE
        if not run.fuses(owners):
            return AT_ONCE
    elif _checkpoint.has_foreign_mode():
        return OWN_CODE
    held = _thread.held
    if held and _interrupts(held):
        return OWN_CODE
    held.clear()  # all that can be left is from a call that raised
    return held


def _interrupts(held: Held) -> bool:
    """Whether a caller still holds values back. A property runs without its having settled."""
    frame: Any = sys._getframe(2)
    if all((lazy := each()) is None or lazy.value is not None for each in held):
        return False
    while frame := frame.f_back:
        if HELD in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            return True
    return False


def force(value: Any) -> Any:
    """What the model's own code would have at this point."""
    return value.get() if type(value) in LAZY else value


def exposed(value: Any) -> Any:
    """An operand that the code may yet hook or hand out, so its gradient must pass through it."""
    return force(value) if torch.is_grad_enabled() else value


def settle(held: Held) -> dict[str, Any]:
    """Computes what is still in use, newest first. Returns no keywords, for use as `**settle()`."""
    while held:
        lazy = held.pop()()
        if lazy is not None and lazy.value is None:
            lazy.get()
    return {}


def settled(held: Held, value: Any) -> Any:
    settle(held)
    return value


def quiet(held: Held, callee: Any) -> Any:
    """`callee`, having settled unless it is known to change no tensor."""
    if held:
        kind = type(callee)
        if kind is BuiltinFunctionType and (
            type(callee.__self__) is Tensor or callee.__module__ in ("torch", "torch._C._nn")
        ):
            if callee.__name__.strip("_") == callee.__name__:
                return callee
        elif _modules.only_projects(callee) if isinstance(callee, nn.Module) else callee in _INERT:
            return callee
        settle(held)
    return callee


class Lazy:
    """Answers what needs no data, and the views that come between a norm and a rotation."""

    # All kinds have the same slots, so that any can become a `Computed`.
    __slots__ = (
        "__weakref__", "axes", "device", "dtype", "form", "norm", "raw", "shape", "shared", "site",
        "source", "stored", "turn", "value",
    )  # fmt: skip
    device: torch.device
    dtype: torch.dtype
    shape: torch.Size
    source: Any
    value: Any

    def __init_subclass__(cls) -> None:
        LAZY.add(cls)
        TENSORS.add(cls)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def become(self, value: Tensor) -> None:
        self.value, self.source = value, None
        set_class(self, Computed)

    def get(self) -> Any:
        if self.value is None:
            self.become(self.compute())
        return self.value

    def __iter__(self) -> Any:
        return iter(self.get())

    def __getitem__(self, key: Any) -> Any:
        return self.get()[key]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and arguments[0] is self.dtype and not keywords:
            return self
        return self.get().to(*arguments, **keywords)

    def transpose(self, dim0: int, dim1: int) -> Any:
        axes = _exchanged(len(self.shape), dim0, dim1) if self.value is None else None
        return self.get().transpose(dim0, dim1) if axes is None else Permuted(self, axes)

    def squeeze(self, *dims: Any, **keywords: Any) -> Any:
        if dims == (0,) and self.value is None and len(self.shape) == 4 and self.shape[0] == 1:
            return Permuted(self, (1, 2, 3))
        return self.get().squeeze(*dims, **keywords)

    def reshaped(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return getattr(self.get(), method)(*arguments, **keywords)

    def view(self, *arguments: Any, **keywords: Any) -> Any:
        return self.reshaped("view", arguments, keywords)

    def reshape(self, *arguments: Any, **keywords: Any) -> Any:
        return self.reshaped("reshape", arguments, keywords)

    def unflatten(self, *arguments: Any, **keywords: Any) -> Any:
        return self.reshaped("unflatten", arguments, keywords)


class Computed(Lazy):
    """Asks its tensor, which the model may since have changed in place."""

    __slots__ = ()
    shape = property(operator.attrgetter("value.shape"))
    dtype = property(operator.attrgetter("value.dtype"))
    device = property(operator.attrgetter("value.device"))


@functools.cache
def _exchanged(rank: int, dim0: int, dim1: int) -> tuple[int, ...] | None:
    axes = list(range(rank))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return tuple(axes) if rank > 2 and axes[-1] == rank - 1 else None


@functools.cache
def compose(first: tuple[int, ...], then: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(first[axis] for axis in then)


def permute(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x if axes == SAME else x.transpose(1, 2) if axes == SWAPPED else x.permute(axes)


class Permuted(Lazy):
    """These axes of the source, of which the last stays last. A first axis of 1 may be left out."""

    __slots__ = ()

    def __init__(self, source: Any, axes: tuple[int, ...], shape: Any = None) -> None:
        self.source, self.axes, self.value = source, axes, None
        self.dtype, self.device = source.dtype, source.device
        self.shape = torch.Size(shape or [source.shape[axis] for axis in axes])
        _thread.held.append(ref(self))  # a view that is taken with gradients off has none

    def compute(self) -> Tensor:
        x: Tensor = force(self.source)
        return permute(x, self.axes) if x.ndim == len(self.axes) else x.squeeze(0)


def swap(held: Held, x: Any) -> Any:
    """`x.transpose(1, 2)`, which a rotation would only undo."""
    can_wait = type(x) is Tensor or (type(x) in LAZY and getattr(x, "value", 0) is None)
    if can_wait and held is _thread.held and len(shape := x.shape) == 4:
        return Permuted(x, SWAPPED, (shape[0], shape[2], shape[1], shape[3]))
    return x.transpose(1, 2)
