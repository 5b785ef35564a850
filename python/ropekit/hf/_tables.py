"""Turns a model's own cos and sin into a table, once for all the layers that share them."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit._table import Table

# From this many elements, a copy costs less than reading a strided table once for every head.
_WORTH_PACKING = 1 << 14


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


class Shared:
    """A table as views, which follow changes made in place."""

    def __init__(self, layout: Layout, cos: Tensor, sin: Tensor) -> None:
        self.layout = layout
        self.views = Table(layout.cos.of(cos), layout.sin.of(sin))
        self.twins = None
        if (layout.cos, layout.sin) != (layout.cos_twin, layout.sin_twin):
            self.twins = layout.cos_twin.of(cos), layout.sin_twin.of(sin)
        strided = self.views.cos.stride(-1) != 1 or self.views.sin.stride(-1) != 1
        self.packs = strided and self.views.cos.numel() >= _WORTH_PACKING
        self.versions: tuple[int, int] | None = None  # at which the twins were last compared
        self.valid = True
        self.on_gpu = cos.is_cuda
        self.growth: tuple[Any, tuple[Tensor, ...]] | None = None  # kept here by the append

    def compare_twins(self, cos: Tensor, sin: Tensor) -> None:
        """On a GPU this waits, so it is skipped while torch counts no write to either tensor."""
        assert self.twins is not None
        versions = None
        if not (cos.is_cpu or cos.is_inference() or sin.is_inference()):
            versions = cos._version, sin._version
            if versions == self.versions:
                return
        with torch._C._DisableTorchDispatch():  # a checkpoint's second run may skip this
            cos, sin = self.twins[0], -self.twins[1] if self.layout.negated else self.twins[1]
            if cos.is_cpu:
                self.valid = self.views.cos.equal(cos) and self.views.sin.equal(sin)
                return
            same = ((self.views.cos == cos) & (self.views.sin == sin)).all()
            if torch.cuda.is_current_stream_capturing():  # nothing can be read back
                torch._assert_async(same, "ropekit: cos or sin has unequal halves")
                self.versions = versions
            else:
                self.valid, self.versions = bool(same), versions

    def table(self) -> Table:
        cast = self.layout.cast
        if cast is None and not self.packs:
            return self.views
        both = torch.stack((self.views.cos, self.views.sin))
        return Table(*(both if cast is None else both.to(cast)))


# An entry lasts as long as the tensor that its cos is a view of.
_known: dict[tuple[int, int], tuple[Any, ...]] = {}


def _owner(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def share(layout: Layout, cos: Tensor, sin: Tensor) -> Shared | str:
    """The table, or why there is none."""
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        return "its table needs a gradient"
    if cos.is_neg() or sin.is_neg() or (cos.dtype.is_complex and (cos.is_conj() or sin.is_conj())):
        cos, sin = cos.resolve_conj().resolve_neg(), sin.resolve_conj().resolve_neg()
    owner = _owner(cos)
    key = id(owner), id(layout)
    state = cos.data_ptr(), sin.data_ptr(), cos.shape, cos.stride(), sin.stride(), cos.dtype
    entry = _known.get(key)
    if entry is None or entry[1] != state:
        with torch._C._DisableTorchDispatch():
            made = Shared(layout, cos, sin)
        entry = _known[key] = made, state, weakref.ref(owner, functools.partial(_known.pop, key))
    shared: Shared = entry[0]
    if shared.twins is not None:
        shared.compare_twins(cos, sin)
    return shared if shared.valid else "the two channels of a pair have different angles"


def counted(value: Any) -> Any:
    """A GPU table made in inference mode, as an alias whose writes torch counts."""
    if type(value) is tuple:
        return tuple(map(counted, value))
    if type(value) is not Tensor or not value.is_cuda or not value.is_inference():
        return value
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=value.dtype, device=value.device)
        return alias.set_(
            value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
        )
