"""A decode step as a list of operator calls.

An argument is a region of a storage, so views are no calls, and dataflow is a matter of storages.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

STATE, CACHE = "state", "cache"  # the storages of a step's inputs, and of its keys and values


class Eager(Exception):
    """The reason why steps cannot be replayed."""


class Leaf(NamedTuple):
    """The storage of one of the model's tensors, by its place in the snapshot."""

    place: int


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor. Its storage is STATE, a Leaf, or the number of a call's result."""

    storage: Hashable
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(storage: Hashable, x: Tensor) -> Ref:
        return Ref(storage, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def within(self, base: Tensor) -> Tensor:
        if base.dtype is not self.dtype:
            base = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage())
        return base.as_strided(self.shape, self.stride, self.offset)

    def layout(self) -> tuple[Any, ...]:
        """What decides where the elements lie. An axis of one element does not."""
        axes = [axis for axis in zip(self.shape, self.stride, strict=True) if axis[0] != 1]
        return self.dtype, self.offset, axes


@dataclass(frozen=True, slots=True)
class Part:
    """What the store's method of this name gives for these arguments."""

    name: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that the model's code made from Python values."""

    value: Tensor

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and torch.equal(self.value, other.value)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return [function(each) for each in value]
    return function(value)


def flat(values: Iterable[Any], kind: type) -> Iterator[Any]:
    for value in values:
        each = value if isinstance(value, list | tuple) else (value,)
        yield from (x for x in each if isinstance(x, kind))


@dataclass
class Node:
    op: Any
    args: dict[str, Any]
    results: list[Ref | None]  # None for one that is no new storage
    writes: tuple[Hashable, ...] = ()  # the storages that it changes in place

    def reads(self) -> set[Hashable]:
        return {ref.storage for ref in flat(self.args.values(), Ref)}

    def makes(self) -> set[Hashable]:
        return {ref.storage for ref in self.results if ref is not None}


class Program:
    """The nodes that the outputs or the cache depend on."""

    def __init__(self, nodes: list[Node], outputs: dict[str, Ref]) -> None:
        live = {CACHE, *(ref.storage for ref in outputs.values())}
        self.outputs = outputs
        self.nodes: list[Node] = []
        self._last_reads: list[set[Hashable]] = []
        for node in reversed(nodes):
            if not live.isdisjoint((*node.makes(), *node.writes)):
                self.nodes.append(node)
                self._last_reads.append(node.reads() - live)
                live |= node.reads()
        self.nodes.reverse()
        self._last_reads.reverse()
        self.storages = live
        self.leaves = sorted(each for each in live if isinstance(each, Leaf))

    def run(self, state: Tensor, tensors: list[Tensor], store: Any) -> dict[str, Tensor]:
        """`tensors` are the snapshot's. Gradients and autocast must be off."""
        bases: dict[Hashable, Tensor] = {leaf: tensors[leaf.place] for leaf in self.leaves}
        bases[STATE] = state

        def bind(value: Any) -> Any:
            kind = type(value)
            if kind is Ref:
                return value.within(bases[value.storage])
            if kind is Part:
                return getattr(store, value.name)(*value.arguments)
            return value.value if kind is Constant else value

        for node, done in zip(self.nodes, self._last_reads, strict=True):
            results = node.op(**{name: mapped(bind, x) for name, x in node.args.items()})
            for ref, result in zip(node.results, flat([results], Tensor), strict=True):
                if ref is not None:
                    if Ref.of(None, result).layout() != ref.layout():
                        raise Eager(f"{node.op} lays out its result in more than one way")
                    bases[ref.storage] = result
            for storage in done:
                del bases[storage]
        return {name: bind(ref) for name, ref in self.outputs.items()}
