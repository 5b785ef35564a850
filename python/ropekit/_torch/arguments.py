"""A call's arguments one by one, tensors first, as autograd and the operators' schemas need them.

The fields have the names and the order of the schemas. The native module reads them by name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ropekit import _native
from ropekit._arguments import Cache, Norm, Positions
from ropekit._table import Table, dtype_spelling

Maybe: TypeAlias = Tensor | None

# A norm's form is the C API's flags, or NO_NORM.
NO_NORM = -1
ACROSS_HEADS = _native.NORM_FLAGS["across_heads"]
_FLAGS = tuple(_native.NORM_FLAGS.items())


class RopeTensors(NamedTuple):
    q: Any
    k: Any
    q_weight: Any
    k_weight: Any
    cos: Any
    sin: Any
    ids: Any
    starts: Any
    cu_seqlens: Any


class RopeOptions(NamedTuple):
    q_eps: float
    q_form: int
    k_eps: float
    k_form: int
    axis_map: Sequence[int] | None
    pairing: str
    offset: int
    rounding: str
    bad_position: str
    inverse: bool


class AppendTensors(NamedTuple):
    v: Any
    v_weight: Any
    k_cache: Any
    v_cache: Any
    slots: Any
    k_scale: Any
    v_scale: Any


class AppendOptions(NamedTuple):
    v_eps: float
    v_form: int
    layout: str


class Serving(NamedTuple):
    """What `rope_append`'s operator lacks. A number stands in place of its tensor."""

    q_scale: Any = None
    start: int | None = None
    q_number: float | None = None
    k_number: float | None = None
    v_number: float | None = None
    cache_dtype: str | None = None
    padding_slot: int | None = None
    padded: bool = False


class NormTensors(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    gate: Any = None


class NormOptions(NamedTuple):
    eps: float
    divide: bool
    round_before_weight: bool
    unit_offset: bool
    gate_first: bool = False
    group_size: int | None = None


def flag(name: str, value: object) -> bool:
    if value is False:
        return False
    # A string is always true, so an option passed one place off would go unnoticed.
    if isinstance(value, str):
        raise TypeError(f"{name} must be True or False, got str")
    return bool(value)


def _expect(name: str, value: object, kind: str, attribute: str) -> None:
    if not hasattr(value, attribute):
        raise TypeError(f"{name} must be a ropekit.{kind}, got {type(value).__name__}")


def split_norm(name: str, norm: Norm | None) -> tuple[Maybe, float, int]:
    if norm is None:
        return None, 0.0, NO_NORM
    _expect(name, norm, "Norm", "eps")
    form = 0
    for field, bit in _FLAGS:
        value = getattr(norm, field)
        if value is not False and flag(field, value):
            form |= bit
    return norm.weight, float(norm.eps), form


def _split_rotation(
    q: Tensor, k: Maybe, table: Table | None, positions: Any, options: dict[str, Any]
) -> tuple[RopeTensors, RopeOptions, int | None]:
    """The last is a start that was given as a number."""
    if table is not None:
        _expect("table", table, "Table", "cos")
    q_weight, q_eps, q_form = split_norm("q_norm", options["q_norm"])
    k_weight, k_eps, k_form = split_norm("k_norm", options["k_norm"])
    indices, axis_map, start = (positions, None, None), None, None
    if isinstance(positions, Positions):
        starts, start = _split_number(positions.starts, (int, torch.SymInt))
        indices = positions.ids, starts, positions.cu_seqlens
        axis_map = None if positions.axis_map is None else list(positions.axis_map)
    cos, sin = (None, None) if table is None else (table.cos, table.sin)
    rotation = RopeOptions(
        q_eps, q_form, k_eps, k_form, axis_map, options["pairing"], options["offset"],
        options["rounding"], options["bad_position"], flag("inverse", options["inverse"]),
    )  # fmt: skip
    return RopeTensors(q, k, q_weight, k_weight, cos, sin, *indices), rotation, start


def _split_number(value: Any, kinds: tuple[type, ...] = (int, float)) -> tuple[Any, Any]:
    return (None, value) if isinstance(value, kinds) else (value, None)


def with_start(tensors: RopeTensors, start: int | None) -> RopeTensors:
    if start is None:
        return tensors
    return tensors._replace(
        starts=torch.full((), start, dtype=torch.int64, device=tensors.q.device)
    )


def split_rope(
    q: Tensor, k: Maybe, table: Table, positions: Any, options: dict[str, Any]
) -> tuple[RopeTensors, RopeOptions]:
    """`options` are the public function's, by name."""
    _expect("table", table, "Table", "cos")
    tensors, rotation, start = _split_rotation(q, k, table, positions, options)
    return with_start(tensors, start), rotation


def split_append(
    q: Tensor,
    k: Maybe,
    v: Maybe,
    table: Table | None,
    positions: Any,
    cache: Cache,
    options: dict[str, Any],
) -> tuple[RopeTensors, RopeOptions, AppendTensors, AppendOptions, Serving]:
    tensors, rotation, start = _split_rotation(q, k, table, positions, options)
    _expect("cache", cache, "Cache", "slots")
    weight, eps, form = split_norm("v_norm", options["v_norm"])
    q_scale, q_number = _split_number(options["q_scale"])
    k_scale, k_number = _split_number(cache.k_scale)
    v_scale, v_number = _split_number(cache.v_scale)
    dtype = None if cache.dtype is None else dtype_spelling(cache.dtype)
    appended = AppendTensors(v, weight, cache.k, cache.v, cache.slots, k_scale, v_scale)
    serving = Serving(
        q_scale, start, q_number, k_number, v_number, dtype, cache.padding_slot,
        flag("cache.padded", cache.padded),
    )  # fmt: skip
    return tensors, rotation, appended, AppendOptions(eps, form, cache.layout), serving
