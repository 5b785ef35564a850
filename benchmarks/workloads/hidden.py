"""The norm of a hidden state, plain or gated, or its gradient."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.workloads.buffers import EPS, Buffers, make_weight, sample
from ropekit import _native
from testing import reference


@dataclass(frozen=True)
class Hidden:
    width: int = 4096
    dtype: torch.dtype = torch.bfloat16
    norm: dict[str, bool] = field(default_factory=dict)  # rk.rms_norm's options
    residual: bool = False
    fp32_residual: bool = False
    gate: str | None = None  # "first" or "last"
    group_size: int | None = None
    heads: int = 1  # rows in a token
    inplace: bool = False
    unaligned: bool = False
    backward: bool = False

    @property
    def token_bytes(self) -> int:
        gated = self.gate is not None
        tensors = 3 + self.residual + 2 * gated if self.backward else 2 + 2 * self.residual + gated
        widening = 2 * (4 - self.dtype.itemsize) * self.fp32_residual
        return self.heads * self.width * (self.dtype.itemsize * tensors + widening)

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
        if hidden.fp32_residual:
            self.residual = self.residual.float()
        self.upstream = self._random(hidden.backward)
        self.gate = self._random(hidden.gate is not None)
        inputs = [self.x] if self.gate is None else [self.x, self.gate]
        self.fresh = [self.upstream] if hidden.backward else inputs
        self.weight = make_weight(hidden.width, hidden.dtype, self.device)

    def _random(self, wanted: bool = True) -> Any:
        if not wanted:
            return None
        hidden = self.hidden
        skipped, heads = 3 if hidden.unaligned else 0, [hidden.heads] if hidden.heads > 1 else []
        shape = self.tokens, *heads, skipped + hidden.width
        return torch.randn(shape, dtype=hidden.dtype, device=self.device)[..., skipped:]

    def _gating(self, gate: Tensor | None) -> dict[str, Any]:
        if gate is None:
            return {}
        first = self.hidden.gate == "first"
        return {"gate": gate, "gate_first": first, "group_size": self.hidden.group_size}

    def bind(self) -> partial[Any]:
        """A gradient's results are those of x, the weight and any gate."""
        if self.backward and self.gate is not None:
            return partial(
                _native.rms_norm_backward, upstream=self.upstream, upstream_sum=None, x=self.x,
                weight=self.weight, eps=EPS, unit_offset=False, weight_gradient=True, guard=False,
                **self._gating(self.gate),
            )  # fmt: skip
        if self.backward:
            arguments = self.upstream, self.residual, self.x, self.weight, EPS, False, True
            return partial(torch.ops.ropekit.rms_norm_backward.default, *arguments)
        options: dict[str, Any] = self.hidden.norm | self._gating(self.gate)
        if self.residual is not None:
            options["residual"] = self.residual
        if self.hidden.inplace:
            options["inplace"] = True
        return partial(rk.rms_norm, self.x, self.weight, EPS, **options)

    def expected(self) -> list[Any]:
        chosen = sample(self.tokens)
        x, residual, gate, upstream = (
            None if each is None else each[chosen]
            for each in (self.x, self.residual, self.gate, self.upstream)
        )
        options: dict[str, Any] = self.hidden.norm | self._gating(gate)
        if self.backward:
            arguments = upstream, residual, x, self.weight, EPS, False
            dx, _, dgate = reference.rms_norm_backward(*arguments, **options)
            return [dx] if gate is None else [dx, dgate]
        result = reference.rms_norm(x, self.weight, EPS, residual=residual, **options)
        return [result] if residual is None else list(result)

    def sampled(self, result: Any) -> list[Tensor]:
        results = result if isinstance(result, tuple) else [result]
        return [x[sample(self.tokens)] for x in (results[::2] if self.backward else results)]

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return [result[1]]
