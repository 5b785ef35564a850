"""What is known of a tensor, and arithmetic on its symbolic sizes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

Dim = Any  # an int, or a sympy expression; each unknown size is a symbol of its own
Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Fact:
    dtype: ir.DataType | None = None
    dims: Dims | None = None
    contents: NDArray[np.object_] | None = None  # of Dims


def unknown_size() -> Dim:
    return sympy.Dummy(integer=True, nonnegative=True)


def plain(dim: Dim) -> Dim:
    return int(dim) if isinstance(dim, sympy.Integer | np.integer | bool) else dim


def reshaped(dims: Dims | None, target: list[Dim], allow_zero: int) -> Dims:
    if not allow_zero:
        target = [
            (dims[i] if dims else None) if size == 0 else size for i, size in enumerate(target)
        ]
    if -1 in target:
        others = [size for size in target if size != -1]
        rest = None
        if dims is not None and None not in others and 0 not in others:
            rest = quotient(math.prod(dims), math.prod(others))
        target[target.index(-1)] = rest
    return tuple(target)


@functools.lru_cache(maxsize=4096)
def quotient(total: Dim, part: Dim) -> Dim:
    numerator, denominator = sympy.fraction(sympy.cancel(sympy.S(total) / part))
    return plain(numerator) if denominator == 1 else None


def broadcast(a: Sequence[Dim], b: Sequence[Dim]) -> Dims:
    def merge(x: Dim, y: Dim) -> Dim:
        if x == 1 or (isinstance(y, int) and y != 1):
            return y
        return x if y in (1, x) or isinstance(x, int) else None

    rank = max(len(a), len(b))
    padded = [(1,) * (rank - len(dims)) + tuple(dims) for dims in (a, b)]
    return tuple(map(merge, *padded))
