"""The lazy values that ropekit computes: adds, norms and rotations, and how they share a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor

from ropekit._native import NORM_FLAGS
from ropekit._table import Table
from ropekit.hf._calls import DENSE, NO_NORM, NO_OPERAND, Norm, Operand, rms_norm, rope
from ropekit.hf._lazy import (
    LAZY,
    SAME,
    SWAPPED,
    Held,
    Lazy,
    Permuted,
    compose,
    current,
    force,
    permute,
    quiet,
)

if TYPE_CHECKING:
    from ropekit.hf._proof.norms import NormForm
    from ropekit.hf._proof.rotations import Turn
    from ropekit.hf._sites import Add
    from ropekit.hf._tables import Shared


class Sum(Lazy):
    __slots__ = ()
    site: Add

    def compute(self) -> Tensor:
        self.site.apart()
        return self.source[0] + self.source[1]  # type: ignore[no-any-return]


def add(held: Held, site: Add, x: Any, y: Any) -> Any:
    """`x + y`, which a norm may take in."""
    x, y = x.get() if type(x) in LAZY else x, y.get() if type(y) in LAZY else y
    if type(x) is Tensor and type(y) is Tensor and held is current():
        shape, dtype = x.shape, x.dtype
        # With unlike strides the results might not be laid out as torch's, and a view would fail.
        if (dtype is y.dtype and shape == y.shape) and (
            (x.is_contiguous() and y.is_contiguous()) or x.stride() == y.stride()
        ):
            lazy = Sum()
            lazy.source, lazy.site, lazy.value = (x, y), site, None
            lazy.shape, lazy.dtype, lazy.device = shape, dtype, x.device
            held.append(ref(lazy))
            return lazy
    site.apart()
    return x + y


def finish(value: Any) -> Any:
    """What a function returns to a caller that takes no lazy values."""
    if type(value) is Sum and value.site.fused:
        value.site.fall_back("a hook, a checkpoint or its caller kept it apart")
    return force(value)


def normalise(form: NormForm, x: Any, weight: Any, gate: Any = None) -> Tensor:
    if type(x) is Sum and x.dtype is form.dtype and not form.is_special:
        residual, update = x.source
        result, total = rms_norm(form.options, update, residual, weight, None)
        x.site.fused = True
        x.become(total)
        if (held := current()) and held[-1]() is x:
            held.pop()
    else:
        x = x.get() if type(x) in LAZY else x
        x = x if x.dtype is form.dtype else x.to(form.dtype)
        gate = None if gate is None else force(gate).to(form.dtype)
        result = rms_norm(form.options, x, None, weight, gate)
    return result.contiguous() if form.packed else result  # type: ignore[no-any-return]


class Normed(Lazy):
    __slots__ = ()

    def __init__(self, form: NormForm, x: Any, weight: Any) -> None:
        self.source, self.form, self.value = x, form, None
        self.norm: Norm = weight, form.options.eps, form.flags
        self.shape, self.dtype, self.device = x.shape, form.dtype, x.device

    def compute(self) -> Tensor:
        return normalise(self.form, self.source, self.norm[0])

    def reshaped(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        x = self.source
        if type(x) is Tensor and not keywords and torch.dtype not in map(type, arguments):
            new = x.unflatten(*arguments) if method == "unflatten" else x.reshape(*arguments)
            if new.shape[-1:] == x.shape[-1:] or new.shape[:-2] == x.shape[:-1]:
                return Reshaped(self, new)
        return super().reshaped(method, arguments, keywords)


class Reshaped(Lazy):
    """A norm's result in the shape of `raw`, which is its input in that shape."""

    __slots__ = ()

    def __init__(self, source: Normed, raw: Tensor) -> None:
        self.source, self.value = source, None
        self.raw: Any = raw
        self.shape, self.dtype, self.device = raw.shape, source.dtype, source.device
        current().append(ref(self))

    def compute(self) -> Tensor:
        self.raw = None
        return self.source.get().reshape(self.shape)  # type: ignore[no-any-return]


class Joined(Lazy):
    """Norms' results, one after the other along the tokens."""

    __slots__ = ()

    def compute(self) -> Tensor:
        return torch.cat([part.get() for part in self.source], 1)


def join(held: Held, callee: Any, parts: Sequence[Any], dim: Any) -> Any:
    """`torch.cat(parts, dim)`."""
    first = parts[0]
    if (
        callee is torch._C._VariableFunctions.cat
        and dim == 1
        and all(
            type(part) is Normed
            and type(part.source) is Tensor
            and len(part.shape) == 4
            and (part.dtype, part.device) == (first.dtype, first.device)
            and (part.shape[0], part.shape[2:]) == (first.shape[0], first.shape[2:])
            for part in parts
        )
    ):
        lazy, tokens = Joined(), sum(part.shape[1] for part in parts)
        lazy.source, lazy.value, lazy.dtype, lazy.device = parts, None, first.dtype, first.device
        lazy.shape = torch.Size((first.shape[0], tokens, *first.shape[2:]))
        held.append(ref(lazy))
        return lazy
    return quiet(held, callee)(list(map(force, parts)), dim=dim)


class Rotated(Lazy):
    """`norm` comes after the rotation."""

    __slots__ = ()

    def __init__(self, x: Any, turn: Turn, shared: Shared, norm: Norm = NO_NORM) -> None:
        source = x
        while type(source) is Permuted or type(source) is Normed:
            source = source.source
        if type(source) is Rotated:
            source.get()  # two rotations in one call must not depend on each other
        self.source, self.turn, self.shared, self.norm, self.value = x, turn, shared, norm, None
        self.shape, self.dtype, self.device = x.shape, turn.dtype, x.device
        self.stored = False  # whether the pass has written it to a cache

    def partner(self) -> Rotated | None:
        """Another rotation that is waiting, and fits in the same call."""
        batch, rank = self.turn.order[0], len(self.shape)
        for each in reversed(current()):
            other = each()
            if (
                type(other) is Rotated
                and other is not self
                and not other.stored
                and other.shared is self.shared
                and other.turn is self.turn
                and len(other.shape) == rank
                and (batch >= rank - 1 or other.shape[batch] == self.shape[batch])
            ):
                return other
        return None

    def operand(self, value: Any) -> Operand:
        """The tensor behind `value` as [batch, tokens, heads, width], and its norm."""
        order, dtype, norm = self.turn.order, self.dtype, self.norm
        if type(value) is Permuted and value.axes == order == SWAPPED and value.dtype is dtype:
            source = value.source  # the usual case, without the loop below
            if type(source) is Tensor:
                return source, norm
            if (
                type(source) is Normed
                and norm is NO_NORM
                and type(x := source.source) is Tensor
                and x.dtype is dtype
            ):
                return x, source.norm
        rank = len(self.shape)
        axes = SAME[:rank]
        while type(value) in LAZY:
            kind = type(value)
            if value.value is not None:
                value = value.value
            elif kind is Permuted and len(value.source.shape) == rank:
                axes, value = compose(value.axes, axes), value.source
            elif norm is not NO_NORM or value.dtype is not dtype:
                value = value.get()
            elif kind is Normed:
                norm, value = value.norm, value.source
            elif (
                kind is Reshaped
                and value.source.value is None
                and (
                    not (across := value.shape[-1] != value.source.shape[-1])
                    or (order[2] < rank - 1 and axes[order[2]] == rank - 2)
                )
            ):
                (weight, eps, flags), value = value.source.norm, value.raw
                norm = weight, eps, flags | NORM_FLAGS["across_heads"] * across
            else:
                value = value.get()
        if rank < 4:
            value, axes = value.permute(axes)[(..., *[None] * (4 - rank), slice(None))], SAME
        x = permute(value, compose(axes, order))
        return x if x.dtype is dtype else x.to(dtype), norm

    def laid_out(self, result: Tensor) -> Tensor:
        order = self.turn.order
        if order == SWAPPED:
            result = result.transpose(1, 2)
        elif order != SAME:
            result = result.permute(*map(order.index, SAME))
        result = result if len(self.shape) == 4 else result.view(self.shape)
        return result.contiguous() if self.turn.packed else result

    def pieces(self) -> Sequence[Any]:
        x = self.source
        joined = type(x) is Joined and self.turn.order == SAME
        return x.source if joined and self.shared.layout.cos.tokens is not None else (x,)

    def rotate_pieces(self, table: Table, slots: Tensor) -> Tensor:
        """Each piece has its own norm, and its own rows of the table."""
        pieces, turn = self.pieces(), self.turn.options
        lengths = [piece.shape[1] for piece in pieces]
        tables = map(Table, table.cos.split(lengths, -2), table.sin.split(lengths, -2))
        if torch.is_grad_enabled():
            operands = zip(map(self.operand, pieces), tables, strict=True)
            return torch.cat([rope(x, NO_OPERAND, rows, turn)[0] for x, rows in operands], 1)
        # Only the append writes to a given place, which saves the cat. The piece goes in as its k,
        # with a q and a v of no heads.
        result = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        storage = result.transpose(1, 2)
        for piece, rows, places in zip(pieces, tables, slots.split(lengths), strict=True):
            x, norm = self.operand(piece)
            none, cache = x[:, :, :0], (storage, storage[:, :0], places, DENSE)
            rope((none, NO_NORM), (x, norm), rows, turn, none, *cache)
        return result

    def compute(self) -> Tensor:
        other, table = self.partner(), self.shared.table()
        if type(self.source) is Joined and len(self.pieces()) > 1:
            slots = torch.arange(self.shape[1], device=self.device)
            if other is not None and len(other.pieces()) > 1:
                other.become(other.rotate_pieces(table, slots))
            return self.rotate_pieces(table, slots)
        second = NO_OPERAND if other is None else other.operand(other.source)
        q, k = rope(self.operand(self.source), second, table, self.turn.options)
        if other is not None:
            other.become(other.laid_out(k))
        return self.laid_out(q)
