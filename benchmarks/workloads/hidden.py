"""The norm of a hidden state, or its gradient."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.workloads.buffers import EPS, Buffers, make_weight, sample
from testing import reference


@dataclass(frozen=True)
class Hidden:
    width: int = 4096
    dtype: torch.dtype = torch.bfloat16
    norm: dict[str, bool] = field(default_factory=dict)  # rk.rms_norm's options
    residual: bool = False
    inplace: bool = False
    unaligned: bool = False
    backward: bool = False

    @property
    def token_bytes(self) -> int:
        tensors = 3 + self.residual if self.backward else 2 + 2 * self.residual
        return self.width * self.dtype.itemsize * tensors

    def build(self, tokens: int, device: str) -> HiddenBuffers:
        return HiddenBuffers(self, tokens, device)


class HiddenBuffers(Buffers):
    """For a gradient, `residual` holds the upstream gradient of the sum."""

    def __init__(self, hidden: Hidden, tokens: int, device: str) -> None:
        self.hidden = hidden
        super().__init__(tokens, device, hidden.backward)
        self._allocate()

    def _allocate(self) -> None:
        hidden = self.hidden
        self.x, self.residual = self._random(), self._random(hidden.residual)
        self.upstream = self._random(hidden.backward)
        self.fresh = [self.upstream if hidden.backward else self.x]
        self.weight = make_weight(hidden.width, hidden.dtype, self.device)

    def _random(self, wanted: bool = True) -> Any:
        if not wanted:
            return None
        skipped = 3 if self.hidden.unaligned else 0
        shape = self.tokens, skipped + self.hidden.width
        return torch.randn(shape, dtype=self.hidden.dtype, device=self.device)[..., skipped:]

    def bind(self) -> partial[Any]:
        if self.backward:
            arguments = self.upstream, self.residual, self.x, self.weight, EPS, False, True
            return partial(torch.ops.ropekit.rms_norm_backward.default, *arguments)
        options: dict[str, Any] = dict(self.hidden.norm)
        if self.residual is not None:
            options["residual"] = self.residual
        if self.hidden.inplace:
            options["inplace"] = True
        return partial(rk.rms_norm, self.x, self.weight, EPS, **options)

    def expected(self) -> list[Any]:
        chosen = sample(self.tokens)
        x, residual = self.x[chosen], None if self.residual is None else self.residual[chosen]
        if self.backward:
            norm = rk.Norm(self.weight, EPS)
            return [reference.norm_backward(self.upstream[chosen], x, norm, residual)[0]]
        options: dict[str, Any] = self.hidden.norm
        result = reference.rms_norm(x, self.weight, EPS, residual=residual, **options)
        return [result] if residual is None else list(result)

    def sampled(self, result: Any) -> list[Tensor]:
        results = result if isinstance(result, tuple) else [result]
        return [x[sample(self.tokens)] for x in results[: 1 if self.backward else 2]]

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return [result[1]]
