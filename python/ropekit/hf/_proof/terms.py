"""The formula of each channel of a tensor.

Each operation gives the channels of its result fresh consecutive ids, and keeps the ids that each
was made from. Slicing, joining and reshaping then only move ids, which NumPy does.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]


class Mismatch(Exception):
    """The code does something that ropekit does not. The message says what, for the report."""


class Term(NamedTuple):
    """The formula that several channels share. Arithmetic is fp32, and rounding is explicit.

    `data` is the dtype of a "round", the value of a "number", the index of an "input", or the ids
    in a "sum" or "mean", a row for each group. `at` is each channel's place in those last two.
    """

    operation: str
    operands: tuple[Term, ...] = ()
    data: Any = None
    at: Any = None

    def orders(self, operation: str) -> list[tuple[Term, ...]]:
        """The operands both ways round, if this is that operation."""
        return [self.operands, self.operands[::-1]] if self.operation == operation else []

    def unrounded(self, dtype: torch.dtype) -> Term:
        return self.operands[0] if self.operation == "round" and self.data is dtype else self


class _Mixed(Exception):
    """The channels come from several operations. The argument marks those of the first."""


class Graph:
    def __init__(self) -> None:
        self._starts = [0]
        self._nodes: list[tuple[str, list[Ids], Any]] = []

    def add(self, operation: str, shape: tuple[int, ...], *operands: Ids, data: Any = None) -> Ids:
        start, count = self._starts[-1], int(np.prod(shape))
        self._nodes.append((operation, [np.broadcast_to(x, shape).ravel() for x in operands], data))
        self._starts.append(start + count)
        return np.arange(start, start + count).reshape(shape)

    def _term(self, ids: Ids) -> Term:
        index = bisect.bisect(self._starts, ids[0]) - 1
        inside = (ids >= self._starts[index]) & (ids < self._starts[index + 1])
        if not inside.all():
            raise _Mixed(inside)
        operation, operands, data = self._nodes[index]
        at = ids - self._starts[index]
        terms = tuple(self._term(operand[at]) for operand in operands)
        if operation == "round" and terms[0].unrounded(data) is not terms[0]:
            return terms[0]
        match operation, terms:
            case "div", (Term("number", data=1), Term("sqrt", inner)):
                return Term("rsqrt", inner)
            case "div", (Term("sum") as total, Term("number", data=n)) if n == total.data.shape[1]:
                return total._replace(operation="mean")
        return Term(operation, terms, data, at)

    def terms(self, ids: Ids) -> Iterator[tuple[Ids, Term]]:
        """Each formula among `ids`, with the places that have it."""
        ids, groups = ids.ravel(), [np.arange(ids.size)]
        while groups:
            places = groups.pop()
            try:
                yield places, self._term(ids[places])
            except _Mixed as mixed:
                groups += [places[mixed.args[0]], places[~mixed.args[0]]]
