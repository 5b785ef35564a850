"""Compares a formula with ropekit's rotations."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from ropekit.hf._proof.guards import Mismatch, Trace
from ropekit.hf._proof.norms import check_tensors, has_layout
from ropekit.hf._proof.symbols import DTYPES, Symbol
from ropekit.hf._proof.terms import Ids, Term
from ropekit.hf._tables import Columns, Layout

_NO = "it matches none of ropekit's rotations"
_PAIRINGS = "half", "interleaved", "interleaved_to_half", "half_to_interleaved"


@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Turn:
    """How one tensor is rotated. Two with the same turn and table can share a call."""

    options: tuple[Any, ...]  # those of `RopeOptions` that follow the norms'
    dtype: torch.dtype  # of the result: under autocast an fp32 table may widen it
    # The tensor's axes as [batch, tokens, heads, width], once it has been given four.
    order: tuple[int, ...]
    packed: bool


class RotationForm(NamedTuple):
    """For each result: the indices of its x, cos and sin among a guard's tensors, and their use."""

    results: tuple[tuple[int, int, int, Turn, Layout], ...]
    is_tuple: bool

    def __str__(self) -> str:
        return f"{self.results[0][3].options[1]} pairs".replace("_", " ")


@functools.cache
def _interned(value: Any, kind: type) -> Any:
    """Makes equal values one object, which is the quickest to compare."""
    return value


def _signed(term: Term, trace: Trace) -> tuple[int, torch.dtype | None, Term]:
    """The sign and the rounding around a term, which commute, and the term without them."""
    sign, rounded = 1, None
    while term.operation == "neg" or (term.operation == "round" and rounded in (None, term.data)):
        sign, rounded = (-sign, rounded) if term.operation == "neg" else (sign, term.data)
        term = term.operands[0]
    if term.operation == "input" and trace.inputs[term.data].dtype is rounded:
        rounded = None
    return sign, rounded, term


class _Products(NamedTuple):
    """Each channel of a result is the sum of two products: `sign * x[channel] * table[column]`.

    The arrays are [2, width]. A channel that is only copied has the sign 0.
    """

    sign: Ids
    channel: Ids
    table: Ids
    column: Ids
    roundings: set[tuple[Any, ...]]  # of the table, the product and the sum


def _products(trace: Trace, result: Symbol, x: int) -> _Products:
    signs, channels, tables, columns = np.zeros((4, 2, result.ids.size), np.int64)
    roundings = set()
    for places, term in trace.graph.terms(result.ids):
        sign, of_sum, term = _signed(term, trace)
        if term.operation == "input":
            if (sign, of_sum, term.data) != (1, None, x) or not np.array_equal(term.at, places):
                raise Mismatch(_NO)
            continue
        if term.operation != "add":
            raise Mismatch(_NO)
        for side, operand in enumerate(term.operands):
            inner, of_product, product = _signed(operand, trace)
            factors = [_signed(each, trace) for each in product.operands]
            if product.operation != "mul" or any(each[2].operation != "input" for each in factors):
                raise Mismatch(_NO)
            value, table = sorted(factors, key=lambda each: each[2].data != x)
            if value[2].data != x or table[2].data == x or value[1] is not None:
                raise Mismatch(_NO)
            signs[side, places] = sign * inner * value[0] * table[0]
            channels[side, places] = value[2].at
            tables[side, places], columns[side, places] = table[2].data, table[2].at
            roundings.add(
                (table[1] or trace.inputs[table[2].data].dtype, table[1], of_product, of_sum)
            )
    return _Products(signs, channels, tables, columns, roundings)


def _columns(trace: Trace, index: int, places: Ids, axes: list[frozenset[Any]]) -> Columns:
    """The view of an input that has these places for columns, and these axes for rows."""
    where = np.array(np.unravel_index(places, trace.inputs[index].channels))
    step = where[:, min(1, len(places) - 1)] - where[:, 0]
    if (step < 0).any() or (where != where[:, :1] + step[:, None] * np.arange(len(places))).any():
        raise Mismatch("its table's columns are not evenly spaced")
    batch, tokens = (dict(origins).get(index) for origins in axes)
    return Columns(batch, tokens, len(places), tuple(where[:, 0].tolist()), tuple(step.tolist()))


def _order(result: Symbol, cos: int, sin: int) -> tuple[tuple[int, ...], list[frozenset[Any]]]:
    """Which axes serve as batch, tokens and heads, and the inputs' axes along the first two."""
    origins = [axis[0].origins if axis else frozenset() for axis in result.axes[:-1]]
    origins += [frozenset()] * (3 - len(origins))
    varies = [{cos, sin} & dict(each).keys() for each in origins]
    if len(origins) == 3 and all(each in (set(), {cos, sin}) for each in varies):
        # Axes of length 1 could play any part, so the usual layouts come first.
        usual = [(0, 2, 1), (0, 1, 2)] if result.ndim == 4 else [(0, 1, 2), (2, 0, 1)]
        for batch, tokens, heads in *usual, *itertools.permutations(range(3)):
            if not varies[heads] and (varies[tokens] or not origins[tokens]):
                return (batch, tokens, heads, 3), [origins[batch], origins[tokens]]
    raise Mismatch("its tensors do not have one table row for each token")


def _match(trace: Trace, result: Symbol, x: int) -> tuple[int, int, int, Turn, Layout]:
    products = _products(trace, result, x)
    rotated = np.flatnonzero(products.sign[0])
    pairs = len(rotated) // 2
    if not pairs or len(products.roundings) != 1 or rotated[-1] - rotated[0] != 2 * pairs - 1:
        raise Mismatch(_NO)
    members = {"half": rotated.reshape(2, -1), "interleaved": rotated.reshape(-1, 2).T}

    def factor(output: Ids, channel: Ids) -> tuple[int, int, Ids] | None:
        """The sign, the table and the columns by which `channel` enters `output`."""
        side = (products.channel[1, output] == channel).astype(np.int64)
        sign, table = products.sign[side, output], products.table[side, output]
        uniform = (sign == sign[0]).all() and (table == table[0]).all()
        if uniform and np.array_equal(products.channel[side, output], channel):
            return int(sign[0]), int(table[0]), products.column[side, output]
        return None

    for pairing in _PAIRINGS:
        (a, b), (first, second) = (members[pairing.split("_to_")[end]] for end in (0, -1))
        c, c_twin, s, s_twin = (
            factor(first, a),
            factor(second, b),
            factor(second, a),
            factor(first, b),
        )
        if c and c_twin and s and s_twin and (c[:2], c[0], s[1]) == (c_twin[:2], 1, s_twin[1]):
            break
    else:
        raise Mismatch(_NO)
    # Where both outputs read one column, they must differ in its sign. Elsewhere the table may.
    negated = s[0] == s_twin[0]
    if negated and (trace.trial or np.array_equal(s[2], s_twin[2])):
        raise Mismatch(_NO)

    dtype, narrow = result.dtype, trace.inputs[x].dtype
    table_dtype, cast, of_product, of_sum = products.roundings.pop()
    stepwise = of_product is not None
    if (
        dtype not in (narrow, torch.float32)
        or (of_sum or torch.float32) is not dtype
        or (stepwise and not of_product is table_dtype is dtype)
    ):
        raise Mismatch("it is a rotation, but rounds in a way that ropekit does not")
    if "_to_" in pairing and result.ids.size > 1024:
        raise Mismatch("its heads are too wide for a pairing that moves channels")
    check_tensors(trace, (x, c[1], s[1]))

    order, axes = _order(result, c[1], s[1])
    cos, cos_twin, sin, sin_twin = (
        _columns(trace, *each[1:], axes) for each in (c, c_twin, s, s_twin)
    )
    layout = Layout(cos, sin, cos_twin, sin_twin, negated, None if stepwise else cast)
    options = None, pairing, int(rotated[0]), "stepwise" if stepwise else "fp32", "error", s[0] < 0
    turn = Turn(options, dtype, order, result.packed)
    return x, c[1], s[1], _interned(turn, Turn), _interned(layout, Layout)


def _match_any(trace: Trace, result: Any) -> tuple[int, int, int, Turn, Layout]:
    failure = Mismatch(_NO)
    if (
        type(result) is Symbol
        and result.dtype in DTYPES
        and result.ids.size == result.ids.shape[-1]
    ):
        for index, source in enumerate(trace.inputs):
            if source.dtype in DTYPES and has_layout(trace, result, index):
                try:
                    return _match(trace, result, index)
                except Mismatch as mismatch:
                    failure = failure if str(mismatch) == _NO else mismatch
    raise failure


def match_rotation(trace: Trace, result: Any) -> RotationForm:
    is_tuple = type(result) is tuple and len(result) > 0
    results = tuple(_match_any(trace, each) for each in (result if is_tuple else [result]))
    return RotationForm(results, is_tuple)
