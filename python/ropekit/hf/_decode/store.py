"""Keys and values at fixed addresses, and their way from and back to transformers' cache.

A row holds only its real tokens, from slot 0, so padding needs no mask. A layer with a sliding
window is a ring of that many slots: attention does not depend on the order of its keys.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ropekit.hf._decode.attention import Span
from ropekit.hf._decode.program import Eager


class Layer(NamedTuple):
    heads: int
    widths: tuple[int, int]  # of keys and of values
    dtype: torch.dtype
    v_dtype: torch.dtype  # in transformers' cache, where autocast leaves values narrower than keys
    ring: int | None

    @staticmethod
    def of(layer: Any, batch: int, length: int, device: torch.device) -> Layer:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise Eager(f"the cache has a {type(layer).__name__}")
        k, v, ring = layer.keys, layer.values, getattr(layer, "sliding_window", None)
        held = length if ring is None else min(length, ring - 1)
        if not (
            type(k) is type(v) is Tensor
            and k.shape[:-1] == v.shape[:-1] == (batch, *k.shape[1:2], held)
            and (k.device, layer.get_seq_length()) == (device, length)
            and torch.promote_types(k.dtype, v.dtype) is k.dtype
            and not getattr(layer, "record_past", False)
        ):
            raise Eager("the cache's layers differ in their length or their device")
        return Layer(k.shape[1], (k.shape[3], v.shape[3]), k.dtype, v.dtype, ring)

    def slots(self, capacity: int) -> int:
        return min(capacity, self.ring or capacity)

    def bytes(self, capacity: int) -> int:
        return self.slots(capacity) * self.heads * sum(self.widths) * self.dtype.itemsize


def _spread(index: Tensor, like: Tensor) -> Tensor:
    return index[:, None, :, None].expand(-1, like.shape[1], -1, like.shape[3])


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """For a layer whose rotation ropekit does not compute."""
    k_cache.scatter_(2, _spread(slots, k), k)
    v_cache.scatter_(2, _spread(slots, v), v)


class Store:
    """Moves one layer at a time and lets go of its source, so two caches never exist at once."""

    def __init__(self, layers: tuple[Layer, ...], batch: int, device: torch.device) -> None:
        self.layers, self.batch, self.device = layers, batch, device
        self.capacity = 0
        self.buffers: list[Any] = [None] * len(layers)  # for each, its keys and its values

    def bytes(self, capacity: int) -> int:
        return self.batch * sum(layer.bytes(capacity) for layer in self.layers)

    def fit(self, index: int, capacity: int) -> list[Tensor]:
        """The layer's buffers, with at least this capacity and all that they held."""
        layer, old = self.layers[index], self.buffers[index]
        shape = self.batch, layer.heads, layer.slots(capacity)
        if old is None or old[0].shape[2] < shape[2]:
            new = [
                torch.zeros(*shape, width, dtype=layer.dtype, device=self.device)
                for width in layer.widths
            ]
            for target, source in zip(new, old or (), strict=False):
                target[:, :, : source.shape[2]] = source
            self.buffers[index] = new
        return self.buffers[index]  # type: ignore[no-any-return]

    def grow(self, capacity: int) -> None:
        for index in range(len(self.layers)):
            self.fit(index, capacity)
        self.capacity = capacity

    def load(self, sources: list[Any], mask: Tensor, capacity: int) -> None:
        """Empties transformers' layers into the store. `mask` covers the tokens in them."""
        self.capacity = max(self.capacity, capacity)
        columns = torch.argsort(~mask, dim=1, stable=True)  # of each row's real tokens, in order
        last = (mask.sum(1, keepdim=True) - 1).clamp(min=0)

        @functools.cache
        def origins(ring: int | None, slots: int, held: int) -> Tensor:
            """Unused slots get a real token too, so none keeps a NaN from an earlier call."""
            tokens = torch.arange(slots, device=self.device)[None]
            if ring is not None:
                tokens = tokens + ((last - tokens) // ring).clamp(min=0) * ring
            return (columns.gather(1, tokens.minimum(last)) - (mask.shape[1] - held)).clamp(min=0)

        for index, (layer, source) in enumerate(zip(self.layers, sources, strict=True)):
            buffers = self.fit(index, self.capacity)
            places = origins(layer.ring, buffers[0].shape[2], source.keys.shape[2])
            for buffer, x in zip(buffers, (source.keys, source.values), strict=True):
                torch.gather(x.to(layer.dtype), 2, _spread(places, x), out=buffer)
            source.keys = source.values = None

    def unload(self, targets: list[Any], mask: Tensor, keep: bool) -> None:
        """Fills the layers that `load` emptied. `mask` covers all tokens so far."""
        tokens = (mask.cumsum(1) - 1).clamp(min=0)
        for index, (layer, target) in enumerate(zip(self.layers, targets, strict=True)):
            if target.keys is None:
                slots = tokens
                if layer.ring is not None:
                    slots = tokens[:, 1 - layer.ring :] % layer.ring
                    target.cumulative_length = mask.shape[1]
                k, v = (x.gather(2, _spread(slots, x)) for x in self.buffers[index])
                target.keys, target.values = k, v.to(layer.v_dtype)
            if not keep:
                self.buffers[index] = None


class Access:
    """The store in one step. A program's `Part` names one of these methods."""

    def __init__(self, store: Store, before: Tensor, after: Tensor, bound: int) -> None:
        """`before` and `after` count each row's tokens without and with the new one."""
        self.store, self.before, self.after, self.bound = store, before, after, bound
        self._made: dict[Any, Any] = {}

    def buffer(self, index: int, which: int) -> Tensor:
        return self.store.buffers[index][which]  # type: ignore[no-any-return]

    def _wrapped(self, size: int | None) -> int | None:
        return size if size is not None and size < self.bound else None

    def slots(self, index: int) -> Tensor:
        ring = self._wrapped(self.store.layers[index].ring)
        if ring not in self._made:
            self._made[ring] = (self.before if ring is None else self.before % ring)[:, None]
        return self._made[ring]  # type: ignore[no-any-return]

    def span(self, index: int, window: int | None) -> Span:
        layer, window = self.store.layers[index], self._wrapped(window)
        if (layer, window) not in self._made:
            count = self.after if window is None else self.after.clamp(max=window)
            start = None if window is None or layer.ring else self.after - count
            keys = self.buffer(index, 0)
            self._made[layer, window] = Span(start, count, layer.slots(self.bound), keys)
        return self._made[layer, window]  # type: ignore[no-any-return]
