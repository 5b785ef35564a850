"""The work between a projection and attention: norm, rotation and append, or their gradient."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ropekit as rk
from benchmarks.workloads.buffers import EPS, Buffers, make_weight, sample
from testing import reference

THETA = 1e6
FIRST_POSITION = 512  # Position 0 rotates nothing, and would check nothing.
SCATTERED_ROWS = 131_072
BLOCK_SIZE = 16
SCALE = 0.03
MIN_BLOCKS = 64  # So that the caches of different layers share no page of memory.
PADDING_HEADS = 2  # After v, in the padded layout.
NORM_FLAGS = ("divide", "round_before_weight", "unit_offset", "across_heads", "after_rotation")


@lru_cache(maxsize=1)
def make_table(rows: int, pairs: int, dtype: torch.dtype, device: str) -> rk.Table:
    frequencies = THETA ** -(torch.arange(pairs, device=device) / pairs)
    angles = torch.arange(rows, device=device)[:, None] * frequencies
    return rk.Table(angles.cos().to(dtype), angles.sin().to(dtype))


def side_by_side(rows: Tensor) -> tuple[Tensor, ...]:
    """k and v of vLLM's cache."""
    return rows.transpose(1, 2).chunk(2, -1)


@dataclass(frozen=True)
class Serving:
    """How a serving engine's append differs from the plain one."""

    arrangement: str | None = None  # of a paged cache, "side_by_side" or "flat"; "spare_rows"
    stored: torch.dtype | None = None
    as_bytes: bool = False
    padding: str | None = None  # of the last of several tokens: "slot" or "no_slot"
    table: bool = True
    v: bool = True
    fp8_q: bool = False
    numbers: bool = False  # for the scales and the start


PLAIN = Serving()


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
    layout: str = "packed"  # or dense, head_major, gated, unaligned, padded
    norm: dict[str, bool] | None = field(default_factory=dict)  # rk.Norm's options
    v_norm: bool = False
    pairing: Any = "half"
    rounding: Any = "fp32"
    positions: str = "consecutive"  # or scattered, rows, starts, packed, multi_axis
    cache: Any = "paged"  # rk.Cache's layout, or None
    scattered_slots: bool = False
    fp8: bool = False
    serving: Serving = PLAIN
    inplace: bool = True
    backward: bool = False
    batch: int = 1  # how many rows share the tokens, as far as their count allows

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The heads and the width of q, k and, with a cache, v."""
        shapes = [(self.heads, self.width), (self.kv_heads, self.k_width or self.width)]
        return [*shapes, (self.kv_heads, self.v_width or self.width)] if self.has_v else shapes

    @property
    def has_v(self) -> bool:
        return self.cache is not None and self.serving.v

    @property
    def stored(self) -> torch.dtype:
        return self.serving.stored or (torch.float8_e4m3fn if self.fp8 else self.dtype)

    @property
    def token_bytes(self) -> int:
        """The least that must be read and written for a token. Tables and weights do not count."""
        size, total = self.dtype.itemsize, 0
        for i, (heads, width) in enumerate(self.shapes):
            if self.cache and i > 0:
                total += heads * width * (size + self.stored.itemsize)
            elif self.serving.fp8_q:
                total += heads * width * (size + 1)
            elif self.norm is None and self.inplace and not self.backward:
                total += heads * (self.rotated or width) * size * 2 * self.serving.table
            else:
                total += heads * width * size * (2 + (self.backward and self.norm is not None))
        return total

    def build(self, tokens: int, device: str) -> LayerBuffers:
        return LayerBuffers(self, tokens, device)


class LayerBuffers(Buffers):
    def __init__(self, layer: Layer, tokens: int, device: str) -> None:
        self.layer = layer
        super().__init__(tokens, device, layer.backward)
        batch = math.gcd(layer.batch, tokens)
        self.leading = (tokens,) if layer.batch == 1 else (batch, tokens // batch)
        rows = {"scattered": SCATTERED_ROWS, "consecutive": FIRST_POSITION + tokens}
        pairs, dtype = (layer.rotated or layer.width) // 2, layer.table_dtype or layer.dtype
        self.table = make_table(rows.get(layer.positions, tokens), pairs, dtype, device)
        self.positions = self._positions(pairs)
        self.slots = self._slots()
        self.v_norm = rk.Norm() if layer.v_norm else None
        self._allocate()

    def _allocate(self) -> None:
        layer = self.layer
        self.upstream = self._tensors() if layer.backward else []
        self.inputs = self._tensors()
        self.fresh = self.upstream or self.inputs
        self.norms = [self._norm(*shape) for shape in layer.shapes[:2]]
        if layer.cache:
            self.cache = self._cache()

    def with_layout(self, layout: str) -> LayerBuffers:
        """The same layer with its inputs laid out as a peer needs them."""
        if layout == self.layer.layout:
            return self
        result = copy.copy(self)
        result.layer = replace(self.layer, layout=layout)
        result._allocate()
        return result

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
        padding = PADDING_HEADS * self.layer.width if layout == "padded" else 0
        width = sum(heads * width for heads, width in shapes)
        self.projection = self._random(*leading, skipped + width + padding)
        return self.split(self.projection[..., skipped : skipped + width])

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
                return rk.Positions(starts=0 if self.layer.serving.numbers else steps[:1])
            case "packed":
                bounds = torch.cat([steps[:: -(-self.tokens // 32)], steps[-1:] + 1])
                return rk.Positions(cu_seqlens=bounds.int())
            case "multi_axis":
                axis_map = [j % 3 if j < pairs * 15 // 16 else 0 for j in range(pairs)]
                ids = torch.stack([steps // 1024, steps // 32 % 32, steps % 32])
                return rk.Positions(ids, axis_map=axis_map)
        return (FIRST_POSITION + steps).view(self.leading)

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
        layer, serving = self.layer, self.layer.serving
        dense = layer.cache == "dense"
        size = self.leading[-1] if dense else BLOCK_SIZE
        blocks = max(-(-self.tokens // size), 1 if dense else MIN_BLOCKS)
        blocks += serving.arrangement == "spare_rows"
        dtype = torch.uint8 if serving.as_bytes else layer.stored
        zeros = partial(torch.zeros, dtype=dtype, device=self.device)
        if serving.arrangement == "side_by_side":
            self.rows = zeros(blocks, layer.kv_heads, size, 2 * layer.width)
            parts = list(side_by_side(self.rows))
        else:
            parts = [
                zeros(blocks, *((size, heads) if layer.cache == "paged" else (heads, size)), width)
                for heads, width in layer.shapes[1:]
            ]
        k, v, *_ = *[x.flatten(0, 1) if serving.arrangement == "flat" else x for x in parts], None
        slots = self.once("slots", lambda: self.slots % size if dense else self.slots)
        slots = slots[:-1] if self.pads and serving.padding == "no_slot" else slots
        scale = self._scale() if layer.stored.itemsize == 1 else None
        return rk.Cache(
            k, v, slots.view(*self.leading[:-1], -1), layout=layer.cache, k_scale=scale,
            v_scale=None if v is None else scale, dtype=layer.stored if serving.as_bytes else None,
            padding_slot=self._padding_slot(), padded=serving.padding == "no_slot",
        )  # fmt: skip

    @property
    def pads(self) -> bool:
        return self.layer.serving.padding is not None and self.tokens > 1

    def _padding_slot(self) -> int | None:
        if self.layer.serving.padding != "slot":
            return None
        return self.once("padding", lambda: int(self.slots[-1]) + (not self.pads))

    def _scale(self) -> Any:
        return SCALE if self.layer.serving.numbers else torch.full((1,), SCALE, device=self.device)

    def table_rows(self, chosen: Any = ...) -> list[Tensor]:
        """The cosines and sines of each token, or of the chosen ones."""
        positions = torch.arange(self.leading[-1]) if self.positions is None else self.positions
        ids = torch.tensor(reference.position_ids(positions, self.leading)[chosen])
        index = ids.to(self.device), torch.arange(self.table.cos.shape[1], device=self.device)
        return [self.table.cos[index], self.table.sin[index]]

    def bind(self, inputs: list[Tensor] | None = None, cache: Any = None) -> partial[Any]:
        """ropekit's call, which returns what a peer must.

        That is q and k, or q alone if there is a cache, or the gradients of q, k and any weights.
        """
        layer, (q, k, *v), (q_norm, k_norm) = self.layer, inputs or self.inputs, self.norms
        if layer.backward:
            return self._bind_backward()
        options = layer.pairing, layer.offset, layer.rounding, layer.inplace
        if not layer.cache:
            return partial(rk.rope, q, k, self.table, self.positions, q_norm, k_norm, *options)
        keywords: dict[str, Any] = {"v_norm": self.v_norm} if self.v_norm else {}
        if layer.serving.fp8_q:
            keywords["q_scale"] = self.cache.k_scale
        table = self.table if layer.serving.table else None
        return partial(
            rk.rope_append, q, k, v[0] if v else None, table, self.positions, cache or self.cache,
            q_norm, k_norm, *options, **keywords,
        )  # fmt: skip

    def _bind_backward(self) -> partial[Any]:
        """The operator that autograd calls."""
        layer, weights = self.layer, [norm and norm.weight for norm in self.norms]
        form = -1 if layer.norm is None else sum(1 << NORM_FLAGS.index(x) for x in layer.norm)
        return partial(
            torch.ops.ropekit.rope_backward.default, *self.upstream, *self.inputs, *weights,
            self.table.cos, self.table.sin, self.positions, None, None, EPS, form, EPS, form, None,
            layer.pairing, layer.offset, layer.rounding, "error", False, True,
        )  # fmt: skip

    def expected(self) -> list[Any]:
        layer, chosen, (q_norm, k_norm) = self.layer, self._chosen(), self.norms
        shared: dict[str, Any] = {"q_norm": q_norm, "k_norm": k_norm, "pairing": layer.pairing}
        shared |= {"offset": layer.offset, "rounding": layer.rounding}
        shared |= {"table": rk.Table(*self.table_rows(chosen)), "positions": None}
        q, k, *v = (x[chosen] for x in self.inputs)
        if self.layer.backward:
            dq, dk = (x[chosen] for x in self.upstream)
            return list(reference.rope_backward(dq, dk, q, k, **shared)[:2])
        if not self.layer.cache:
            return list(reference.rope(q, k, **shared))
        old_k, old_v, *_ = *[x[None] for x in self._cached()], None
        scale, slots = self.cache.k_scale, torch.arange(len(q))
        if self.pads:
            slots[-1] = -1
        if layer.serving.fp8_q:
            shared["q_scale"] = scale
        if not layer.serving.table:
            shared["table"] = None
        cache = rk.Cache(old_k, old_v, slots, k_scale=scale, v_scale=scale)
        new_q, *caches = reference.rope_append(
            q, k, v[0] if v else None, cache=cache, v_norm=self.v_norm, **shared
        )
        return [new_q, *(x[0] for x in caches)]

    def sampled(self, result: Any) -> list[Tensor]:
        if self.layer.cache:
            return [result[self._chosen()], *self._cached()]
        return [x[self._chosen()] for x in result[:2]]

    def weight_gradients(self, result: Any) -> list[Tensor]:
        return list(result[2:]) if self.layer.norm is not None else []

    def clear(self) -> None:
        for cache in self.caches() if self.layer.cache else ():
            cache.zero_()

    def _chosen(self) -> tuple[list[int], ...]:
        return tuple(x.tolist() for x in np.unravel_index(sample(self.tokens), self.leading))

    def caches(self) -> list[Tensor]:
        """With four axes and their true dtype."""
        caches = [x.view(self.layer.stored) for x in (self.cache.k, self.cache.v) if x is not None]
        return [x if x.ndim == 4 else x[None] for x in caches]

    def _cached(self) -> list[Tensor]:
        caches, chosen = self.caches(), sample(self.tokens)
        caches = caches if self.layer.cache == "paged" else [x.transpose(1, 2) for x in caches]
        places = [divmod(slot, caches[0].shape[1]) for slot in self.slots[chosen].tolist()]
        return [torch.stack([x[place] for place in places]) for x in caches]
