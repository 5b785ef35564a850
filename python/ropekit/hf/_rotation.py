"""Recognises what a model's rotation function does, and runs it with any held-back norm."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit import Norm, _native, rope
from ropekit._arguments import Pairing, Rounding
from ropekit._table import Table
from ropekit._torch.arguments import ACROSS_HEADS, NO_NORM
from ropekit.hf import _probe
from ropekit.hf._pending import Pending, force
from ropekit.hf._probe import Mismatch
from ropekit.hf._tables import Columns, table_for

_PAIRINGS = ("half", "interleaved", "interleaved_to_half", "half_to_interleaved")
_NO_NORM = None, 0.0, NO_NORM


def _join(weight: Any, eps: float, form: int) -> Norm | None:
    if form == NO_NORM:
        return None
    return Norm(weight, eps, **{name: bool(form & bit) for name, bit in _native.NORM_FLAGS.items()})


class Plan(NamedTuple):
    """The call of ropekit that equals the function, for one kind of input."""

    heads_first: bool  # [batch, heads, tokens, width]
    columns: Columns
    dtype: torch.dtype  # of the result: under autocast an fp32 table may widen it
    pairing: Pairing
    offset: int
    rounding: Rounding
    inverse: bool

    def operand(self, value: Any) -> tuple[Tensor, tuple[Any, ...]]:
        """The tensor as [..., tokens, heads, width], and its norm's weight, eps and form."""
        x, swapped, norm = value, False, _NO_NORM
        if type(value) is Pending:
            swapped, step = value.swapped, value.norm
            if step is not None:
                misplaced = value.across_heads and swapped != self.heads_first
                if misplaced or step.dtype is not self.dtype:
                    value.normalise()
                else:
                    form = step.form | ACROSS_HEADS if value.across_heads else step.form
                    norm = step.weight, step.eps, form  # type: ignore[assignment]
            x = value.x
        if swapped != self.heads_first:
            x = x.transpose(-3, -2)
        return x if x.dtype is self.dtype else x.to(self.dtype), norm

    def run(self, q: Any, k: Any, table: Table) -> Any:
        heads_first, _, _, pairing, offset, rounding, inverse = self
        q, q_norm = self.operand(q)
        k, k_norm = (None, _NO_NORM) if k is None else self.operand(k)
        result: Any = rope(
            q,
            k,
            table,
            None,
            _join(*q_norm),
            _join(*k_norm),
            pairing,
            offset,
            rounding,
            inverse=inverse,
        )
        if k is None:
            return result[0].transpose(-3, -2) if heads_first else result[0]
        return (result[0].transpose(-3, -2), result[1].transpose(-3, -2)) if heads_first else result


class Kind(NamedTuple):
    """All that a plan depends on."""

    dtype: torch.dtype
    rank: int
    width: int
    table_dtype: torch.dtype
    table_rank: int
    table_width: int


def _candidates(kind: Kind, heads_first: bool, dtype: torch.dtype) -> Iterator[Plan]:
    head_axis = None if kind.table_rank < kind.rank else -3 if heads_first else -2
    half = kind.table_width // 2
    layouts: list[tuple[slice, slice | None, int]] = [(slice(None), None, kind.table_width)]
    if kind.table_width % 2 == 0 and not kind.table_dtype.is_complex:
        layouts += [
            (slice(half), None, half),
            (slice(half), slice(half, None), half),
            (slice(0, None, 2), slice(1, None, 2), half),
        ]
    for used, twin, pairs in layouts:
        if 2 * pairs > kind.width:
            continue
        offsets = sorted({0, kind.width - 2 * pairs})
        roundings = ["fp32"] if dtype == torch.float32 else ["stepwise", "fp32"]
        for inverse, *rest in itertools.product((False, True), _PAIRINGS, offsets, roundings):
            yield Plan(heads_first, Columns(used, twin, head_axis), dtype, *rest, inverse)  # type: ignore[call-arg, arg-type]


class Site:
    """One call of a rotation function in a model's forward. Calling the site replaces it.

    `invoke(function, q, k, cos, sin)` makes the original call. k is None for a function of one
    tensor, and sin is None where cos stands for a complex table.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        invoke: Callable[..., Any],
        paired: bool,
        complex_: bool,
    ) -> None:
        self.name, self.function, self.invoke, self.paired = name, function, invoke, paired
        self.plans: dict[Hashable, Plan | None] = {}
        self.fallbacks: set[str] = set()
        table_dtype = torch.complex64 if complex_ else torch.float32
        for (rank, table_rank), table_width in itertools.product(
            [(4, 3), (3, 2), (4, 2), (4, 4)], [16, 8]
        ):
            with contextlib.suppress(Mismatch):
                plan = self._match(
                    Kind(torch.float32, rank, 16, table_dtype, table_rank, table_width)
                )
                self.description = plan.pairing.replace("_", " ") + " pairs"
                return
        raise Mismatch("it matches none of ropekit's rotations")

    def _match(self, kind: Kind) -> Plan:
        if (
            kind.dtype in _probe.DTYPES
            and kind.rank in (3, 4)
            and 2 <= kind.table_rank <= kind.rank
        ):
            with _probe.isolated():
                for heads_first in (True, False):
                    with contextlib.suppress(Mismatch):
                        return self._match_layout(kind, heads_first)
        raise Mismatch("it matches none of ropekit's rotations")

    def _match_layout(self, kind: Kind, heads_first: bool) -> Plan:
        def shape(heads: int, width: int) -> Sequence[int]:
            return ((2, heads, 5, width) if heads_first else (2, 5, heads, width))[-kind.rank :]

        q = _probe.noise(shape(3, kind.width), kind.dtype, 0).requires_grad_()
        k = _probe.noise(shape(3, kind.width), kind.dtype, 1).requires_grad_()
        inputs = [q, k] if self.paired else [q]
        table_shape = (2, 5, kind.table_width)[-kind.table_rank :]
        if kind.table_rank == kind.rank:
            table_shape = tuple(shape(1, kind.table_width))

        tried: dict[str, tuple[Any, ...]] = {}

        def theirs(columns: Columns) -> tuple[Any, ...]:
            """The tables and the results. Unless columns are twins, all are independent."""
            key = repr(columns.twin)
            if key not in tried:
                cos, sin = (_probe.noise(table_shape, torch.float32, seed) for seed in (2, 3))
                if columns.twin is not None:
                    cos[..., columns.twin] = cos[..., columns.used]
                    sin[..., columns.twin] = sin[..., columns.used]
                tables: Any = torch.complex(cos, sin), None
                if not kind.table_dtype.is_complex:
                    tables = cos.to(kind.table_dtype), sin.to(kind.table_dtype)
                try:
                    result = self.invoke(self.function, q, k, *tables)
                except Exception:  # it wants another layout
                    result = None
                tried[key] = *tables, result if self.paired else (result,)
            return tried[key]

        results = theirs(Columns(slice(None), None, None))[2]
        if type(results) is not tuple or [type(y) for y in results] != [Tensor] * len(inputs):
            raise Mismatch
        if results[0].dtype not in (kind.dtype, torch.float32):
            raise Mismatch
        for plan in _candidates(kind, heads_first, results[0].dtype):
            cos, sin, results = theirs(plan.columns)
            table = plan.columns.take(cos, sin)
            with torch.no_grad():
                ours = _probe.run_theirs(plan.run, q, k, table)
            if all(_probe.agree(*pair, plan.dtype) for pair in zip(ours, results, strict=False)):
                ours = plan.run(q, k, table)[: len(inputs)]
                if _probe.same_gradients(ours, results, inputs, kind.dtype):
                    return plan
        raise Mismatch

    def _try(self, kind: Kind, device: torch.device) -> Plan | None:
        try:
            if not _probe.supported(device):
                raise Mismatch("this build has no kernel for the device")
            return self._match(kind)
        except Mismatch as mismatch:
            self._note(f"on {kind.dtype} with a {kind.table_dtype} table on {device}, {mismatch}")
            return None

    def _note(self, reason: str) -> None:
        self.fallbacks.add(f"{self.name}: {reason}")

    def _plan(self, q: Any, k: Any, cos: Any, sin: Any) -> Plan | None:
        x, dtype = _peek(q)
        if type(x) is not Tensor or type(cos) is not Tensor:
            return None
        shape, table_shape = x.shape, cos.shape
        if self.paired:
            other, other_dtype = _peek(k)
            if (
                type(other) is not Tensor
                or other_dtype is not dtype
                or other.shape[-1] != shape[-1]
            ):
                return None
        if sin is not None and type(sin) is not Tensor:
            return None
        if cos.requires_grad or (sin is not None and sin.requires_grad):
            self._note("its table needs a gradient")
            return None
        key = dtype, len(shape), shape[-1], cos.dtype, len(table_shape), table_shape[-1], x.device
        try:
            return self.plans[key]
        except KeyError:
            plan = self.plans[key] = self._try(Kind(*key[:-1]), x.device)
            return plan

    def __call__(self, function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
        plan = self._plan(q, k, cos, sin) if function is self.function else None
        if plan is not None:
            table = table_for(plan.columns, cos, sin)
            if table is None:
                self._note("the two channels of a pair have different angles")
            else:
                try:
                    return plan.run(q, k, table)
                except (ValueError, TypeError):
                    self._note("its tensors do not have one table row for each token")
        return self.invoke(function, force(q), force(k), cos, sin)


def _peek(value: Any) -> tuple[Any, Any]:
    """The tensor behind a value, and the dtype that the value has."""
    if type(value) is not Pending:
        return value, getattr(value, "dtype", None)
    return value.x, value.x.dtype if value.norm is None else value.norm.dtype
