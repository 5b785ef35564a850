"""What it takes to run a model's own code on a small input, and to say that two results agree."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit import _native

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Mismatch(Exception):
    """The code does something that ropekit does not. The message says what, for the report."""


def supported(device: torch.device) -> bool:
    if device.type == "cuda":
        return _native.built_with_cuda() and torch.version.hip is None
    return device.type == "cpu"


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hides a probe from whatever surrounds the call: autocast, inference mode, checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.device("cpu"),
    ):
        yield


def noise(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32).to(dtype)


def run_theirs(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise Mismatch(f"it raised {type(error).__name__} on the probe") from error


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """Whether each element is within `tolerance` times the largest of its row."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.detach().float(), theirs.detach().float()
    return bool(((ours - theirs).abs() <= tolerance * theirs.abs().amax(-1, keepdim=True)).all())


def agree(ours: Tensor, theirs: Tensor, narrowest: torch.dtype) -> bool:
    """Whether two results differ by no more than another order of summation would make them.

    A result wider than the input may also lack one rounding to the input's dtype.
    """
    if ours.dtype != theirs.dtype or not close(ours, theirs, max(torch.finfo(narrowest).eps, 2e-6)):
        return False
    return ours.dtype == torch.float32 or float((ours != theirs).float().mean()) < 0.005


def same_gradients(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> bool:
    """Catches code that computes the same values but detaches or rescales on the way back."""
    upstream = [noise(y.shape, y.dtype, 100 + index) for index, y in enumerate(ours)]
    expected = run_theirs(torch.autograd.grad, theirs, inputs, upstream)
    actual = torch.autograd.grad(ours, inputs, upstream)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    return all(close(a, e, tolerance) for a, e in zip(actual, expected, strict=True))
