"""Turns a model's own cos and sin into a table, once for all the layers that share them."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit._table import Table


class Columns(NamedTuple):
    """Where a model's cos and sin hold the table."""

    used: slice
    # Most models store each column twice and read both. ropekit reads one, so they must be equal.
    twin: slice | None
    head_axis: int | None  # an axis of size 1 to drop

    def take(self, cos: Tensor, sin: Tensor | None) -> Table:
        if sin is None:
            cos, sin = cos.resolve_conj().real, cos.resolve_conj().imag
        if self.head_axis is not None:
            cos, sin = cos.squeeze(self.head_axis), sin.squeeze(self.head_axis)
        return Table(cos[..., self.used], sin[..., self.used])

    def twins_equal(self, cos: Tensor, sin: Tensor | None) -> bool:
        if self.twin is None or sin is None:
            return True
        both = torch.stack((cos, sin))
        first, second = both[..., self.used], both[..., self.twin]
        if cos.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing can be read back
            torch._assert_async((first == second).all(), "ropekit: cos or sin has unequal halves")
            return True
        return torch.equal(first, second)


# An entry lasts as long as its cos. Its table is a view, so it follows changes made in place.
_known: dict[tuple[int, int], tuple[Any, ...]] = {}

# From this many elements, two copies cost less than reading a strided table once for every head.
_WORTH_PACKING = 1 << 14


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def table_for(columns: Columns, cos: Tensor, sin: Tensor | None) -> Table | None:
    """None if the two copies of a column differ, in which case this is not a rotation."""
    other = cos if sin is None else sin
    key, state = (id(cos), id(columns)), (_state(cos), _state(other))
    entry = _known.get(key)
    if entry is None or entry[1] != state or entry[2]() is not other:
        found = None
        if cos.shape == other.shape and columns.twins_equal(cos, sin):
            # A view of cos itself would keep it alive.
            found = columns.take(cos.detach(), None if sin is None else sin.detach())
        forget = weakref.ref(cos, functools.partial(_known.pop, key))
        entry = _known[key] = found, state, weakref.ref(other), forget, columns
    table: Table | None = entry[0]
    if table and (sin is None or columns.used.step) and table.cos.numel() >= _WORTH_PACKING:
        return Table(table.cos.contiguous(), table.sin.contiguous())
    return table
