"""Seeded inputs, and calling an operator on a device in several memory layouts."""

import numpy as np
import pytest
import torch

from ropekit import ops
from testing.arrays import FLOATS, to_torch

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_layout = pytest.mark.parametrize("layout", ["dense", "sliced", "spread", "reversed axes"])


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def tables(shape, dtype):
    """Tables are plain data: these are not on the unit circle."""
    return normal(shape, dtype, 1), normal(shape, dtype, 2)


def positions(shape, rows):
    return np.random.default_rng(3).integers(0, rows, shape)


def place(array, device, layout="dense"):
    """The same values as a tensor on `device`."""
    tensor = to_torch(array, device)
    if layout == "dense" or tensor.ndim == 0:
        return tensor
    if layout == "reversed axes":
        order = list(range(tensor.ndim))[::-1]
        return to_torch(array.transpose(), device).permute(order)
    step = 2 if layout == "spread" else 1
    shape = [size * step + 3 for size in tensor.shape]
    buffer = to_torch(np.ones(shape, array.dtype), device)
    view = buffer[tuple(slice(1, 1 + size * step, step) for size in tensor.shape)]
    view.view(getattr(torch, f"int{8 * array.itemsize}")).copy_(
        tensor.view(getattr(torch, f"int{8 * array.itemsize}"))
    )
    return view


def run(name, device, *inputs, layout="dense", **options):
    """Calls the operator, and checks that a query foretells its first result."""
    tensors = [None if array is None else place(array, device, layout) for array in inputs]
    result = getattr(ops, name)(*tensors, **options)
    first = result[0] if isinstance(result, tuple) else result
    attributes = {key: value for key, value in options.items() if not key.startswith("return_")}
    answer = ops.query(name, *inputs, device=device, **attributes)
    assert answer.supported, answer.reason
    assert answer.outputs[0] == ops.Spec(str(first.dtype).removeprefix("torch."), first.shape)
    return result
