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
            It may be a Python integer.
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
        k: of the inputs' dtype, or either float8 type with a scale. Beside float32 inputs it may
            also be float16 or bfloat16. So is `v`, which is None if there is no v.
        slots: one for each token; -1 marks padding. For a dense cache a slot counts within its
            batch row, and None means that slot = position.
        layout: "paged" is `[blocks, block_size, heads, width]` or `[slots, heads, width]`,
            "head_major" is `[blocks, heads, block_size, width]`, and "dense" is
            `[batch or more, heads, capacity, width]`.
        k_scale: a number, or float32 of one value or `[heads]`; fp8 stores `value / scale`. So is
            `v_scale`.
        dtype: float8_e4m3fn or float8_e5m2, or its name, for k and v that hold it as uint8.
        padding_slot: a slot that marks padding, as -1 does.
        padded: `slots` may end early, and the later tokens are padding.
    """

    k: Array
    v: Array
    slots: Array | None = None
    _: KW_ONLY
    layout: Literal["paged", "head_major", "dense"] = "paged"
    k_scale: Array | None = None
    v_scale: Array | None = None
    dtype: Any = None
    padding_slot: int | None = None
    padded: bool = False
