"""The fused pass, the norm and their gradients in plain PyTorch, for it to run or compile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ropekit import Norm

FLIPPING_DEVICES = ("cuda",)


def _mean(x: Tensor, norm: Norm) -> Tensor:
    return x.mean((-2, -1) if norm.across_heads else -1, keepdim=True)


def _weighted(x: Tensor, norm: Norm) -> Tensor:
    if norm.weight is None:
        return x
    weight: Tensor = norm.weight.view(x.shape[-2:]) if norm.across_heads else norm.weight
    return x * (1 + weight if norm.unit_offset else weight)


def inverse_rms(x: Tensor, norm: Norm) -> Tensor:
    return torch.rsqrt(_mean(x.float().square(), norm) + norm.eps)


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    """A peer need not give ropekit's bits, so the options that only change them are ignored."""
    if norm is None:
        return x
    return _weighted(x * inverse_rms(x, norm), norm).to(x.dtype)


def normalise_backward(
    upstream: Tensor, x: Tensor, inverse: Tensor, norm: Norm, upstream_sum: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the weight. The forward pass has saved `inverse`, which is 1 / rms."""
    weight: Any = norm.weight
    unit, weighted = x * inverse, _weighted(upstream.float(), norm)
    gradient = (weighted - unit * _mean(weighted * unit, norm)) * inverse
    if upstream_sum is not None:
        gradient = gradient + upstream_sum
    return gradient.to(x.dtype), (upstream * unit).reshape(-1, len(weight)).sum(0).to(weight.dtype)


class Rotation:
    """Holds one table row for each token, for the faster of two forms.

    On a GPU each channel takes its partner from a flipped view, which lets Inductor join the norm,
    the rotation and the store in one kernel. Separate halves are faster on a CPU, and for halves
    that are rotated `alone`: with no norm before and no cache after.
    """

    def __init__(
        self, cos: Tensor, sin: Tensor, pairing: str = "half", offset: int = 0, alone: bool = False
    ) -> None:
        read, _, written = pairing.partition("_to_")
        self.read_axis, self.written_axis = (
            -2 if x == "half" else -1 for x in (read, written or read)
        )
        self.offset, self.width = offset, 2 * cos.shape[-1]
        self.flips = cos.device.type in FLIPPING_DEVICES and not (alone and pairing == "half")
        if self.flips:
            cos, sin = self._join(cos, cos), self._join(-sin, sin)
        self.cos, self.sin = cos.unsqueeze(-2), sin.unsqueeze(-2)

    def _join(self, first: Tensor, second: Tensor) -> Tensor:
        if self.written_axis == -2:
            return torch.cat([first, second], dim=-1)
        return torch.stack([first, second], dim=-1).flatten(-2)

    def _turn(self, x: Tensor) -> Tensor:
        pairs: Tensor = x.unflatten(-1, (2, -1) if self.read_axis == -2 else (-1, 2))
        if self.flips:
            pairs = pairs.movedim(self.read_axis, self.written_axis)
            partners = pairs.flip(self.written_axis).flatten(-2)
            return (pairs.flatten(-2) * self.cos + partners * self.sin).to(x.dtype)
        a, b = pairs.unbind(self.read_axis)
        first, second = a * self.cos - b * self.sin, b * self.cos + a * self.sin
        return self._join(first.to(x.dtype), second.to(x.dtype))

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] == self.width:
            return self._turn(x)
        start = self.offset % x.shape[-1]
        before, inside, after = x.tensor_split([start, start + self.width], dim=-1)
        return torch.cat([before, self._turn(inside), after], dim=-1)


def convert(x: Tensor, scale: Tensor | float | None, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x if scale is None else (x / scale).clamp(-largest, largest)).to(dtype)


@dataclass
class Destination:
    """A cache that `index` addresses by token. Tokens beyond the index are padding."""

    cache: Tensor
    index: tuple[Any, ...]
    scale: Tensor | float | None

    def write(self, x: Tensor) -> None:
        self.cache[self.index] = convert(x[: len(self.index[0])], self.scale, self.cache.dtype)


def stream(x: Tensor, norm: Norm | None, rotation: Rotation | None) -> Tensor:
    if rotation is None:
        return normalise(x, norm)
    if norm is not None and norm.after_rotation:
        return normalise(rotation(x), norm)
    return rotation(normalise(x, norm))


def rope(inputs: list[Tensor], norms: list[Norm | None], rotation: Rotation | None) -> list[Tensor]:
    return [stream(inputs[i], norms[i], rotation) for i in range(2)]


def rope_append(
    inputs: list[Tensor],
    norms: list[Norm | None],
    rotation: Rotation | None,
    caches: list[Destination],
    fp8_q: bool,
) -> Tensor:
    q, k = rope(inputs, norms, rotation)
    caches[0].write(k)
    if len(caches) > 1:
        caches[1].write(normalise(inputs[2], norms[2]))
    return convert(q, caches[0].scale, caches[0].cache.dtype) if fp8_q else q


def rope_backward(
    upstream: list[Tensor], saved: list[tuple[Tensor, Tensor, Norm]], reverse: Rotation
) -> list[Tensor]:
    """The gradients of q, k and their weights, for norms that come before the rotation."""
    q, k = (normalise_backward(reverse(upstream[i]), *saved[i]) for i in range(2))
    return [q[0], k[0], q[1], k[1]]


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Any:
    total = x if residual is None else x + residual
    result = torch.nn.functional.rms_norm(total.to(x.dtype), weight.shape, weight, eps)
    return result if residual is None else (result, total)


def project_residual(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    return torch.addmm(residual, x, weight.T)


def project_gate(x: Tensor, weight: Tensor, norm: Any) -> Tensor:
    """`weight` is the gate's, and then the other."""
    z, p = linear(rms_norm(x, norm.weight, norm.eps, None), weight).chunk(2, -1)
    return silu(z) * p


def project_append(x: Tensor, weight: Tensor, norm: Any, heads: list[int], *rest: Any) -> Tensor:
    """`rest` is that of `rope_append`."""
    products = linear(rms_norm(x, norm.weight, norm.eps, None), weight)
    return rope_append(list(products.unflatten(-1, (sum(heads), -1)).split(heads, -2)), *rest)


@dataclass
class GatedNorm:
    weight: Tensor
    eps: float
    gate_first: bool
    group_size: int

    def groups(self, x: Tensor, gate: Tensor) -> Tensor:
        """What is normalised, in fp32, with a group on the last axis."""
        gated = x * silu(gate.float()) if self.gate_first else x.float()
        groups: Tensor = gated.unflatten(-1, (-1, self.group_size))
        return groups


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    result = normalise(norm.groups(x, gate), Norm(eps=norm.eps)).flatten(-2) * norm.weight
    return (result if norm.gate_first else result * silu(gate.float())).to(x.dtype)


def gated_norm_backward(
    upstream: Tensor, x: Tensor, gate: Tensor, inverse: Tensor, norm: GatedNorm
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the gate."""
    sigmoid = gate.float().sigmoid()
    factor, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    unit = norm.groups(x, gate) * inverse
    inner = upstream.float() if norm.gate_first else upstream * factor
    weighted = (inner * norm.weight).view_as(unit)
    dx = ((weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * inverse).flatten(-2)
    dweight = (inner * unit.flatten(-2)).flatten(0, -2).sum(0)
    if norm.gate_first:
        dx, dgate = dx * factor, dx * x * slope
    else:
        dgate = unit.flatten(-2) * norm.weight * upstream * slope
    return dx.to(x.dtype), dweight.to(x.dtype), dgate.to(x.dtype)
