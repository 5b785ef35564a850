"""What the buffers of every workload can do, and how a result on them is checked."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from testing import reference
from testing.arrays import assert_same_bits

Value = TypeVar("Value")

EPS = 1e-6
SAMPLED_TOKENS = 8
TOLERANCE = 0.05, 0.02  # absolute and relative, for peers


def sample(tokens: int) -> list[int]:
    """The tokens whose results are checked: evenly spread, with the first and the last."""
    return sorted({i * (tokens - 1) // (SAMPLED_TOKENS - 1) for i in range(SAMPLED_TOKENS)})


def make_weight(count: int, dtype: torch.dtype, device: str, unit_offset: bool = False) -> Tensor:
    """Factors of 1 or -1. Repeated in place, others would shrink channels to subnormals."""
    return (torch.randint(2, (count,), device=device) * 2 - 1 - int(unit_offset)).to(dtype)


class Buffers(ABC):
    """One layer's tensors. `fresh` are those that a matrix product would just have written."""

    fresh: list[Tensor]
    exact = True  # whether ropekit's result has the bits of `expected`

    def __init__(self, tokens: int, device: str, backward: bool) -> None:
        self.tokens, self.device, self.backward = tokens, device, backward
        self._shared: dict[str, Any] = {}

    def another(self) -> Buffers:
        """The next layer's: other activations, weights and cache, but the same positions."""
        result = copy.copy(self)
        result._allocate()
        return result

    def once(self, name: str, make: Callable[[], Value]) -> Value:
        """What a model prepares once for all its layers."""
        if name not in self._shared:
            self._shared[name] = make()
        value: Value = self._shared[name]
        return value

    def run(self) -> Any:
        return self.bind()()

    @abstractmethod
    def _allocate(self) -> None:
        """Makes the tensors that each layer has for itself."""

    @abstractmethod
    def bind(self) -> partial[Any]:
        """ropekit's call, which returns what a peer must."""

    @abstractmethod
    def expected(self) -> list[Any]:
        """The reference's results for the sampled tokens, from the buffers as they now are."""

    @abstractmethod
    def sampled(self, result: Any) -> list[Tensor]:
        """What a run has given for the sampled tokens, in the order of `expected`."""

    @abstractmethod
    def weight_gradients(self, result: Any) -> list[Tensor]: ...

    def clear(self) -> None:  # noqa: B027
        """Erases what an earlier call left that could pass for this one's result."""


@dataclass
class Rearranged:
    """The call of a peer that needs another layout, and the buffers that it has in that layout."""

    call: Callable[[], Any]
    buffers: Buffers

    def __call__(self) -> Any:
        return self.call()


def verify(buffers: Buffers, call: Any, exact: bool) -> None:
    """Runs `call` once. ropekit must give the reference's bits; a peer may round differently."""
    if isinstance(call, Rearranged):
        buffers = call.buffers
    ours = buffers.run() if buffers.backward and not exact else None
    buffers.clear()
    expected, result = buffers.expected(), call()
    for actual, wanted in zip(buffers.sampled(result), expected, strict=True):
        if exact and buffers.exact:
            assert_same_bits(actual, wanted)
        else:
            is_fp8 = actual.dtype.itemsize == 1  # and so may be one step off
            atol, rtol = (2.0, torch.finfo(actual.dtype).eps) if is_fp8 else TOLERANCE
            wanted = torch.from_numpy(reference.widen(wanted))
            torch.testing.assert_close(actual.float().cpu(), wanted, atol=atol, rtol=rtol)
    if ours is not None:
        assert_same_weight_gradients(buffers, result, ours)


def assert_same_weight_gradients(buffers: Buffers, result: Any, other: Any) -> None:
    """A sum over all tokens is too much for the reference, so two results check each other."""
    for actual, wanted in zip(*map(buffers.weight_gradients, (result, other)), strict=True):
        assert_near(actual, wanted)


def assert_near(actual: Tensor, wanted: Tensor) -> None:
    """For whole results: the error's norm is small beside theirs."""
    assert actual.shape == wanted.shape, f"got shape {actual.shape}, expected {wanted.shape}"
    error, size = (actual.float() - wanted.float()).norm(), wanted.float().norm()
    assert error <= TOLERANCE[1] * size, f"the error is {error / size:.1%} of the result"
