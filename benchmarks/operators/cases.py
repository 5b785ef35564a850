"""The calls of the named operators that the benchmarks time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from ropekit import ops

HEADS, WIDTH, HIDDEN = 32, 128, 4096
ROWS = 16_384


@dataclass
class Case:
    """`make` gives fresh inputs. `read` is the share of the first one that the operator reads."""

    label: str
    name: str
    make: Callable[[], tuple[Tensor, ...]]
    options: dict[str, Any] = field(default_factory=dict)
    read: float = 1.0
    prepared: Any = None  # What the peer makes once for all layers.

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = getattr(ops, self.name)(*inputs, **self.options)
        return result if isinstance(result, tuple) else (result,)

    def moved_bytes(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> int:
        """Of activations only: tables, weights and positions count against ropekit."""
        written = sum(output.nbytes for output in outputs)
        if self.name == "rotary_stride":
            return int(2 * written * self.read)
        sources = 2 if self.name.startswith("skip") else 1
        return int(sources * inputs[0].nbytes * self.read) + written


class Inputs:
    def __init__(self, tokens: int, dtype: torch.dtype, device: str) -> None:
        self.tokens, self.dtype, self.device = tokens, dtype, device
        self.ids = torch.arange(tokens, device=device)[None]
        self.base = torch.zeros(1, dtype=torch.int64, device=device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def rows(self, *shape: int) -> Tensor:
        return self.normal(1, self.tokens, *shape)

    def table(self, rotated: int) -> tuple[Tensor, Tensor]:
        config = {"head_dim": rotated, "rope_theta": 1e6}
        table = rk.Table.from_config(config, ROWS, dtype=self.dtype, device=self.device)
        return table.cos, table.sin


def rotary_cases(i: Inputs) -> Iterator[Case]:
    full, half = i.table(WIDTH), i.table(WIDTH // 2)
    heads: dict[str, Any] = {"num_heads": HEADS}
    onnx = partial(Case, name="rotary_embedding")
    contrib = partial(Case, name="contrib_rotary_embedding")

    def standard(table: tuple[Tensor, ...] = full) -> tuple[Tensor, ...]:
        return i.rows(HIDDEN), *table, i.ids

    def microsoft(ids: Tensor) -> tuple[Tensor, ...]:
        return i.rows(HIDDEN), ids, *full

    yield onnx("RotaryEmbedding", make=standard, options=heads)
    yield onnx("  rank 4", make=lambda: (i.normal(1, HEADS, i.tokens, WIDTH), *full, i.ids))
    yield onnx("  interleaved", make=standard, options=heads | {"interleaved": 1})
    options = heads | {"rotary_embedding_dim": WIDTH // 2}
    yield onnx("  64 of 128 rotated", make=partial(standard, half), options=options)
    per_token = tuple(table[i.ids] for table in full)
    yield onnx("  no ids", make=lambda: (i.rows(HIDDEN), *per_token), options=heads)
    yield contrib("com.microsoft, one base", make=partial(microsoft, i.base))
    yield contrib("  stepwise", make=partial(microsoft, i.ids), options={"use_fp32_arithmetic": 0})
    streams = partial(microsoft, torch.stack([i.ids, i.ids // 64, i.ids % 64]))
    options = heads | {"mrope_section": (24, 20, 20)}
    yield Case("MRotaryEmbedding", "m_rotary_embedding", streams, options)
    options = options | {"mrope_layout": 1, "scale": 1.1}
    yield Case("  in turns, scaled", "m_rotary_embedding", streams, options)
    if i.dtype != torch.float32:

        def latent() -> tuple[Tensor, ...]:
            x = i.rows(64, 192)
            return x, *reversed(full), x.clone()

        yield Case("rotary_stride, 64 of 192", "rotary_stride", latent, {"rotary_dim": 64}, 1 / 3)


def norm_rotary_cases(i: Inputs) -> Iterator[Case]:
    def case(label: str, heads: int, stride: int, width: int, rotated: int, **more: int) -> Case:
        rest = i.normal(width).float(), i.ids, *i.table(rotated)
        options = {"rotary_embedding_dim": rotated, "input_width": width, **more}
        return Case(
            label,
            "rms_norm_rotary",
            lambda: (i.rows(heads, stride), *rest),
            options,
            width / stride,
        )

    yield case("RMSNormRotary, 40 heads of 128", 40, 128, 128, 128)
    yield case("  stepwise", 40, 128, 128, 128, use_fp32_arithmetic=0)
    yield case("  prefill", 40, 128, 128, 128, prefill_numerics=1)
    yield case("  with fp32 output", 40, 128, 128, 128, return_normalized=True)
    yield case("  256 of 512, 64 rotated", 16, 512, 256, 64)
    yield case("  128 of 136, from 3", 40, 136, 128, 128, input_start=3)


def norm_cases(i: Inputs) -> Iterator[Case]:
    def rows(*shape: int, weight: tuple[int, ...] = (HIDDEN,)) -> Callable[[], tuple[Tensor, ...]]:
        scale = i.normal(*weight)
        return lambda: (i.rows(*shape), scale)

    yield Case("RMSNormalization, 4,096", "rms_normalization", rows(HIDDEN))
    yield Case("  heads of 128", "rms_normalization", rows(HEADS, WIDTH, weight=(WIDTH,)))
    statistic = {"return_inv_std_var": True}
    yield Case("SimplifiedLayerNorm", "simplified_layer_normalization", rows(HIDDEN), statistic)

    skip = partial(Case, name="skip_simplified_layer_normalization", options={"return_sum": True})
    gamma, bias = i.normal(HIDDEN), i.normal(HIDDEN)
    yield skip("SkipSimplifiedLayerNorm", make=lambda: (i.rows(HIDDEN), i.rows(HIDDEN), gamma))
    yield skip("  with bias", make=lambda: (i.rows(HIDDEN), i.rows(HIDDEN), gamma, bias))

    name, exact = "branchwise_rms_norm", {"use_onnx_arithmetic": 1}
    yield Case("BranchwiseRMSNorm, 4 x 1,024", name, rows(4, 1024, weight=(4, 1024)))
    heads = rows(HEADS, WIDTH, weight=(WIDTH,))
    yield Case("  exact, heads of 128", name, heads, exact)
    yield Case("  exact, with fp32 output", name, heads, exact | {"return_fp32": True})
    sliced = rows(16, 512, weight=(256,))
    yield Case("  exact, 256 of 512", name, sliced, exact | {"input_width": 256}, 1 / 2)


def predicate_cases(i: Inputs) -> Iterator[Case]:
    yield Case("IsNaN", "is_nan", lambda: (i.rows(HIDDEN),))
    yield Case("IsInf", "is_inf", lambda: (i.rows(HIDDEN),))
    yield Case("  128 of 256", "is_inf", lambda: (i.rows(HEADS, 2 * WIDTH)[..., :WIDTH],))
    yield Case("  unaligned", "is_inf", lambda: (i.rows(HIDDEN).ravel()[1:],))
    for dtype in (torch.float8_e5m2, torch.float64) if i.dtype == torch.float32 else ():
        make = partial(lambda dtype: (i.rows(2 * HIDDEN).to(dtype),), dtype)
        yield Case(f"  {str(dtype).removeprefix('torch.')}", "is_inf", make)


def all_cases(tokens: int, dtype: torch.dtype, device: str, only: str = "") -> Iterator[Case]:
    """`only` is a regular expression for the operators' names."""
    inputs = Inputs(tokens, dtype, device)
    for family in (rotary_cases, norm_rotary_cases, norm_cases, predicate_cases):
        yield from (case for case in family(inputs) if re.search(only, case.name))
