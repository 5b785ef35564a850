"""The named operators, on NumPy arrays, torch tensors and CuPy arrays.

Inputs and attributes have ONNX's names, order and meaning. docs/operators.md gives the contracts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ropekit import _native
from ropekit._arguments import Array, BadPosition
from ropekit._functions import compiling
from ropekit.ops._query import Answer, Schema, Spec, query, schemas

__all__ = [
    "Answer",
    "Schema",
    "Spec",
    "branchwise_rms_norm",
    "contrib_rotary_embedding",
    "is_inf",
    "is_nan",
    "m_rotary_embedding",
    "query",
    "range",
    "rms_norm_rotary",
    "rms_normalization",
    "rotary_embedding",
    "rotary_stride",
    "schemas",
    "simplified_layer_normalization",
    "skip_simplified_layer_normalization",
]


def _run(name: str, inputs: tuple[Any, ...], attributes: tuple[Any, ...], outputs: int = 1) -> Any:
    """Takes inputs and attributes in the schema's order, and a mask of the wanted outputs."""
    if not compiling():
        result = _native.run_op(name, inputs, attributes, outputs, True)
        if result is not NotImplemented:
            return result
    from ropekit.ops import _torch

    return _torch.run(name, inputs, attributes, outputs)


def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    bad_position: BadPosition = "error",
) -> Array:
    """ai.onnx RotaryEmbedding: x is `[B, N, S, D]`, or `[B, S, N * D]` with `num_heads`.

    The tables are `[rows, R/2]` with `position_ids` `[B, S]`, or `[B, S, R/2]` without.
    """
    return _run(
        "rotary_embedding",
        (x, cos_cache, sin_cache, position_ids),
        (interleaved, num_heads, rotary_embedding_dim, bad_position),
    )


def contrib_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
    use_fp32_arithmetic: int = 1,
    bad_position: BadPosition = "error",
) -> Array:
    """com.microsoft RotaryEmbedding: `position_ids` is `[B, S]`, or one base position.

    `use_fp32_arithmetic=0` rounds each step. `scale` has no effect, as in ONNX Runtime.
    """
    attributes = (
        interleaved, num_heads, rotary_embedding_dim, scale,
        is_packed_batching, use_fp32_arithmetic, bad_position,
    )  # fmt: skip
    return _run("contrib_rotary_embedding", (x, position_ids, cos_cache, sin_cache), attributes)


def m_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
    bad_position: BadPosition = "error",
) -> Array:
    """com.microsoft MRotaryEmbedding: `position_ids` is `[3, B, S]`, for time, height and width.

    `mrope_section` shares the R/2 pairs among them: in runs, or in turns with `mrope_layout=1`.
    """
    attributes = (
        mrope_section, mrope_layout, interleaved, num_heads,
        rotary_embedding_dim, scale, is_packed_batching, bad_position,
    )  # fmt: skip
    return _run("m_rotary_embedding", (x, position_ids, cos_cache, sin_cache), attributes)


def rms_norm_rotary(
    x: Array,
    scale: Array,
    position_ids: Array,
    cosine: Array,
    sine: Array,
    *,
    rotary_embedding_dim: int,
    epsilon: float = 1e-6,
    input_start: int = 0,
    input_width: int = 0,
    use_fp32_arithmetic: int = 1,
    flatten_batch: int = 0,
    prefill_numerics: int = 0,
    return_normalized: bool = False,
    bad_position: BadPosition = "error",
) -> Array:
    """com.microsoft RMSNormRotary: normalises and rotates a slice of each head of x.

    x is `[B, S, N, stride]`. Returns `[B, S, N * W]`, or `[1, B * S, N * W]` with `flatten_batch`;
    with `return_normalized`, also the values before the rotation, as float32 `[B, S, N, W]`.
    """
    attributes = (
        rotary_embedding_dim, epsilon, input_start, input_width,
        use_fp32_arithmetic, flatten_batch, prefill_numerics, bad_position,
    )  # fmt: skip
    inputs = (x, scale, position_ids, cosine, sine)
    return _run("rms_norm_rotary", inputs, attributes, 0b11 if return_normalized else 1)


def branchwise_rms_norm(
    x: Array,
    scale: Array | None = None,
    *,
    epsilon: float = 1e-5,
    num_branches: int = 0,
    use_onnx_arithmetic: int = 0,
    input_start: int = 0,
    input_width: int = 0,
    prefill_numerics: int = 0,
    return_fp32: bool = False,
) -> Array:
    """com.microsoft BranchwiseRMSNorm: x is `[..., C, H]`, or `[..., C * H]` with `num_branches`.

    `use_onnx_arithmetic=1` divides by the rms, and allows a slice and `return_fp32`, which also
    returns the result widened to float32.
    """
    return _run(
        "branchwise_rms_norm",
        (x, scale),
        (epsilon, num_branches, use_onnx_arithmetic, input_start, input_width, prefill_numerics),
        0b11 if return_fp32 else 1,
    )


def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """ai.onnx RMSNormalization, over all axes from `axis` on. The result has `scale`'s dtype."""
    return _run("rms_normalization", (x, scale), (axis, epsilon, stash_type))


def simplified_layer_normalization(
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    return_inv_std_var: bool = False,
) -> Array:
    """ONNX Runtime's name for `rms_normalization`, which can also return 1 / rms in float32."""
    outputs = 0b11 if return_inv_std_var else 1
    return _run("simplified_layer_normalization", (x, scale), (axis, epsilon, stash_type), outputs)


def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    return_statistics: bool = False,
    return_sum: bool = False,
) -> Array:
    """com.microsoft SkipSimplifiedLayerNormalization: normalises the unrounded `x + skip + bias`.

    Returns y, or a tuple of y, then `mean` (zeros) and `inv_std_var` with `return_statistics`, then
    the sum with `return_sum`.
    """
    outputs = 1 + (0b110 if return_statistics else 0) + (0b1000 if return_sum else 0)
    return _run("skip_simplified_layer_normalization", (x, skip, gamma, bias), (epsilon,), outputs)


def rotary_stride(
    x: Array,
    sin: Array,
    cos: Array,
    out: Array,
    rotary_dim: int,
    past_lengths: Array | None = None,
    *,
    bad_position: BadPosition = "error",
) -> Array:
    """Rotates the last `rotary_dim` channels of x `[B, S, N, stride]` into `out`, and returns it.

    The other channels of `out`, and tokens at negative positions, are not touched. The tables are
    `[rows, rotary_dim]`, sine first. Token s of row b is at `past_lengths[b] + s`, or `b * S + s`.
    """
    if out is None:
        raise TypeError("out must be an array, which may be x, got None")
    return _run("rotary_stride", (x, sin, cos, out, past_lengths), (rotary_dim, bad_position))


def range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """ai.onnx Range: `start + i * delta` up to `limit`, from three one-element arrays."""
    return _run("range", (start, limit, delta), (stash_type,))


def is_inf(x: Array, *, detect_positive: int = 1, detect_negative: int = 1) -> Array:
    """ai.onnx IsInf."""
    return _run("is_inf", (x,), (detect_positive, detect_negative))


def is_nan(x: Array) -> Array:
    """ai.onnx IsNaN."""
    return _run("is_nan", (x,), ())
