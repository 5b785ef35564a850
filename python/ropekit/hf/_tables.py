"""Turns a model's own cos and sin into a table, once for all the layers that share them."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ropekit._table import Table

# From this many elements, a copy costs less than reading a strided table once for every head.
_WORTH_PACKING = 1 << 14
# On these devices, comparing a table's halves waits, so it is done again only after a write.
# `_lazy_clone` marks a storage as copy-on-write. With the clone gone nothing is ever copied, but
# every write clears the mark, also one through `.data` or in inference mode, which has no version.
_WATCHED = {"cuda"}
_has_mark = torch._C._is_cow_tensor
# Of the storage. `data_ptr` would clear the mark.
_address = torch._C._data_address  # type: ignore[attr-defined]
_identity = object.__hash__  # `id` is audited
_modes = torch._C._len_torch_dispatch_stack
_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)


class Columns(NamedTuple):
    """Where a tensor holds a table: the axes of its rows, and its first column and their step."""

    batch: int | None
    tokens: int | None
    count: int  # type: ignore[assignment]
    first: tuple[int, ...]
    step: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()  # a view of the tensor itself would keep it alive
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        strides = tensor.stride()
        axes = [self.tokens] if self.batch is None else [self.batch, self.tokens]
        offset, step = (sum(map(operator.mul, each, strides)) for each in (self.first, self.step))
        return tensor.as_strided(
            [*(1 if axis is None else tensor.shape[axis] for axis in axes), self.count],
            [*(0 if axis is None else strides[axis] for axis in axes), step],
            tensor.storage_offset() + offset,
        )


class Layout(NamedTuple):
    """Most models store each column twice and read both. ropekit reads one, so they must agree."""

    cos: Columns
    sin: Columns
    cos_twin: Columns
    sin_twin: Columns
    negated: bool  # whether the twin of sin is its negative
    cast: torch.dtype | None  # what the model rounds the table to


def _alias(view: Tensor) -> Tensor:
    alias = from_dlpack(torch._C._to_dlpack(view))
    if not torch.is_grad_enabled() or view.is_inference():
        return alias
    view.data = alias  # which keeps the version, so that autograd still sees a later write
    return view


class Shared:
    """A table as views, which follow changes made in place."""

    def __init__(self, layout: Layout, cos: Tensor, sin: Tensor, recorded: bool) -> None:
        self.layout = layout
        views = layout.cos.of(cos), layout.sin.of(sin)
        self.twins = None
        if (layout.cos, layout.sin) != (layout.cos_twin, layout.sin_twin):
            self.twins = layout.cos_twin.of(cos), layout.sin_twin.of(sin)
        self.watches = bool(self.twins) and cos.device.type in _WATCHED and not recorded
        if self.watches:  # under storages of their own, or ropekit's reads would count as writes
            views = _alias(views[0]), _alias(views[1])
        self.views = Table(*views)
        strided = views[0].stride(-1) != 1 or views[1].stride(-1) != 1
        self.packs = layout.cast is not None or (strided and views[0].numel() >= _WORTH_PACKING)
        self.addresses = {_address(cos), _address(sin)}
        self.valid = True
        self.is_marked = False  # whether `valid` holds for as long as both storages keep the mark
        self.capturing = cos.is_cuda and _capturing()
        self.growth: tuple[Any, tuple[Tensor, ...]] | None = None  # kept here by the append

    def compare_twins(self, cos: Tensor, sin: Tensor) -> None:
        assert self.twins is not None
        if self.watches and not (_has_mark(cos) and _has_mark(sin)):
            for other, *_ in list(_known.values()):  # the new mark must not hide a write from them
                other.is_marked &= self.addresses.isdisjoint(other.addresses)
        twin_cos, twin_sin = self.twins[0], -self.twins[1] if self.layout.negated else self.twins[1]
        if self.capturing:  # nothing can be read back
            same = (self.views.cos == twin_cos) & (self.views.sin == twin_sin)
            torch._assert_async(same.all(), "ropekit: cos or sin has unequal halves")
        else:
            self.valid = self.views.cos.equal(twin_cos) and self.views.sin.equal(twin_sin)
        if self.watches:
            with contextlib.suppress(RuntimeError):  # memory that torch does not own takes no mark
                torch._lazy_clone(cos), torch._lazy_clone(sin)
                self.is_marked = True

    def table(self) -> Table:
        if not self.packs:
            return self.views
        both = torch.stack((self.views.cos, self.views.sin))
        return Table(*both.to(self.layout.cast or both.dtype).unbind())


# An entry lasts as long as the tensor that its cos is a view of.
_known: dict[tuple[int, int], tuple[Any, ...]] = {}
_lock = threading.Lock()


def _recorder() -> Any:
    """The dispatch mode that asks to see ropekit's operators."""
    mode = torch._C._get_dispatch_stack_at(_modes() - 1)
    return mode if getattr(mode, "sees_ropekit", False) else None


def share(layout: Layout, cos: Tensor, sin: Tensor) -> Shared | str:
    """The table, or why there is none."""
    gradients = torch.is_grad_enabled()
    if gradients and (cos.requires_grad or sin.requires_grad):
        return "its table needs a gradient"
    dtype = cos.dtype
    if cos.is_neg() or sin.is_neg() or (dtype.is_complex and (cos.is_conj() or sin.is_conj())):
        cos, sin = cos.resolve_conj().resolve_neg(), sin.resolve_conj().resolve_neg()
    owner = cos if cos._base is None else cos._base
    key, mode = (owner._cdata, _identity(layout)), _recorder() if _modes() else None
    state = (
        _address(cos), cos.storage_offset(), cos.stride(), cos.shape, dtype,
        _address(sin), sin.storage_offset(), sin.stride(), gradients,
        cos.is_cuda and _capturing(), mode and weakref.ref(mode),
    )  # fmt: skip
    entry = _known.get(key)
    if entry is None or entry[1] != state:
        # The second run of a checkpoint skips this, so its mode must not count it in the first.
        with _lock, contextlib.nullcontext() if mode else torch._C._DisableTorchDispatch():
            made = Shared(layout, cos, sin, mode is not None)
        entry = _known[key] = made, state, weakref.ref(owner, functools.partial(_known.pop, key))
    shared: Shared = entry[0]
    if shared.twins and not (shared.is_marked and _has_mark(cos) and _has_mark(sin)):
        with _lock, torch._C._DisableTorchDispatch():
            shared.compare_twins(cos, sin)
    return shared if shared.valid else "the two channels of a pair have different angles"
