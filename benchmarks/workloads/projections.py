"""A decoder layer's four projections, as ropekit's one call and as separate calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

import ropekit as rk
from benchmarks.common.timing import OURS
from ropekit._arguments import Activation

PRODUCT = "product"  # The framework's product alone, of the packed weight.
PACKED = "packed"  # The whole job with that product, and with ropekit's norm and pass.
APART = "apart"  # The same with one product for each weight, as transformers has it.
POSITIONS = 4096

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Model:
    hidden: int
    heads: int
    kv_heads: int
    width: int
    intermediate: int
    head_norms: bool = True
    biases: bool = False  # of q, k and v
    activation: Activation = "silu"


MODELS = {
    "Qwen3-0.6B": Model(1024, 16, 8, 128, 3072),
    "Qwen3-1.7B": Model(2048, 16, 8, 128, 6144),
    "Qwen3-8B": Model(4096, 32, 8, 128, 12288),
    "Qwen3-32B/8": Model(5120, 8, 1, 128, 3200),  # one of eight tensor-parallel shards
    "Qwen2.5-0.5B": Model(896, 14, 2, 64, 4864, head_norms=False, biases=True),
    "Gemma-3-1B": Model(1152, 4, 1, 256, 6912, activation="gelu_tanh"),
    # Its MLP here is one expert, with a plain gate.
    "gpt-oss-20b": Model(2880, 64, 8, 64, 2880, head_norms=False, biases=True),
    "Llama-3.2-3B": Model(3072, 24, 8, 128, 8192, head_norms=False),
}


@dataclass(frozen=True)
class Layer:
    """The residual stream is shared by all layers, and the rest is this one's own."""

    model: Model
    stream: Tensor
    weight: Tensor

    def vector(self, size: int) -> Tensor:
        return self.weight.flatten()[:size].clone()


@cache
def _rotation(width: int, tokens: int, device: torch.device) -> tuple[rk.Table, Tensor, Tensor]:
    angles = torch.rand(POSITIONS, width // 2, device=device) * 7
    positions, slots = (torch.randperm(n, device=device)[:tokens] for n in (POSITIONS, tokens))
    return rk.Table(angles.cos(), angles.sin()), positions, slots


def append(layer: Layer) -> dict[str, Step]:
    model, weight = layer.model, layer.weight
    heads = [model.heads, model.kv_heads, model.kv_heads]
    rows, tokens = [count * model.width for count in heads], len(layer.stream)
    bias = layer.vector(len(weight)) if model.biases else None
    weights, biases = weight.split(rows), (None,) * 3 if bias is None else bias.split(rows)
    norm = rk.Norm(layer.vector(model.hidden))
    q_norm, k_norm = (
        rk.Norm(layer.vector(model.width)) if model.head_norms else None for _ in "qk"
    )
    table, positions, slots = _rotation(model.width, tokens, weight.device)
    k_cache, v_cache = weight.new_empty(2, 1, tokens, model.kv_heads, model.width)
    rest = table, positions, rk.Cache(k_cache, v_cache, slots)

    def packed(x: Tensor) -> Tensor:
        p = linear(rk.rms_norm(x, norm.weight), weight, bias)
        q, k, v = p.view(tokens, -1, model.width).split(heads, 1)
        result: Tensor = rk.rope_append(q, k, v, *rest, q_norm, k_norm)
        return result

    def apart(x: Tensor) -> Tensor:
        h = rk.rms_norm(x, norm.weight)
        pairs = zip(weights, biases, strict=True)
        q, k, v = (linear(h, *pair).view(tokens, -1, model.width) for pair in pairs)
        result: Tensor = rk.rope_append(q, k, v, *rest, q_norm, k_norm)
        return result

    def ours(x: Tensor) -> Any:
        return rk.project_append(x, weights, *rest, norm, biases, q_norm=q_norm, k_norm=k_norm)

    return {OURS: ours, PRODUCT: lambda x: linear(x, weight, bias), PACKED: packed, APART: apart}


def gated(layer: Layer) -> dict[str, Step]:
    weight, activation = layer.weight, layer.model.activation
    gate, up = weight.chunk(2)
    norm = rk.Norm(layer.vector(layer.model.hidden))

    def activate(z: Tensor) -> Tensor:
        return silu(z) if activation == "silu" else gelu(z, approximate="tanh")

    def packed(x: Tensor) -> Tensor:
        z, p = linear(rk.rms_norm(x, norm.weight), weight).chunk(2, -1)
        return activate(z) * p

    def apart(x: Tensor) -> Tensor:
        h = rk.rms_norm(x, norm.weight)
        return activate(linear(h, gate)) * linear(h, up)

    ours = partial(rk.project, weight=up, norm=norm, gate=gate, activation=activation)
    return {OURS: ours, PRODUCT: lambda x: linear(x, weight), PACKED: packed, APART: apart}


def residual(layer: Layer) -> dict[str, Step]:
    """In place, where the product itself can add."""
    stream, weight, transposed = layer.stream, layer.weight, layer.weight.T
    return {
        OURS: partial(rk.project, weight=weight, residual=stream, inplace=True),
        PRODUCT: lambda x: linear(x, weight),
        PACKED: lambda x: stream.addmm_(x, transposed),
        APART: lambda x: stream.add_(linear(x, weight)),
    }


@dataclass(frozen=True)
class Part:
    contenders: Callable[[Layer], dict[str, Step]]
    shape: Callable[[Model], tuple[int, int]]  # of the packed weight


PARTS = {
    "qkv": Part(append, lambda m: ((m.heads + 2 * m.kv_heads) * m.width, m.hidden)),
    "output": Part(residual, lambda m: (m.hidden, m.heads * m.width)),
    "gate": Part(gated, lambda m: (2 * m.intermediate, m.hidden)),
    "down": Part(residual, lambda m: (m.hidden, m.intermediate)),
}
