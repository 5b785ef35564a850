"""Arrays in awkward layouts, and copies of them on a device that keep the bytes around them."""

import dataclasses

import numpy as np
import torch

from testing.arrays import assert_same_bits, to_numpy, to_torch

ALIGNED_LAYOUTS = ("dense", "padded", "swapped")
UNALIGNED_LAYOUTS = ("unaligned", "half_aligned", "ragged", "channel_stride", "transposed")
# torch has no negative strides.
REVERSED_LAYOUTS = ("reversed", "reversed_rows")

MARGIN = 64


def _filler(count, dtype):
    """Finite and varied, so that a stray write shows. As an index it is out of every range."""
    pattern = np.arange(251) + 2**30 if dtype.kind == "i" else np.arange(251) * 0.75 + 3
    return np.tile(pattern.astype(dtype), count // len(pattern) + 1)[:count].copy()


def place(values, layout="dense", margin=MARGIN):
    """`values` as a view into a larger buffer, with `margin` elements on either side of it."""
    shape, rank = list(values.shape), values.ndim
    axes, index = list(range(rank)), [slice(0, size) for size in shape]
    start = margin + {"unaligned": 3, "half_aligned": 4}.get(layout, 0)
    if rank == 0:
        pass
    elif layout == "padded":
        shape = [size + 1 for size in shape[:-1]] + [shape[-1] + 32]
        index[-1] = slice(16, -16)
    elif layout == "ragged":
        shape[-1] += 3
    elif layout == "channel_stride":
        shape[-1] *= 2
        index[-1] = slice(None, None, 2)
    elif layout == "swapped" and rank >= 3:
        axes[-3], axes[-2] = axes[-2], axes[-3]
    elif layout == "transposed":
        axes.reverse()
    elif layout == "reversed":
        index = [slice(None, None, -1)] * rank
    elif layout == "reversed_rows":
        index[:-1] = [slice(None, None, -1)] * (rank - 1)
    count = int(np.prod(shape))
    stored = _filler(start + count + margin, values.dtype)[start : start + count]
    view = stored.reshape([shape[axis] for axis in axes]).transpose(axes)[(*index, ...)]
    view[...] = values
    return view


def pack(parts, margin=MARGIN):
    """Arrays `[..., heads, width]` as slices of one projection's output."""
    rows = [part.reshape(*part.shape[:-2], -1) for part in parts]
    whole = place(np.concatenate(rows, axis=-1), margin=margin)
    pieces = np.split(whole, np.cumsum([row.shape[-1] for row in rows[:-1]], dtype=int), axis=-1)
    return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def map_arrays(function, value):
    """Applies `function` to each NumPy array in an argument, or in a dict of arguments."""
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, list):
        return [map_arrays(function, item) for item in value]
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **map_arrays(function, fields))
    return value


def to_device(value, device):
    """Dense torch copies of the arrays in an argument, or in a dict of arguments."""
    return map_arrays(lambda array: to_torch(array, device), value)


def host(array):
    return array.get() if type(array).__module__ == "cupy" else to_numpy(array)


class Mirror:
    """Copies the buffers behind `place`d arrays to a device, and views them in the same way.

    `library` is "torch", "numpy" or "cupy".
    """

    def __init__(self, device, library="torch"):
        self.device, self.library = device, library
        self.buffers = {}

    def of(self, arguments):
        return map_arrays(self._view, arguments)

    def _view(self, array):
        buffer = array.base
        if id(buffer) not in self.buffers:
            self.buffers[id(buffer)] = buffer, self._copy(buffer)
        copy = self.buffers[id(buffer)][1]
        start = array.ctypes.data - buffer.ctypes.data if array.size else 0
        if self.library == "numpy":
            return np.ndarray(array.shape, array.dtype, copy, start, array.strides)
        if self.library == "cupy":
            return type(copy)(array.shape, array.dtype, copy.data + start, array.strides)
        strides = [stride // array.itemsize for stride in array.strides]
        return torch.as_strided(copy, array.shape, strides, start // array.itemsize)

    def _copy(self, buffer):
        if self.library == "cupy":
            import cupy

            return cupy.asarray(buffer)
        return buffer.copy() if self.library == "numpy" else to_torch(buffer, self.device)

    def assert_equals_host(self):
        """Every buffer, with its margins and gaps, holds what its original now holds."""
        __tracebackhide__ = True
        for buffer, copy in self.buffers.values():
            assert_same_bits(host(copy), buffer, "a stray write, in the flat buffer")
