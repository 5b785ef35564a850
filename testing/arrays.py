"""Moves arrays between NumPy and torch without changing a bit, and compares them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = (FP32, FP16, BF16)


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    result: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return result


def to_numpy(array: Any) -> NDArray[Any]:
    """A host array of the same dtype, from a NumPy array or a torch tensor on any device."""
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    bits = array.detach().cpu().view(torch_dtype(f"i{array.element_size()}"))
    return bits.numpy().view(np.dtype(str(array.dtype).removeprefix("torch.")))


def to_torch(array: Any, device: str = "cpu") -> torch.Tensor:
    """A dense copy on `device`."""
    array = np.array(array, order="C")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(torch_dtype(array.dtype)).to(device)


def differing(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """Where the bits differ. All NaNs count as one value, but -0 is not +0."""
    bits = f"u{actual.itemsize}"
    different = np.asarray(actual.view(bits) != expected.view(bits))
    if different.any():
        with np.errstate(invalid="ignore"):
            different &= (actual == actual) | (expected == expected)
    return different


def assert_same_bits(actual: Any, expected: Any, label: object = "result") -> None:
    """Fails with the count and the extent of the differences, and the first few of them."""
    __tracebackhide__ = True
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{label}: got {actual.dtype}{list(actual.shape)},"
        f" expected {expected.dtype}{list(expected.shape)}"
    )
    indices = np.argwhere(differing(actual, expected))
    if len(indices) == 0:
        return
    extent = ", ".join(f"{a.min()}..{a.max()} ({len(np.unique(a))})" for a in indices.T)
    lines = [
        f"{label}: {len(indices)} of {actual.dtype}{list(actual.shape)} differ,"
        f" at indices (distinct) {extent}"
    ]
    for index in map(tuple, indices[:4].tolist()):
        lines.append(f"  {index}: got {_show(actual[index])}, expected {_show(expected[index])}")
    raise AssertionError("\n".join(lines))


def _show(value: Any) -> str:
    return f"{float(value):.9g} ({int(np.array(value).view(f'u{value.itemsize}')):#x})"
