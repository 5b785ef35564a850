"""Describes what is timed, makes its buffers on a device, and checks ropekit's result on them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

import ropekit as rk
from ropekit import _native
from testing import reference
from testing.arrays import assert_same_bits

BLOCK_SIZE = 16
EPS = 1e-6
SAMPLED_TOKENS = 8
SCATTERED_ROWS = 131_072
# Absolute and relative, for peers. Those of fp8 are in its own units, and allow one step.
TOLERANCE, FP8_TOLERANCE = (0.05, 0.02), (2.0, 0.125)


def sample(tokens: int) -> list[int]:
    """The tokens whose results are checked: evenly spread, with the first and the last."""
    return sorted({i * (tokens - 1) // (SAMPLED_TOKENS - 1) for i in range(SAMPLED_TOKENS)})


def make_weight(count: int, dtype: torch.dtype, device: str, unit_offset: bool = False) -> Tensor:
    """Factors of 1 or -1. Repeated in place, others would shrink channels to subnormals."""
    return (torch.randint(2, (count,), device=device) * 2 - 1 - int(unit_offset)).to(dtype)


@lru_cache(maxsize=1)
def make_table(rows: int, pairs: int, dtype: torch.dtype, device: str) -> rk.Table:
    frequencies = 1e6 ** -(torch.arange(pairs, device=device) / pairs)
    angles = torch.arange(rows, device=device)[:, None] * frequencies
    return rk.Table(angles.cos().to(dtype), angles.sin().to(dtype))


@dataclass(frozen=True)
class Layer:
    """The work between a projection and attention. The defaults are Qwen3-8B's shape."""

    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    k_width: int | None = None
    v_width: int | None = None
    rotated: int | None = None
    offset: int = 0
    dtype: torch.dtype = torch.bfloat16
    table_dtype: torch.dtype | None = None
    layout: str = "packed"  # or dense, head_major, gated, unaligned
    norm: dict[str, bool] | None = field(default_factory=dict)  # rk.Norm's options
    v_norm: bool = False
    pairing: Any = "half"
    rounding: Any = "fp32"
    positions: str = "consecutive"  # or scattered, rows, starts, packed, multi_axis
    cache: Any = "paged"  # rk.Cache's layout, or None
    scattered_slots: bool = False
    fp8: bool = False
    inplace: bool = True
    backward: bool = False
    batch: int = 1  # how many rows share the tokens, as far as their count allows

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The heads and the width of q, k and, with a cache, v."""
        shapes = [(self.heads, self.width), (self.kv_heads, self.k_width or self.width)]
        return [*shapes, (self.kv_heads, self.v_width or self.width)] if self.cache else shapes

    @property
    def token_bytes(self) -> int:
        """The least that must be read and written for a token. Tables and weights do not count."""
        size, total = self.dtype.itemsize, 0
        for i, (heads, width) in enumerate(self.shapes):
            if self.cache and i > 0:
                total += heads * width * (size + (1 if self.fp8 else size))
            elif self.norm is None and self.inplace and not self.backward:
                total += heads * (self.rotated or width) * size * 2
            else:
                total += heads * width * size * (2 + (self.backward and self.norm is not None))
        return total

    def build(self, tokens: int, device: str) -> LayerBuffers:
        return LayerBuffers(self, tokens, device)


class LayerBuffers:
    def __init__(self, layer: Layer, tokens: int, device: str) -> None:
        self.layer, self.tokens, self.device = layer, tokens, device
        self.backward = layer.backward
        batch = math.gcd(layer.batch, tokens)
        self.leading = (tokens,) if layer.batch == 1 else (batch, tokens // batch)
        self.upstream = self._tensors() if layer.backward else []
        self.inputs = self._tensors()
        self.norms = [self._norm(*shape) for shape in layer.shapes[:2]]
        self.v_norm = rk.Norm() if layer.v_norm else None
        rows = SCATTERED_ROWS if layer.positions == "scattered" else tokens
        pairs = (layer.rotated or layer.width) // 2
        self.table = make_table(rows, pairs, layer.table_dtype or layer.dtype, device)
        self.positions = self._positions(pairs)
        self.options = {"pairing": layer.pairing, "offset": layer.offset}
        self.options["rounding"] = layer.rounding
        if layer.cache:
            self.slots = self._slots()
            self.cache = self._cache()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.layer.dtype, device=self.device)

    def _tensors(self) -> list[Tensor]:
        layout, shapes, leading = self.layer.layout, self.layer.shapes, self.leading
        if layout == "dense":
            return [self._random(*leading, *shape) for shape in shapes]
        if layout == "head_major":
            *batch, tokens = leading
            return [self._random(*batch, n, tokens, width).transpose(-3, -2) for n, width in shapes]
        if layout == "gated":
            heads, width = shapes[0]
            q = self._random(*leading, heads, 2 * width)[..., :width]
            return [q, *(self._random(*leading, *shape) for shape in shapes[1:])]
        skipped = 3 if layout == "unaligned" else 0
        width = skipped + sum(heads * width for heads, width in shapes)
        projection = self._random(*leading, width)
        self.projection = projection[..., skipped:] if skipped else projection
        return self.split(self.projection)

    def split(self, projection: Tensor) -> list[Tensor]:
        shapes = self.layer.shapes
        parts = projection.split([heads * width for heads, width in shapes], dim=-1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _norm(self, heads: int, width: int) -> rk.Norm | None:
        form = self.layer.norm
        if form is None:
            return None
        count = width * (heads if form.get("across_heads") else 1)
        weight = make_weight(count, self.layer.dtype, self.device, form.get("unit_offset", False))
        return rk.Norm(weight, EPS, **form)

    def _positions(self, pairs: int) -> Any:
        steps = torch.arange(self.tokens, device=self.device)
        match self.layer.positions:
            case "scattered":
                return torch.randint_like(steps, SCATTERED_ROWS).view(self.leading)
            case "rows":
                return None
            case "starts":
                return rk.Positions(starts=steps[:1])
            case "packed":
                bounds = torch.cat([steps[:: -(-self.tokens // 32)], steps[-1:] + 1])
                return rk.Positions(cu_seqlens=bounds.int())
            case "multi_axis":
                axis_map = [j % 3 if j < pairs * 15 // 16 else 0 for j in range(pairs)]
                ids = torch.stack([steps // 1024, steps // 32 % 32, steps % 32])
                return rk.Positions(ids, axis_map=axis_map)
        return steps.view(self.leading)

    def _slots(self) -> Tensor:
        """Consecutive slots in blocks that lie in random order, as a block table gives."""
        steps = torch.arange(self.tokens, device=self.device)
        if self.layer.scattered_slots:
            return torch.randperm(self.tokens, device=self.device)
        if self.layer.cache == "dense":
            return steps
        blocks = torch.randperm(-(-self.tokens // BLOCK_SIZE), device=self.device)
        return blocks[steps // BLOCK_SIZE] * BLOCK_SIZE + steps % BLOCK_SIZE

    def _cache(self) -> rk.Cache:
        layer, parts = self.layer, []
        size = self.leading[-1] if layer.cache == "dense" else BLOCK_SIZE
        dtype = torch.float8_e4m3fn if layer.fp8 else layer.dtype
        for heads, width in layer.shapes[1:]:
            middle = (size, heads) if layer.cache == "paged" else (heads, size)
            shape = -(-self.tokens // size), *middle, width
            parts.append(torch.zeros(shape, dtype=dtype, device=self.device))
        scale = torch.full((1,), 0.03, device=self.device) if layer.fp8 else None
        k, v = parts
        slots = (self.slots % size if layer.cache == "dense" else self.slots).view(self.leading)
        return rk.Cache(k, v, slots, layout=layer.cache, k_scale=scale, v_scale=scale)

    def table_rows(self, chosen: Any = ...) -> list[Tensor]:
        """The cosines and sines of each token, or of the chosen ones."""
        positions = torch.arange(self.leading[-1]) if self.positions is None else self.positions
        ids = torch.tensor(reference.position_ids(positions, self.leading)[chosen])
        index = ids.to(self.device), torch.arange(self.table.cos.shape[1], device=self.device)
        return [self.table.cos[index], self.table.sin[index]]

    def run(self) -> Any:
        return self.bind()()

    def bind(self, inputs: list[Tensor] | None = None) -> partial[Any]:
        """ropekit's call, which returns what a peer must.

        That is q and k, or q alone if there is a cache, or the gradients of q, k and any weights.
        """
        layer, (q, k, *v), (q_norm, k_norm) = self.layer, inputs or self.inputs, self.norms
        if layer.backward:
            dq, dk = self.upstream
            return partial(
                _native.rope_backward, dq, dk, q, k, self.table, self.positions, q_norm, k_norm,
                layer.pairing, layer.offset, layer.rounding, "error", False, True, False,
            )  # fmt: skip
        options = layer.pairing, layer.offset, layer.rounding, layer.inplace
        if not layer.cache:
            return partial(rk.rope, q, k, self.table, self.positions, q_norm, k_norm, *options)
        keywords: dict[str, Any] = {"v_norm": self.v_norm} if self.v_norm else {}
        return partial(
            rk.rope_append, q, k, v[0], self.table, self.positions, self.cache,
            q_norm, k_norm, *options, **keywords,
        )  # fmt: skip

    def expected(self) -> list[Any]:
        """The reference's results for the sampled tokens, from the buffers as they now are."""
        chosen, (q_norm, k_norm) = self._chosen(), self.norms
        shared: dict[str, Any] = self.options | {"q_norm": q_norm, "k_norm": k_norm}
        shared |= {"table": rk.Table(*self.table_rows(chosen)), "positions": None}
        q, k, *v = (x[chosen] for x in self.inputs)
        if self.layer.backward:
            dq, dk = (x[chosen] for x in self.upstream)
            return list(reference.rope_backward(dq, dk, q, k, **shared)[:2])
        if not self.layer.cache:
            return list(reference.rope(q, k, **shared))
        old_k, old_v = (x[None] for x in self._cached())
        scale = self.cache.k_scale
        cache = rk.Cache(old_k, old_v, torch.arange(len(q)), k_scale=scale, v_scale=scale)
        results = reference.rope_append(q, k, v[0], cache=cache, v_norm=self.v_norm, **shared)
        return [results[0], results[1][0], results[2][0]]

    def sampled(self, result: Any) -> list[Tensor]:
        """What a run has given for the sampled tokens, in the order of `expected`."""
        if self.layer.cache:
            return [result[self._chosen()], *self._cached()]
        return [x[self._chosen()] for x in result[:2]]

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return list(result[2:]) if self.layer.norm is not None else []

    def clear(self) -> None:
        for cache in (self.cache.k, self.cache.v) if self.layer.cache else ():
            cache.zero_()

    def _chosen(self) -> tuple[list[int], ...]:
        return tuple(x.tolist() for x in np.unravel_index(sample(self.tokens), self.leading))

    def _cached(self) -> list[Tensor]:
        caches, chosen = [self.cache.k, self.cache.v], sample(self.tokens)
        caches = caches if self.layer.cache == "paged" else [x.transpose(1, 2) for x in caches]
        places = [divmod(slot, caches[0].shape[1]) for slot in self.slots[chosen].tolist()]
        return [torch.stack([x[place] for place in places]) for x in caches]


@dataclass(frozen=True)
class Hidden:
    """The norm of a hidden state."""

    width: int = 4096
    dtype: torch.dtype = torch.bfloat16
    norm: dict[str, bool] = field(default_factory=dict)  # rk.rms_norm's options
    residual: bool = False
    unaligned: bool = False
    backward: bool = False

    @property
    def token_bytes(self) -> int:
        tensors = 3 + self.residual if self.backward else 2 + 2 * self.residual
        return self.width * self.dtype.itemsize * tensors

    def build(self, tokens: int, device: str) -> HiddenBuffers:
        return HiddenBuffers(self, tokens, device)


class HiddenBuffers:
    def __init__(self, hidden: Hidden, tokens: int, device: str) -> None:
        def random(wanted: bool = True) -> Any:
            skipped = 3 if hidden.unaligned else 0
            shape = tokens * wanted, skipped + hidden.width
            values = torch.randn(shape, dtype=hidden.dtype, device=device)[:, skipped:]
            return values if wanted else None

        self.hidden, self.tokens, self.device = hidden, tokens, device
        self.backward = hidden.backward
        self.x, self.residual = random(), random(hidden.residual)
        self.upstream = random(hidden.backward)
        self.weight = make_weight(hidden.width, hidden.dtype, device)

    def run(self) -> Any:
        return self.bind()()

    def bind(self) -> partial[Any]:
        if self.hidden.backward:
            arguments = self.upstream, self.residual, self.x, self.weight, EPS, False, True, False
            return partial(_native.rms_norm_backward, *arguments)
        options: dict[str, Any] = self.hidden.norm | (
            {} if self.residual is None else {"residual": self.residual}
        )
        return partial(rk.rms_norm, self.x, self.weight, EPS, **options)

    def expected(self) -> list[Any]:
        chosen = sample(self.tokens)
        x, residual = self.x[chosen], None if self.residual is None else self.residual[chosen]
        if self.hidden.backward:
            norm = rk.Norm(self.weight, EPS)
            return [reference.norm_backward(self.upstream[chosen], x, norm, residual)[0]]
        result = reference.rms_norm(x, self.weight, EPS, residual=residual, **self.hidden.norm)
        return [result] if residual is None else list(result)

    def sampled(self, result: Any) -> list[Tensor]:
        results = result if isinstance(result, tuple) else [result]
        return [x[sample(self.tokens)] for x in results[: 1 if self.hidden.backward else 2]]

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return [result[1]]

    def clear(self) -> None:
        pass


Buffers: TypeAlias = LayerBuffers | HiddenBuffers


def verify(buffers: Buffers, call: Any, exact: bool) -> None:
    """Runs `call` once. ropekit must give the reference's bits; a peer may round differently."""
    ours = buffers.run() if buffers.backward and not exact else None
    buffers.clear()
    expected, result = buffers.expected(), call()
    for actual, wanted in zip(buffers.sampled(result), expected, strict=True):
        if exact:
            assert_same_bits(actual, wanted)
        else:
            atol, rtol = FP8_TOLERANCE if actual.dtype == torch.float8_e4m3fn else TOLERANCE
            wanted = torch.from_numpy(reference.widen(wanted))
            torch.testing.assert_close(actual.float().cpu(), wanted, atol=atol, rtol=rtol)
    if ours is not None:
        for actual, wanted in zip(*map(buffers.weight_gradients, (result, ours)), strict=True):
            assert_near(actual, wanted)


def assert_near(actual: Tensor, wanted: Tensor) -> None:
    """For whole results: the error's norm is small beside theirs."""
    assert actual.shape == wanted.shape, f"got shape {actual.shape}, expected {wanted.shape}"
    error, size = (actual.float() - wanted.float()).norm(), wanted.float().norm()
    assert error <= TOLERANCE[1] * size, f"the error is {error / size:.1%} of the result"
