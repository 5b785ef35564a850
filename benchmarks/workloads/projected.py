"""One projection on any number of tokens, as a workload that every interface can run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.workloads.buffers import EPS, Buffers, make_weight, sample
from benchmarks.workloads.layer import Layer
from testing import projection


@dataclass(frozen=True)
class Projected:
    """`then` is "gate" (after a norm), "residual", or the layer whose pass follows a norm."""

    hidden: int
    outputs: int
    then: str | Layer
    dtype: torch.dtype = torch.bfloat16

    @property
    def token_bytes(self) -> int:
        return (self.hidden + self.outputs) * self.dtype.itemsize

    def build(self, tokens: int, device: str) -> ProjectedBuffers:
        return ProjectedBuffers(self, tokens, device)


class ProjectedBuffers(Buffers):
    exact = False  # the reference sums in float64

    def __init__(self, projected: Projected, tokens: int, device: str) -> None:
        self.projected = projected
        super().__init__(tokens, device, backward=False)
        self._allocate()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.projected.dtype, device=self.device)

    def _allocate(self) -> None:
        hidden, outputs, then = self.projected.hidden, self.projected.outputs, self.projected.then
        self.x = self._random(self.tokens, hidden)
        self.fresh = [self.x]
        self.weight = self._random(outputs * (1 + (then == "gate")), hidden) / hidden**0.5
        self.residual = self._random(self.tokens, outputs) if then == "residual" else None
        weight = make_weight(hidden, self.projected.dtype, self.device)
        self.norm = None if then == "residual" else rk.Norm(weight, EPS)
        self.layer = None
        rows = [outputs] * (1 + (then == "gate"))
        if isinstance(then, Layer):
            self.layer = replace(then, dtype=self.x.dtype).build(self.tokens, self.device)
            rows = [heads * width for heads, width in then.shapes]
        self.weights = list(self.weight.split(rows))

    def _options(self) -> dict[str, Any]:
        gate = self.weights[0] if len(self.weights) == 2 else None
        return {"weight": self.weights[-1], "norm": self.norm, "gate": gate}

    def bind(self) -> partial[Any]:
        if self.layer is None:
            return partial(rk.project, self.x, **self._options(), residual=self.residual)
        layer, (q_norm, k_norm) = self.layer, self.layer.norms
        return partial(
            rk.project_append, self.x, self.weights, layer.table, layer.positions, layer.cache,
            self.norm, q_norm=q_norm, k_norm=k_norm,
        )  # fmt: skip

    def expected(self) -> list[Any]:
        chosen = sample(self.tokens)
        if self.layer is None:
            residual = None if self.residual is None else self.residual[chosen]
            return [projection.project(self.x[chosen], **self._options(), residual=residual)]
        products = projection.project(self.x[chosen], self.weight, self.norm).astype("float32")
        self.layer.projection[chosen] = torch.from_numpy(products).to(self.x)
        return self.layer.expected()

    def sampled(self, result: Any) -> list[Tensor]:
        return [result[sample(self.tokens)]] if self.layer is None else self.layer.sampled(result)

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return []

    def clear(self) -> None:
        if self.layer is not None:
            self.layer.clear()
