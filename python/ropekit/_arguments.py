"""The argument bundles of the fused pass. They only hold values: each call validates them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or a CuPy array."""

Pairing: TypeAlias = Literal["half", "interleaved", "interleaved_to_half", "half_to_interleaved"]
Rounding: TypeAlias = Literal["fp32", "stepwise"]
Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu"]
BadPosition: TypeAlias = Literal["error", "keep"]


@dataclass(eq=False, slots=True)
class Norm:
    """An RMS norm: by default `(x * (1 / rms)) * weight` for each head, before the rotation.

    Attributes:
        weight: `[width]`, `[heads, width]`, `[heads * width]`, or None.
        divide: `x / rms` in place of `x * (1 / rms)`.
        round_before_weight: round to x's dtype before the weight too, as Llama and Qwen do.
        unit_offset: multiply by `1 + weight`, as Gemma 3 does.
        across_heads: one rms for all heads of a token, as OLMo 2 does.
        after_rotation: rotate first.
    """

    weight: Array | None = None
    eps: float = 1e-6
    _: KW_ONLY
    divide: bool = False
    round_before_weight: bool = False
    unit_offset: bool = False
    across_heads: bool = False
    after_rotation: bool = False


@dataclass(eq=False, slots=True)
class Positions:
    """Positions that are more than one id for each token. Arrays are int32 or int64.

    Attributes:
        ids: with `axis_map`, `[axes, tokens]` or `[axes, batch, tokens]`; at most 4 axes.
        axis_map: for each table column, the axis of `ids` that gives its position.
        starts: `[sequences]` or one value: token s of a sequence is at `starts[sequence] + s`.
        cu_seqlens: `[sequences + 1]` cumulative lengths of the sequences packed along the tokens.
    """

    ids: Array | None = None
    _: KW_ONLY
    axis_map: Sequence[int] | None = None
    starts: Array | None = None
    cu_seqlens: Array | None = None


@dataclass(eq=False, slots=True)
class Cache:
    """Where `rope_append` writes k and v.

    Attributes:
        k: of the inputs' dtype, or float8_e4m3fn with a scale. So is `v`.
        slots: one for each token; -1 marks padding. For a dense cache a slot counts within its
            batch row, and None means that slot = position.
        layout: "paged" is `[blocks, block_size, heads, width]`, "head_major" is
            `[blocks, heads, block_size, width]`, and "dense" is `[batch, heads, capacity, width]`.
        k_scale: float32, one value or `[heads]`; fp8 stores `value / scale`. So is `v_scale`.
    """

    k: Array
    v: Array
    slots: Array | None = None
    _: KW_ONLY
    layout: Literal["paged", "head_major", "dense"] = "paged"
    k_scale: Array | None = None
    v_scale: Array | None = None
