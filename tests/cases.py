"""Describes a call by a few values, and builds its arguments from them as NumPy views.

A failing test prints its case as Python. Paste that into `tests.checks.check` to run it again.
"""

import dataclasses
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ropekit as rk
from testing.arrays import FP8, FP32
from tests.memory import MARGIN, pack, place

TABLE_ROWS = 509


class Described:
    def changes(self):
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def __repr__(self):
        changes = ", ".join(f"{name}={value!r}" for name, value in self.changes().items())
        return f"{type(self).__name__}({changes})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def make_values(rng, shape, dtype, kind="normal"):
    """Random values. `kind` is one of:

    normal: a normal distribution.
    special: some rows hold zeros, subnormals, the largest values, infinities or NaN.
    scaled: each row has its own exponent, from the dtype's whole range.
    spread: so has each element, below its row's.
    """
    values = rng.standard_normal(shape, FP32)
    info, rows = ml_dtypes.finfo(np.dtype(dtype)), (*shape[:-1], 1)
    lowest = info.minexp - info.nmant
    with np.errstate(all="ignore"):
        if kind in ("scaled", "spread"):
            exponents = rng.integers(lowest, info.maxexp, rows, np.int32)
            if kind == "spread":
                exponents = rng.integers(lowest, exponents + 1, shape, np.int32)
            values = np.ldexp(values, exponents)
        elif kind == "special":
            edges = [0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan]
            edges = np.array([float(edge) for edge in edges], FP32)
            chosen = edges[rng.integers(0, rng.integers(1, len(edges) + 1, rows), shape)]
            share = rng.choice([0, 0.02, 0.3, 1], rows)
            values = np.where(rng.random(shape, FP32) < share, np.copysign(chosen, values), values)
        return values.astype(dtype)


@dataclass(frozen=True, repr=False)
class Form(Described):
    """A norm. `weight` is "shared", "per_head", "flat" or None; no dtype means the tensor's."""

    weight: str | None = "shared"
    dtype: str | None = None
    layout: str = "dense"
    eps: float = 1e-6
    divide: bool = False
    round_before_weight: bool = False
    unit_offset: bool = False
    across_heads: bool = False
    after_rotation: bool = False

    def build(self, rng, heads, width, case):
        weight = None
        if self.weight:
            shapes = {"shared": (width,), "per_head": (heads, width), "flat": (heads * width,)}
            kind = "special" if case.values == "special" else "normal"
            weight = make_values(rng, shapes[self.weight], self.dtype or case.dtype, kind)
            weight = place(weight, self.layout, case.margin)
        return rk.Norm(
            weight,
            self.eps,
            divide=self.divide,
            round_before_weight=self.round_before_weight,
            unit_offset=self.unit_offset and weight is not None,
            across_heads=self.across_heads,
            after_rotation=self.after_rotation,
        )


@dataclass(frozen=True, repr=False)
class Case(Described):
    dtype: str = "bfloat16"
    values: str = "normal"
    layout: str = "dense"
    inplace: bool = False
    backward: bool = False
    library: str = "torch"
    margin: int = MARGIN
    seed: int = 0


@dataclass(frozen=True, repr=False)
class Rows(Case):
    """A call of `rms_norm`, or of its backward function."""

    shape: tuple[int, ...] = (3, 128)
    form: Form = Form()
    residual: str | None = None  # its layout
    gate: str | None = None  # likewise
    gate_first: bool = False
    group_size: int | None = None

    def build(self):
        rng = np.random.default_rng(self.seed)

        def tensor(layout, kind=self.values):
            return layout and place(
                make_values(rng, self.shape, self.dtype, kind), layout, self.margin
            )

        norm = self.form.build(rng, 1, self.shape[-1], self)
        arguments = {"x": tensor(self.layout), "weight": norm.weight, "eps": norm.eps}
        arguments["unit_offset"] = norm.unit_offset
        if self.gate or self.group_size:
            arguments |= {"gate": tensor(self.gate), "gate_first": self.gate_first}
            arguments["group_size"] = self.group_size
        if self.backward:
            return arguments | {
                "upstream": tensor(self.layout, "normal"),
                "upstream_sum": tensor(self.residual, "normal"),
            }
        return arguments | {
            "residual": tensor(self.residual),
            "divide": norm.divide,
            "round_before_weight": norm.round_before_weight,
        }


@dataclass(frozen=True, repr=False)
class Pass(Case):
    """A call of `rope`, of its backward function or, with a `cache` layout, of `rope_append`."""

    batch: int | None = None
    tokens: int = 3
    heads: int = 4
    kv_heads: int | None = 2
    width: int = 128
    k_width: int | None = None
    v_width: int | None = None
    k_layout: str | None = None
    rotated: int | None = None
    offset: int = 0
    pairing: str = "half"
    rounding: str = "fp32"
    inverse: bool = False
    q_norm: Form | None = None
    k_norm: Form | None = None
    v_norm: Form | None = None
    table_dtype: str = "float32"
    table_layout: str = "dense"
    # ids, shared_ids, rows, shared_rows, starts, one_start, packed, packed_starts, sections or axes
    positions: str = "ids"
    index_dtype: str = "int64"
    index_layout: str = "dense"
    # None; "keep" and "error" put some ids outside the table; "padding" gives those the slot -1;
    # "slots" puts some slots outside the cache.
    faults: str | None = None
    cache: str | None = None  # paged, head_major, dense, or dense_by_position
    cache_layout: str = "dense"
    block_size: int = 16
    fp8: str | None = None  # the scales: "one" or "per_head"

    @property
    def token_shape(self):
        return (self.tokens,) if self.batch is None else (self.batch, self.tokens)

    @property
    def sequences(self):
        return 1 if self.batch is None else self.batch

    def build(self):
        rng = np.random.default_rng(self.seed)
        shapes = {"q": (self.heads, self.width)}
        if self.kv_heads:
            shapes["k"] = self.kv_heads, self.k_width or self.width
        if self.cache:
            shapes["v"] = self.kv_heads, self.v_width or self.width
        arguments = {"k": None} | self._tensors(rng, shapes, self.values)
        for name, shape in shapes.items():
            form = getattr(self, f"{name}_norm")
            arguments[f"{name}_norm"] = form and form.build(rng, *shape, self)
        if self.backward:
            upstream = {"k": None} | self._tensors(rng, shapes, "normal")
            arguments |= {f"{name}_upstream": array for name, array in upstream.items()}

        pairs = (self.rotated or min(self.width, self.k_width or self.width)) // 2
        faulty = rng.random(self.token_shape) < 0.3
        faulty.flat[-1:] = True
        if self.cache:
            arguments["cache"] = self._cache(rng, shapes, faulty)
        return arguments | {
            "table": self._table(rng, pairs),
            "positions": self._positions(rng, pairs, faulty),
            "pairing": self.pairing,
            "offset": self.offset,
            "rounding": self.rounding,
            "inverse": self.inverse,
            "bad_position": "keep" if self.faults == "keep" else "error",
        }

    def _tensors(self, rng, shapes, kind):
        values = [
            make_values(rng, self.token_shape + shape, self.dtype, kind)
            for shape in shapes.values()
        ]
        if self.layout == "packed":
            return dict(zip(shapes, pack(values, self.margin), strict=True))
        return {
            name: place(array, self.layout if name == "q" else self._kv_layout, self.margin)
            for name, array in zip(shapes, values, strict=True)
        }

    @property
    def _kv_layout(self):
        return self.k_layout or self.layout

    def _index(self, values):
        return place(np.asarray(values, self.index_dtype), self.index_layout, self.margin)

    def _table(self, rng, pairs):
        rows = {"rows": self.token_shape, "shared_rows": (self.tokens,)}
        shape = (*rows.get(self.positions, (TABLE_ROWS + self.tokens,)), pairs)
        if self.values == "special":
            parts = [make_values(rng, shape, self.table_dtype, "special") for _ in range(2)]
        else:
            angles = rng.random(shape, FP32) * 7
            parts = [part.astype(self.table_dtype) for part in (np.cos(angles), np.sin(angles))]
        return rk.Table(*(place(part, self.table_layout, self.margin) for part in parts))

    def _outside(self, rng, limit, shape):
        """Indices outside `[0, limit)`, some of which would be inside if cut to 32 bits."""
        top = np.iinfo(self.index_dtype).max
        wrapping = [2**32, 2**32 + 1, -(2**32)] if top > 2**32 else []
        return rng.choice([limit, limit + 1, -2, top, -top - 1, *wrapping], shape)

    def _positions(self, rng, pairs, faulty):
        kind, shape, rows = self.positions, self.token_shape, TABLE_ROWS + self.tokens
        if kind in ("rows", "shared_rows"):
            return None
        if kind in ("starts", "one_start"):
            count = self.sequences if kind == "starts" else 1
            return rk.Positions(starts=self._index(rng.integers(0, TABLE_ROWS + 1, count)))
        if kind in ("packed", "packed_starts"):
            cuts = np.sort(rng.integers(0, self.tokens + 1, rng.integers(0, 12)))
            starts = self._index(rng.integers(0, TABLE_ROWS + 1, len(cuts) + 1))
            bounds = self._index([0, *cuts, self.tokens])
            return rk.Positions(cu_seqlens=bounds, starts=starts if kind != "packed" else None)
        if kind == "shared_ids":
            return self._index(rng.permutation(rows)[: self.tokens])
        axes = 1 if kind == "ids" else int(rng.integers(2, 5))
        ids = [rng.permutation(rows)[: self.tokens] for _ in range(axes * self.sequences)]
        ids = np.reshape(ids, (axes, *shape))
        if self.faults in ("keep", "error", "padding"):
            outside = np.where(rng.random(shape) < 0.3, -1, self._outside(rng, rows, shape))
            ids[-1] = np.where(faulty, outside, ids[-1])
        if kind == "ids":
            return self._index(ids[0])
        axis_map = rng.integers(0, axes, pairs)
        axis_map[0] = axes - 1
        axis_map = np.sort(axis_map) if kind == "sections" else axis_map
        return rk.Positions(self._index(ids), axis_map=axis_map.tolist())

    def _cache(self, rng, shapes, faulty):
        batch, layout = self.sequences, self.cache.removesuffix("_by_position")
        if layout == "dense":
            blocks = batch
            block_size = capacity = self.tokens + (2 if self.cache == "dense" else TABLE_ROWS)
            slots = [rng.permutation(capacity)[: self.tokens] for _ in range(batch)]
        else:
            blocks, block_size = batch * self.tokens // self.block_size + 2, self.block_size
            capacity = blocks * block_size
            slots = rng.permutation(capacity)[: batch * self.tokens]
        slots = np.reshape(slots, self.token_shape)
        if self.faults == "padding":
            slots[faulty] = -1
        elif self.faults == "slots":
            slots = np.where(faulty, self._outside(rng, capacity, slots.shape), slots)

        parts = {"slots": None if self.cache == "dense_by_position" else self._index(slots)}
        for name in "kv":
            heads, width = shapes[name]
            middle = (block_size, heads) if layout == "paged" else (heads, block_size)
            old = np.full((blocks, *middle, width), 7, FP8 if self.fp8 else self.dtype)
            parts[name] = place(old, self.cache_layout, self.margin)
            if self.fp8:
                scale = np.exp2(rng.uniform(-9, 6, heads if self.fp8 == "per_head" else 1))
                parts[f"{name}_scale"] = place(scale.astype(FP32), self.index_layout, self.margin)
        return rk.Cache(**parts, layout=layout)
