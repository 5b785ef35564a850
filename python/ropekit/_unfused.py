"""A projection as separate calls around the framework's matrix product, for many tokens.

The native module has checked the arguments, and none needs a gradient.
"""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from ropekit import _native
from ropekit._arguments import Activation, Array, Norm
from ropekit._table import dtype_spelling


class _Torch:
    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.functional = self.torch.nn.functional
        self.array = importlib.import_module("ropekit._torch.from_numpy").as_tensor

    def product(self, h: Array, weight: Array, bias: Array | None) -> Array:
        kind = "cuda" if h.is_cuda else "cpu"
        casting = self.torch.is_autocast_enabled(kind)
        with self.torch.autocast(kind, enabled=False) if casting else nullcontext():
            return self.functional.linear(h, self.array("weight", weight), self.array("bias", bias))

    def products(self, h: Array, weights: Sequence[Array], biases: Sequence[Array]) -> Any:
        """Slices of one packed weight take one product."""
        rows = [weight.shape[0] for weight in weights]
        weight, bias = self._joined(weights, sum(rows)), self._joined(biases, sum(rows))
        if weight is None or (bias is None and any(each is not None for each in biases)):
            return [self.product(h, *linear) for linear in zip(weights, biases, strict=True)]
        return self.product(h, weight, bias).split_with_sizes(rows, -1)

    def _joined(self, parts: Sequence[Array], rows: int) -> Array | None:
        end = None
        for part in parts:
            if not isinstance(part, self.torch.Tensor) or not part.is_contiguous() or part.is_neg():
                return None
            if end not in (None, start := part.data_ptr()):
                return None
            end = start + part.nbytes
        storage, columns = parts[0].untyped_storage(), parts[0].shape[1:]
        if end > storage.data_ptr() + storage.nbytes():  # neighbours by chance
            return None
        return parts[0].as_strided((rows, *columns), (*columns, 1))

    def gated(self, h: Array, linear: Any, gate: Any, activation: Activation) -> Array:
        z = self.product(h, *gate)
        if activation == "silu":
            z = self.functional.silu(z, inplace=True)
        else:
            z = self.functional.gelu(z, approximate="none" if activation == "gelu" else "tanh")
        return z.mul_(self.product(h, *linear))

    def add_to(self, stream: Array, y: Array) -> None:
        # The kernel writes to an inference tensor in any mode. Torch would write, and then raise.
        with self.torch.inference_mode() if stream.is_inference() else nullcontext():
            stream += y


@cache
def _cupy_gate(activation: Activation) -> Any:
    """One kernel of (z, p), which turns p into `activation(z) * p`."""
    logit = "z" if activation == "silu" else "1.5957691f * (z + 0.044715f * z * z * z)"
    share = "normcdff(z)" if activation == "gelu" else f"1 / (1 + expf(-({logit})))"
    code = f"float z = float(gate); p = T(float(T(z * ({share}))) * float(p))"
    return sys.modules["cupy"].ElementwiseKernel("T gate", "T p", code, f"gate_{activation}")


class _CuPy:
    def __init__(self) -> None:
        self.xp = sys.modules["cupy"]

    def array(self, name: str, value: Array) -> Array:
        return self.xp.asarray(value)

    def product(self, h: Array, weight: Array, bias: Array | None) -> Array:
        p = h @ self.array("weight", weight).T
        if bias is not None:
            p += self.array("bias", bias)
        return p.astype(h.dtype, copy=False)

    def products(self, h: Array, weights: Sequence[Array], biases: Sequence[Array]) -> Any:
        return [self.product(h, *linear) for linear in zip(weights, biases, strict=True)]

    def gated(self, h: Array, linear: Any, gate: Any, activation: Activation) -> Array:
        p = self.product(h, *linear)
        return _cupy_gate(activation)(self.product(h, *gate), p)

    def add_to(self, stream: Array, y: Array) -> None:
        stream += y


class _NumPy(_CuPy):
    """NumPy has no fast product of 16-bit values and no GELU, so those stay with the kernel."""

    def __init__(self) -> None:
        self.xp = np

    def array(self, name: str, value: Array) -> Array:
        if not hasattr(value, "detach"):
            return np.asarray(value)  # a subclass counts as its memory
        bits = value.detach().view(getattr(sys.modules["torch"], f"int{8 * value.itemsize}"))
        return bits.numpy().view(dtype_spelling(value.dtype))

    def product(self, h: Array, weight: Array, bias: Array | None) -> Array:
        if h.dtype == np.float32:
            return super().product(h, weight, bias)
        return self.gated(h, (weight, bias), (None, None), "silu")

    def gated(self, h: Array, linear: Any, gate: Any, activation: Activation) -> Array:
        weight, bias = linear
        options = {"norm": None, "bias": bias, "gate": gate[0], "gate_bias": gate[1]}
        options |= {"activation": activation, "residual": None, "inplace": False}
        step = _native.MAX_PROJECTED_TOKENS
        groups = np.split(h, range(step, len(h), step))
        return np.concatenate([_native.project(group, weight, **options) for group in groups])


@cache
def _framework(kind: type) -> _Torch | _CuPy:
    """For arrays of this class."""
    if issubclass(kind, np.ndarray):
        return _NumPy()
    return _Torch() if hasattr(kind, "is_cuda") else _CuPy()


def _begin(x: Array, norm: Norm | None) -> tuple[_Torch | _CuPy, Array]:
    """The framework, and the products' input as a matrix."""
    if norm is not None:
        x = _native.rms_norm(
            x,
            norm.weight,
            eps=norm.eps,
            divide=norm.divide,
            round_before_weight=norm.round_before_weight,
            unit_offset=norm.unit_offset,
            inplace=False,
        )
    framework = _framework(x.__class__)
    h = framework.array("x", x)
    return framework, h if h.ndim == 2 else h.reshape(math.prod(h.shape[:-1]), h.shape[-1])


def project(
    x: Array,
    norm: Norm | None,
    linear: tuple[Array, Array | None],
    gate: tuple[Array | None, Array | None],
    activation: Activation,
    residual: Array | None,
    inplace: bool,
) -> Array:
    """`linear` and `gate` are each a weight and a bias."""
    framework, h = _begin(x, norm)
    if gate[0] is None:
        y = framework.product(h, *linear)
    else:
        y = framework.gated(h, linear, gate, activation)
    y = y if x.ndim == 2 else y.reshape(*x.shape[:-1], y.shape[-1])
    if residual is None:
        return y
    stream = framework.array("the residual", residual)
    if inplace:
        framework.add_to(stream, y)
        return residual
    y += stream
    return y


def project_append(
    x: Array,
    norm: Norm | None,
    weights: Sequence[Array],
    biases: Sequence[Array | None],
    caches: tuple[Array, Array | None],
    append: Callable[..., Array],
) -> Array:
    """`append(q=, k=, v=)` is the pass."""
    framework, h = _begin(x, norm)
    widths = [cache.shape[-1] for cache in (caches[0], *caches) if cache is not None]
    products = framework.products(h, weights[: len(widths)], biases[: len(widths)])
    tokens = tuple(x.shape)[:-1]
    q, k, *v = (
        p.reshape(*tokens, p.shape[-1] // width, width)
        for p, width in zip(products, widths, strict=True)
    )
    return append(q=q, k=k, v=v[0] if v else None)
