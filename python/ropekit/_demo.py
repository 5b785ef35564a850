"""Checks and times the fused pass on a made-up layer, for `ropekit demo` and `ropekit bench`.

The CPU needs NumPy alone. A GPU is reached through torch.
"""

from __future__ import annotations

import importlib
import importlib.util
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np

import ropekit as rk
from ropekit import _timing
from ropekit._arguments import Array

BLOCK_SIZE = 16
EPS = 1e-6
THETA = 1e6
TOLERANCE, PRODUCT_TOLERANCE = 4, 32  # eps. The second allows for a long sum in float32.
COLUMNS = "{:>8}{:>10}{:>12}{:>12}{:>10}{:>12}  {}"


@dataclass(frozen=True)
class Shape:
    """An attention layer. The default is Qwen3-8B's."""

    q_heads: int = 32
    kv_heads: int = 8
    width: int = 128
    hidden: int | None = None  # with it, the job starts at the hidden state


class Layer:
    """A packed QKV projection's output, its norms and table, and an empty paged cache.

    `xp` is NumPy or torch, and `place` takes a NumPy array there. Every Layer of one shape and
    length starts from the same values.
    """

    def __init__(
        self, shape: Shape, tokens: int, dtype: str, xp: ModuleType, place: Callable[[Any], Array]
    ) -> None:
        random = np.random.default_rng(0)
        k_start, v_start = shape.q_heads, shape.q_heads + shape.kv_heads
        blocks = tokens // BLOCK_SIZE + 1

        def normal(*size: int) -> Array:
            return place(random.standard_normal(size, np.float32).astype(dtype))

        self.xp = xp
        self.qkv = normal(tokens, v_start + shape.kv_heads, shape.width)
        self.largest = self.qkv  # of what the job reads
        self.q, self.k = self.qkv[:, :k_start], self.qkv[:, k_start:v_start]
        self.v = self.qkv[:, v_start:]
        self.q_norm, self.k_norm = (rk.Norm(normal(shape.width), EPS) for _ in "qk")
        angles = np.outer(
            np.arange(tokens + 100), THETA ** -(np.arange(0, shape.width, 2) / shape.width)
        )
        self.table = rk.Table(*(place(f(angles).astype(np.float32)) for f in (np.cos, np.sin)))
        self.positions = place(np.arange(100, tokens + 100))
        size = (blocks, BLOCK_SIZE, shape.kv_heads, shape.width)
        self.slots = place(random.permutation(blocks * BLOCK_SIZE)[:tokens])
        k_cache, v_cache = place(np.zeros((2, *size), dtype))
        self.cache = rk.Cache(k_cache, v_cache, self.slots)

    def fused(self) -> Array:
        return rk.rope_append(
            self.q, self.k, self.v, self.table, self.positions, self.cache, self.q_norm, self.k_norm
        )

    def normalised(self, x: Array, norm: rk.Norm, precision: str) -> Array:
        x = self.xp.asarray(x, dtype=getattr(self.xp, precision))
        return x / self.xp.sqrt((x * x).mean(-1)[..., None] + norm.eps) * norm.weight

    def plain(self, precision: str = "float32") -> Array:
        """The same job in the framework's own operations."""
        xp, half = self.xp, self.q.shape[-1] // 2
        cos, sin = self.table.cos[self.positions, None], self.table.sin[self.positions, None]

        def transform(heads: Array, norm: rk.Norm) -> Array:
            x = self.normalised(heads, norm, precision)
            a, b = x[..., :half], x[..., half:]
            rotated = xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
            return xp.asarray(rotated, dtype=heads.dtype)

        self.cache.k.reshape(-1, *self.k.shape[1:])[self.slots] = transform(self.k, self.k_norm)
        self.cache.v.reshape(-1, *self.v.shape[1:])[self.slots] = self.v
        return transform(self.q, self.q_norm)

    def results(self, q: Array) -> list[Array]:
        return [q, self.cache.k, self.cache.v]


@lru_cache(maxsize=1)
def _weight(rows: int, hidden: int, dtype: str) -> Array:
    values = np.random.default_rng(1).standard_normal((rows, hidden), np.float32)
    return (values * hidden**-0.5).astype(dtype)


class ProjectedLayer(Layer):
    """Adds the hidden state, its norm and the projection's weight."""

    def __init__(
        self, shape: Shape, tokens: int, dtype: str, xp: ModuleType, place: Callable[[Any], Array]
    ) -> None:
        super().__init__(shape, tokens, dtype, xp, place)
        assert shape.hidden is not None
        values = place(
            np.random.default_rng(2).normal(size=(tokens + 1, shape.hidden)).astype(dtype)
        )
        self.x, self.norm = values[1:], rk.Norm(values[0], EPS)
        q_end, kv_rows = shape.q_heads * shape.width, shape.kv_heads * shape.width
        self.largest = self.weight = place(_weight(q_end + 2 * kv_rows, shape.hidden, dtype))
        self.weights = self.weight[:q_end], self.weight[q_end:-kv_rows], self.weight[-kv_rows:]

    def fused(self) -> Array:
        rest = self.table, self.positions, self.cache, self.norm
        return rk.project_append(
            self.x, self.weights, *rest, q_norm=self.q_norm, k_norm=self.k_norm
        )

    def plain(self, precision: str = "float32") -> Array:
        h = self.xp.asarray(self.normalised(self.x, self.norm, precision), dtype=self.x.dtype)
        if self.xp is np:  # which has no fast product in float16
            h = h.astype(precision)
        product = h @ self.xp.asarray(self.weight, dtype=h.dtype).T
        self.qkv[...] = product.reshape(self.qkv.shape)
        return super().plain(precision)


def _layer(
    shape: Shape,
    tokens: int,
    dtype: str,
    xp: ModuleType = np,
    place: Callable[[Any], Array] = np.asarray,
) -> Layer:
    return (ProjectedLayer if shape.hidden else Layer)(shape, tokens, dtype, xp, place)


def find_gpu() -> tuple[str | None, str]:
    """The name of the GPU to use, or None and the reason."""
    if not rk.built_with_cuda():
        return None, "this build is CPU-only, as nvcc was not found"
    if importlib.util.find_spec("torch") is None:
        return None, "this command reaches a GPU through torch, which is not installed"
    cuda = importlib.import_module("torch").cuda
    return (cuda.get_device_name(), "") if cuda.is_available() else (None, "torch finds no GPU")


def _error(shape: Shape, tokens: int, dtype: str, results: list[Array]) -> float:
    """The largest distance from float64 arithmetic, in roundings of the largest value."""
    exact = _layer(shape, tokens, dtype)
    pairs = zip(results, exact.results(exact.plain("float64")), strict=True)
    errors = [np.abs(a.astype(np.float64) - b).max() / np.abs(b).max() for a, b in pairs]
    return float(np.max(errors) / np.finfo(dtype).eps)


def _row(tokens: int, dtype: str, times: Sequence[float], right: bool, verdict: str) -> bool:
    fused, plain, copy = times
    cells = (f"{tokens:,}", dtype, f"{fused:,.1f}", f"{plain:,.1f}", f"{plain / fused:.1f}x")
    print(COLUMNS.format(*cells, f"{copy:,.1f}", verdict if right else "WRONG"), flush=True)
    return right


def _verdict(shape: Shape, error: float) -> tuple[bool, str]:
    return error <= (
        PRODUCT_TOLERANCE if shape.hidden else TOLERANCE
    ), f"within {error:.1f} eps of float64"


def _run_cpu(shape: Shape, tokens: int, dtype: str) -> bool:
    layer = _layer(shape, tokens, dtype)
    error = _error(shape, tokens, dtype, layer.results(layer.fused()))
    times = [_timing.wall_time([call]) for call in (layer.fused, layer.plain, layer.largest.copy)]
    return _row(tokens, dtype, times, *_verdict(shape, error))


def _run_gpu(shape: Shape, tokens: int, dtype: str) -> bool:
    torch = importlib.import_module("torch")
    host = _layer(shape, tokens, dtype)
    moved = 2 * host.largest.nbytes
    place = partial(torch.as_tensor, device="cuda")
    layers = [_layer(shape, tokens, dtype, torch, place) for _ in range(_timing.set_count(moved))]
    results = [array.cpu().numpy() for array in layers[0].results(layers[0].fused())]
    rk.check()
    right, verdict = _verdict(shape, _error(shape, tokens, dtype, results))
    if not shape.hidden:  # devices may sum a product in different orders
        pairs = zip(results, host.results(host.fused()), strict=True)
        right = right and all(a.tobytes() == b.tobytes() for a, b in pairs)
        verdict = "the same bits as the CPU"
    ways = zip(*((layer.fused, layer.plain, layer.largest.neg) for layer in layers), strict=True)
    times = [_timing.graph_time(calls, moved) for calls in ways]
    return _row(tokens, dtype, times, right, verdict)


def _heading(title: str, peer: str) -> None:
    print(f"\n{title}")
    print(COLUMNS.format("tokens", "dtype", "ropekit", peer, "speed-up", "a copy", "result"))


def run(shape: Shape, lengths: Sequence[int], device: str) -> bool:
    """Prints a row for each case as it finishes, and returns whether every result was right."""
    if shape.width % 2:
        raise ValueError(f"the width must be even, got {shape.width}")
    gpu, reason = (None, "") if device == "cpu" else find_gpu()
    if device == "cuda" and gpu is None:
        raise ValueError(reason)
    if shape.hidden:
        print(f"RMS norm + QKV projection from {shape.hidden:,} channels, and then")
    print(
        f"RMS norm + rotation + paged-cache append: {shape.q_heads} query and {shape.kv_heads} KV"
        f" heads of {shape.width}. Microseconds per call."
    )
    right = []
    if device != "cuda":
        rk.set_num_threads(1)
        _heading(f"CPU: {platform.machine()}, {rk.cpu_targets()[0]}, one thread", "NumPy")
        right += [_run_cpu(shape, n, dtype) for dtype in ("float32", "float16") for n in lengths]
        rk.set_num_threads(0)
    if gpu is not None:
        _heading(f"GPU: {gpu}, back to back in a CUDA graph", "PyTorch")
        right += [_run_gpu(shape, n, "float16") for n in lengths]
    elif reason:
        print(f"\nGPU: not used: {reason}.")
    print("\nEvery result is right." if all(right) else "\nSome results are WRONG.")
    return all(right)
