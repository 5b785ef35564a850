"""A stand-in for a tensor, with the arithmetic that norms and rotations are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ropekit.hf._proof.guards import Mismatch, Trace
from ropekit.hf._proof.terms import Ids
from ropekit.hf._proof.views import MIXES_ROWS, Axis, Rows, View, flat

NARROW = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, *NARROW)


class Symbol(View):
    def __setitem__(self, key: Any, value: Symbol) -> None:
        keys = self._spread(key)
        cuts = any(axis and k != slice(None) for k, axis in zip(keys, self.axes, strict=True))
        if not self.writable or cuts:
            raise Mismatch("it changes a tensor in place")
        kept = [axis for k, axis in zip(keys, self.axes, strict=True) if type(k) is slice]
        target = Symbol(self.run, self.ids[tuple(keys)], kept, self.dtype, self.device)
        (_, ids), axes = _align([target, value.to(self.dtype)])
        if list(map(len, axes)) != list(map(len, kept)):
            raise Mismatch(MIXES_ROWS)
        self.ids = self.ids.copy()
        self.ids[tuple(keys)] = ids
        merged = iter(axes)
        self.axes = [next(merged) if type(k) is slice else () for k in keys]

    def repeat(self, *repeats: Any) -> Symbol:
        *before, last = flat(repeats)
        if before != [1] * (self.ndim - 1):
            raise Mismatch(MIXES_ROWS)
        return cat([self] * last, -1)

    def to(self, *arguments: Any, **keywords: Any) -> Symbol:
        dtype = self.dtype
        for value in (*arguments, *keywords.values()):
            if type(value) is Symbol:
                dtype, value = value.dtype, value.device
            if type(value) is torch.dtype:
                dtype = value
            elif value is not None and value != self.device and not self.run.trial:
                raise Mismatch("it moves a tensor to another device")
        if dtype is self.dtype:
            return self
        if dtype is torch.float32 and self.dtype in NARROW:
            result = Symbol(self.run, self.ids, self.axes, dtype, self.device)
            result.writable, result.packed = True, self.packed
            return result
        return _compute("", self, dtype=dtype)

    type_as = type = to

    def float(self) -> Symbol:
        return self.to(torch.float32)

    def clone(self) -> Symbol:
        copy = Symbol(self.run, self.ids, self.axes, self.dtype, self.device)
        copy.writable, copy.packed = True, self.packed
        return copy

    def empty_like(self) -> Symbol:
        blank = self.clone()
        blank.ids = self.run.graph.add("unset", self.ids.shape)
        return blank

    zeros_like = empty_like

    def _number(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, int | float):
            raise Mismatch("it computes with something that is not a tensor or a number")
        ids = self.run.graph.add("number", (1,), data=value)
        return Symbol(self.run, ids, [()], self.dtype, self.device)

    def mul(self, other: Any) -> Symbol:
        if not isinstance(other, Symbol) and other in (1, -1):
            return self.clone() if other == 1 else -self
        if not self.dtype.is_complex:
            return _compute("mul", self, self._number(other))
        (a, b), (c, s) = self.view_as_real().unbind(-1), other.view_as_real().unbind(-1)
        product = stack([a * c - b * s, b * c + a * s], -1).view_as_complex()
        product.packed = self.packed
        return product

    def add(self, other: Any) -> Symbol:
        return _compute("add", self, self._number(other))

    def sub(self, other: Any) -> Symbol:
        return self.add(-other)

    def div(self, other: Any) -> Symbol:
        return _compute("div", self, self._number(other))

    def neg(self) -> Symbol:
        return _compute("neg", self)

    def _widened(self) -> Symbol:
        """For the operations that autocast runs in fp32 on one device but not on another."""
        if self.dtype in NARROW and autocast_on(self.run):
            raise Mismatch("it computes in 16 bits under autocast")
        return self

    def pow(self, exponent: Any) -> Symbol:
        if exponent not in (2, -0.5):
            raise Mismatch(f"it raises to the power {exponent}")
        return self.square() if exponent == 2 else self.rsqrt()

    def square(self) -> Symbol:
        return self._widened().mul(self)

    def rsqrt(self) -> Symbol:
        return _compute("rsqrt", self._widened())

    def sqrt(self) -> Symbol:
        return _compute("sqrt", self)

    def silu(self) -> Symbol:
        return _compute("silu", self)

    def reciprocal(self) -> Symbol:
        return _compute("div", self._number(1), self._widened())

    def __rtruediv__(self, other: Any) -> Symbol:
        return self.reciprocal().mul(other)

    def _reduce(self, operation: str, dim: Any, keepdim: bool) -> Symbol:
        if [range(self.ndim)[each] for each in flat([dim])] != [self._channel_axis(-1)]:
            raise Mismatch("it averages over more than the last axis")
        groups = self.ids.reshape(-1, self.ids.shape[-1])
        ids = self.run.graph.add(operation, (*self.ids.shape[:-1], 1), data=groups)
        result = _compute("", Symbol(self.run, ids, self.axes, self.dtype, self.device))
        return result if keepdim else result.squeeze(-1)

    def mean(self, dim: Any, keepdim: bool = False) -> Symbol:
        return self._reduce("mean", dim, keepdim)

    def sum(self, dim: Any, keepdim: bool = False) -> Symbol:
        return self._widened()._reduce("sum", dim, keepdim)

    @staticmethod
    def _in_place(operation: Callable[[Symbol, Any], Symbol]) -> Any:
        def method(self: Symbol, other: Any) -> Symbol:
            result = operation(self, other)
            if not self.writable or result.shape != self.shape:
                raise Mismatch("it changes a tensor in place")
            self.ids, self.axes = result.to(self.dtype).ids, result.axes
            return self

        return method

    __imul__, __iadd__, __isub__, __itruediv__ = map(_in_place, (mul, add, sub, div))
    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __sub__, __truediv__, __neg__, __pow__ = sub, div, neg, pow


def autocast_on(trace: Trace) -> bool:
    enabled = torch._C._is_any_autocast_enabled
    return trace.decide(f"{trace.constant(enabled)}()", enabled())


def _merge(first: Axis, second: Axis) -> Axis:
    if not first or not second:
        return first or second
    if len(first) != len(second) or any(
        a.size != b.size for a, b in zip(first, second, strict=True)
    ):
        raise Mismatch(MIXES_ROWS)
    return tuple(Rows(a.size, a.origins | b.origins) for a, b in zip(first, second, strict=True))


def _align(symbols: Sequence[Symbol]) -> tuple[list[Ids], list[Axis]]:
    """Their ids at one rank, and the rows of a result that is made from all of them."""
    for symbol in symbols:
        if symbol.dtype not in DTYPES:
            raise Mismatch(f"ropekit has no kernel for {symbol.dtype}")
    rank = max(symbol.ndim for symbol in symbols)
    ids = [symbol.ids[(None,) * (rank - symbol.ndim)] for symbol in symbols]
    axes: list[Axis] = [()] * rank
    for symbol in symbols:
        axes = list(map(_merge, axes, [()] * (rank - symbol.ndim) + symbol.axes))
    origins = [origin for axis in axes for rows in axis for origin in rows.origins]
    clash = any(axis and x.shape[dim] > 1 for x in ids for dim, axis in enumerate(axes))
    if clash or len(set(origins)) < len(origins):
        raise Mismatch(MIXES_ROWS)
    return ids, axes


def _compute(operation: str, *operands: Symbol, dtype: torch.dtype | None = None) -> Symbol:
    """An elementwise operation in fp32, if one is named, and the rounding of its result."""
    first, graph = operands[0], operands[0].run.graph
    dtype = dtype or torch.promote_types(first.dtype, operands[-1].dtype)
    if dtype not in DTYPES:
        raise Mismatch(f"ropekit has no kernel for {dtype}")
    sources, axes = _align(operands)
    shape = np.broadcast_shapes(*(each.shape for each in sources))
    ids = graph.add(operation, shape, *sources) if operation else sources[0]
    if dtype in NARROW and operation != "neg":
        ids = graph.add("round", shape, ids, data=dtype)
    result = Symbol(first.run, ids, axes, dtype, first.device)
    result.writable = True
    result.packed = max(operands, key=lambda each: sum(map(len, each.axes))).packed
    return result


def cat(tensors: Sequence[Symbol], dim: int = 0, axis: int | None = None) -> Symbol:
    first, dim = tensors[0], dim if axis is None else axis
    ids, axes = _align(tensors)
    if any(list(map(len, each.axes)) != list(map(len, axes)) for each in tensors):
        raise Mismatch(MIXES_ROWS)
    dtype = first.dtype if all(each.dtype is first.dtype for each in tensors) else torch.float32
    joined = np.concatenate(ids, first._channel_axis(dim))
    result = Symbol(first.run, joined, axes, dtype, first.device)
    result.writable = result.packed = True
    return result


def stack(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def rms_norm(x: Symbol, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Symbol:
    """torch's own, which computes in fp32 and rounds once."""
    if list(normalized_shape) != [x.shape[-1]]:
        raise Mismatch("it averages over more than the last axis")
    dtype = x.dtype
    if autocast_on(x.run):  # whether it widens depends on the device and on torch's version
        kind = x.device.type
        x.run.decide(
            f"{x.run.constant(torch.is_autocast_enabled)}({kind!r})",
            torch.is_autocast_enabled(kind),
        )
        with torch._C._DisableTorchDispatch():
            dtype = torch.rms_norm(torch.empty(0, 8, dtype=dtype, device=x.device), [8]).dtype
    wide = x.float()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = wide * (wide.square().mean(-1, True) + eps).rsqrt()
    result: Symbol = (y if weight is None else y * weight.float()).to(dtype)
    result.packed = x.device.type == "cuda" or x.packed
    return result
