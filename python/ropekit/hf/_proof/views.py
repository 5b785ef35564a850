"""The half of a stand-in for a tensor that only moves channels about.

Channels are tracked one by one. The axes before them are rows: all rows get the same formula, so
such an axis has one id and a symbolic length. Whatever would treat rows differently is refused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch

from ropekit._native import shape_if
from ropekit.hf._lazy import TENSORS
from ropekit.hf._proof.guards import Input, Mismatch, Size, Trace, source_of
from ropekit.hf._proof.terms import Ids

if TYPE_CHECKING:
    from typing_extensions import Self

MIXES_ROWS = "it mixes or cuts rows in a way that ropekit cannot follow"


class Rows(NamedTuple):
    """An axis longer than 1 that is not channels, and the axis of each input that it runs along."""

    size: Size
    origins: frozenset[tuple[int, int]]


Axis = tuple[Rows, ...]  # empty for channels, and longer than 1 where rows were flattened


def flat(values: Sequence[Any]) -> list[Any]:
    return list(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)


def _refuse(*_: Any) -> NoReturn:
    raise Mismatch("it looks at the values of a tensor")


class View:
    """`ids` has the tensor's shape, with 1 for rows, and a last axis of 2 more if it is complex."""

    input: int | None = None  # set if this is an input as it came
    writable = False  # whether it is new, and no view of it has been taken
    packed = False  # whether torch would make it contiguous whatever the inputs' strides

    def __init__(
        self, trace: Trace, ids: Ids, axes: Sequence[Axis], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.run, self.ids, self.axes = trace, ids, list(axes)
        self.dtype, self.device = dtype, device

    @classmethod
    def read(cls, trace: Trace, variable: str, tensor: Any, shape: Any = None) -> Self:
        """Guards a tensor, and makes it an input. Pairs and 2 x 2 matrices count as channels."""
        dtype, device = tensor.dtype, tensor.device
        shape = shape or tuple(tensor.shape)
        first = len(shape) - 1
        while first > 0 and shape[first] == 2:
            first -= 1
        fixed = tuple(None if axis < first and n > 1 else n for axis, n in enumerate(shape))
        check, kind = map(trace.constant, (shape_if, (TENSORS, dtype, device, fixed)))
        names = trace.unpack(f"{check}({variable}, {kind})", len(shape))
        sizes = [
            Size(trace, n, name) if axis < first and n != 1 else n
            for axis, (n, name) in enumerate(zip(shape, names, strict=True))
        ]
        index = len(trace.inputs)
        axes = [
            (Rows(size, frozenset({(index, axis)})),) if type(size) is Size else ()
            for axis, size in enumerate(sizes)
        ]
        channels = (
            tuple(1 if type(size) is Size else size for size in sizes) + (2,) * dtype.is_complex
        )
        trace.inputs.append(Input(variable, dtype, device, tuple(sizes), channels))
        if not shape or not 0 < math.prod(channels) <= 1 << 17:
            raise Mismatch("it is given a tensor that is empty, a scalar, or too wide")
        symbol = cls(trace, trace.graph.add("input", channels, data=index), axes, dtype, device)
        symbol.input = index
        return symbol

    def __getattr__(self, name: str) -> NoReturn:
        raise Mismatch(f"it uses Tensor.{name}")

    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __iter__ = _refuse
    __repr__ = __float__ = __index__ = _refuse

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(
            math.prod((rows.size for rows in axis[1:]), start=axis[0].size) if axis else length
            for axis, length in zip(self.axes, self.ids.shape, strict=False)
        )

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def _view(self, ids: Ids, axes: Sequence[Axis], packed: bool = False) -> Self:
        self.writable = False
        view = type(self)(self.run, ids, axes, self.dtype, self.device)
        view.packed = packed and self.packed
        return view

    def _channel_axis(self, dim: int) -> int:
        if self.axes[dim]:
            raise Mismatch(MIXES_ROWS)
        return range(self.ndim)[dim]

    def _spread(self, key: Any) -> list[Any]:
        """An index with an entry for each axis."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if any(
            each is not None and each is not ... and type(each) not in (int, slice) for each in keys
        ):
            raise Mismatch("it indexes with a tensor or a list")
        rest = [slice(None)] * (self.ndim - sum(k is not None and k is not ... for k in keys))
        at = keys.index(...) if ... in keys else len(keys)
        return [*keys[:at], *rest, *keys[at + 1 :]]

    def __getitem__(self, key: Any) -> Self:
        keys = self._spread(key)
        own = [each for each in keys if each is not None]
        for dim, (each, axis) in enumerate(zip(own, self.axes, strict=True)):
            if axis and type(each) is slice and each != slice(None):
                at = [i for i, k in enumerate(keys) if k is not None][dim]
                return self._some_rows(dim, each)[(*keys[:at], slice(None), *keys[at + 1 :])]
            if axis and type(each) is int:
                raise Mismatch(MIXES_ROWS)
        remaining = iter(self.axes)
        axes = [() if each is None else next(remaining) for each in keys]
        kept = [axis for axis, each in zip(axes, keys, strict=True) if type(each) is not int]
        return self._view(self.ids[tuple(keys)], kept)

    def _some_rows(self, dim: int, rows: slice) -> Self:
        """A slice of an input's rows is another input, which the guard cuts."""
        if self.input is None or rows.step is not None:
            raise Mismatch(MIXES_ROWS)
        shape = [getattr(size, "value", size) for size in self.shape]
        ends = [getattr(end, "value", end) for end in (rows.start, rows.stop)]
        shape[dim] = len(range(shape[dim])[slice(*ends)])
        index = ":, " * dim + f"{source_of(rows.start)}:{source_of(rows.stop)}"
        variable = self.run.read(f"{self.run.inputs[self.input].variable}[{index}]")
        return self.read(self.run, variable, self, tuple(shape))

    def reshape(self, *shape: Any) -> Self:
        sizes = flat(shape)
        last = max((dim for dim, axis in enumerate(self.axes) if axis), default=0)
        if any(self.axes) and math.prod(self.ids.shape[:last]) > 1:
            raise Mismatch(MIXES_ROWS)
        waiting = [rows for axis in self.axes for rows in axis]
        plain = [getattr(size, "value", size) for size in sizes]
        total = math.prod(getattr(size, "value", size) for size in self.shape)
        axes, lengths = [], []
        for size, value in zip(sizes, plain, strict=True):
            wanted = total // -math.prod(plain) if value == -1 else value
            taken: list[Rows] = []
            while waiting and math.prod(rows.size.value for rows in taken) < wanted:
                taken.append(waiting.pop(0))
            product: Any = math.prod(rows.size for rows in taken) if taken else wanted
            if getattr(product, "value", product) != wanted or (value != -1 and size != product):
                raise Mismatch(MIXES_ROWS)
            axes.append(tuple(taken))
            lengths.append(1 if taken else wanted)
        if waiting:
            raise Mismatch(MIXES_ROWS)
        return self._view(self.ids.reshape(*lengths, *self.ids.shape[self.ndim :]), axes, True)

    view = reshape

    def view_as(self, other: Self) -> Self:
        return self.reshape(other.shape)

    reshape_as = view_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        return self.reshape(*self.shape[:start_dim], -1, *self.shape[end_dim:][1:])

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Self:
        return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim:][1:])

    def unsqueeze(self, dim: int) -> Self:
        dim = range(self.ndim + 1)[dim]
        axes = [*self.axes[:dim], (), *self.axes[dim:]]
        return self._view(np.expand_dims(self.ids, dim), axes, True)

    def squeeze(self, dim: int) -> Self:
        single = self.shape[dim] == 1
        return self[(slice(None),) * range(self.ndim)[dim] + (0,)] if single else self

    def permute(self, *dims: Any) -> Self:
        order = [range(self.ndim)[dim] for dim in flat(dims)]
        ids = self.ids.transpose(*order, *range(self.ndim, self.ids.ndim))
        return self._view(ids, [self.axes[dim] for dim in order])

    def transpose(self, dim0: int, dim1: int) -> Self:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def contiguous(self) -> Self:
        view = self._view(self.ids, self.axes)
        view.packed = True
        return view

    def split(self, split_size: Any, dim: int = 0) -> tuple[Self, ...]:
        before = (slice(None),) * self._channel_axis(dim)
        length = self.shape[dim]
        if isinstance(split_size, int):
            ends = [*range(split_size, length, split_size), length]
        elif (ends := list(itertools.accumulate(split_size)))[-1] != length:
            raise Mismatch("its sizes do not add up")
        return tuple(self[(*before, slice(*span))] for span in itertools.pairwise([0, *ends]))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        return self.split(-(-self.shape[self._channel_axis(dim)] // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(part.squeeze(dim) for part in self.split(1, dim))

    def repeat_interleave(self, repeats: int, dim: int) -> Self:
        return self._view(self.ids.repeat(int(repeats), self._channel_axis(dim)), self.axes)

    def view_as_real(self) -> Self:
        if self.dtype is not torch.complex64:
            raise Mismatch(f"ropekit has no kernel for {self.dtype}")
        view = self._view(self.ids, [*self.axes, ()], True)
        view.dtype = torch.float32
        return view

    def view_as_complex(self) -> Self:
        if self.dtype is not torch.float32 or self.ids.shape[-1] != 2:
            raise Mismatch(f"ropekit has no kernel for complex {self.dtype}")
        view = self._view(self.ids, self.axes[:-1], True)
        view.dtype = torch.complex64
        return view
