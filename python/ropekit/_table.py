"""Cosine and sine tables, and the positions of multi-axis rotations."""

from __future__ import annotations

import importlib
import operator
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropekit import _native
from ropekit._arguments import Array
from ropekit._config import read_rotation

MAX_ELEMENTS = 1 << 31
_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(eq=False, slots=True)
class Table:
    """`cos` and `sin`, each `[rows, R/2]`, or with one row for each token.

    The constructors give float32 NumPy arrays, or take `dtype` and `device` as `to` does.
    """

    cos: Array
    sin: Array

    @classmethod
    def from_config(
        cls,
        config: Any,
        rows: int | None = None,
        layer_type: str | None = None,
        *,
        layer: int | None = None,
        seq_len: int | None = None,
        dtype: Any = None,
        device: Any = None,
    ) -> Table:
        """A model's table.

        Args:
            config: a dict, a transformers config, config.json, params.json or their folder.
            rows: how many positions the table holds; by default `max_position_embeddings`.
            layer_type: such as "sliding_attention", for a model whose layers differ.
            layer: a layer's number, from 0, where layers of one type differ.
            seq_len: the sequence's length, on which LongRoPE's and dynamic NTK's frequencies
                depend; by default the original context. Their table ends where its frequencies do,
                so that a later position is an error and not a wrong angle.
        """
        length = 0 if seq_len is None else _count("seq_len", seq_len)
        layer = None if layer is None else _count("layer", layer, least=0)
        rotation = read_rotation(config, layer_type, layer, length)
        frequencies, attention_factor, end = _native.frequencies(rotation.scaling, rotation.fields)
        end = end or rotation.max_seq_len
        if rows is None:
            rows = end or max(rotation.fields["max_position_embeddings"], length)
            if not rows:
                raise ValueError("rows is needed, as the config has no max_position_embeddings")
        elif _count("rows", rows) > end > 0:
            warnings.warn(
                f"the table has {end} rows, not {rows}: with {rotation.scaling} scaling a longer"
                " sequence has other frequencies. Pass its length as seq_len.",
                stacklevel=2,
            )
            rows = end
        return cls.from_frequencies(frequencies, rows, attention_factor, dtype=dtype, device=device)

    @classmethod
    def from_frequencies(
        cls,
        frequencies: Array | Sequence[float],
        rows: int,
        attention_factor: float = 1.0,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> Table:
        """Row p holds cos and sin of the float32 `p * frequencies`, times `attention_factor`."""
        listed = frequencies.tolist() if hasattr(frequencies, "tolist") else frequencies
        values = np.asarray(listed, np.float32)
        if values.ndim != 1:
            raise ValueError(f"frequencies must be [R/2], got shape {list(values.shape)}")
        limit = min(_native.MAX_TABLE_ROWS, MAX_ELEMENTS // max(values.size, 1))
        if _count("rows", rows) > limit:
            raise ValueError(
                f"rows must be at most {limit} for {values.size} frequencies, got {rows}"
            )
        shape, name = (rows, values.size), _dtype_name(dtype or "float32")
        if _library(np, dtype, device) == "torch":
            torch = importlib.import_module("torch")
            cos, sin = (torch.empty(shape, dtype=getattr(torch, name), device="cpu") for _ in "cs")
        else:
            cos, sin = (np.empty(shape, _numpy_dtype(name)) for _ in "cs")
        _native.fill_table(values.tolist(), float(attention_factor), cos, sin)
        return cls(cos, sin).to(device=device)

    @classmethod
    def from_grid(
        cls,
        sections: Sequence[int],
        rows: int,
        theta: float = 10_000.0,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> Table:
        """The table of an image or a video, to go with `axis_map(sections)` and `grid_ids`.

        Axis i has `sections[i]` columns, whose frequencies start again from 1. `rows` is at least
        the grid's longest side.
        """
        frequencies: list[float] = []
        for pairs in sections:
            fields = {"head_dim": 2 * _count("a section", pairs), "rope_theta": float(theta)}
            frequencies += _native.frequencies("default", fields)[0]
        return cls.from_frequencies(frequencies, rows, dtype=dtype, device=device)

    def to(self, device: Any = None, dtype: Any = None) -> Table:
        """The table on another device, or in another dtype, which may also be the only argument.

        A torch dtype or device, or a name such as "cuda", gives torch tensors. A `cupy.cuda.Device`
        gives CuPy arrays. Otherwise the arrays stay of their kind.
        """
        if dtype is None and dtype_spelling(device) in _DTYPES:
            device, dtype = None, device
        return type(self)(_convert(self.cos, device, dtype), _convert(self.sin, device, dtype))


def axis_map(sections: Sequence[int], *, interleaved: bool = False) -> tuple[int, ...]:
    """`Positions.axis_map` for axes that have `sections[i]` of the table's columns each.

    They come in runs (Qwen2-VL, and grids), or take turns if `interleaved` (Qwen3-VL).
    """
    return tuple(_native.axis_map(sections, interleaved))


def grid_ids(*sizes: int) -> NDArray[np.int32]:
    """`Positions.ids`, `[axes, tokens]`, for the cells of a grid in row-major order."""
    sides = [_count("a side of the grid", size) for size in sizes]
    return np.indices(sides, dtype=np.int32).reshape(len(sides), -1)


def _count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(
            f"{name} must {'be positive' if least else 'not be negative'}, got {value}"
        )
    return operator.index(value)


def dtype_spelling(dtype: Any) -> str:
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def _dtype_name(dtype: Any) -> str:
    if dtype_spelling(dtype) not in _DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, got {dtype_spelling(dtype)}")
    return dtype_spelling(dtype)


def _numpy_dtype(name: str) -> Any:
    return importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _library(array: Any, dtype: Any, device: Any) -> str:
    """Which library's arrays a conversion of `array` gives."""
    if _package(device) == "cupy":
        return "cupy"
    torch = sys.modules.get("torch")
    if torch is not None and (isinstance(array, torch.Tensor) or isinstance(dtype, torch.dtype)):
        return "torch"
    if device is None:
        return "cupy" if _package(array) == "cupy" else "numpy"
    return "numpy" if device == "cpu" and torch is None else "torch"


def _convert(array: Array, device: Any, dtype: Any) -> Array:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a table must not be a masked array: its mask would be lost")
    library = _library(array, dtype, device)
    name = _dtype_name(array.dtype if dtype is None else dtype)
    if library == "torch":
        torch = importlib.import_module("torch")
        if not isinstance(array, torch.Tensor):
            # Through float32, which is exact: torch cannot take ml_dtypes' bfloat16.
            array = torch.from_dlpack(array.astype(np.float32))
        return array.to(device=device, dtype=getattr(torch, name))
    if library == "numpy" and _package(array) == "cupy":
        array = array.get()
    if library == "cupy" and device is not None:
        if hasattr(array, "cpu"):
            array = array.detach().float().cpu().numpy()
        with device:
            return sys.modules["cupy"].asarray(array.astype(_numpy_dtype(name), copy=False))
    return array.astype(_numpy_dtype(name), copy=False)
