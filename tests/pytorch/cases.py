"""Inputs, and the mathematics in plain differentiable PyTorch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ropekit as rk


def random(*shape, device="cpu", dtype=torch.float32, grad=False):
    return torch.randn(*shape).to(device, dtype).requires_grad_(grad)


def make_table(pairs, device="cpu", rows=64):
    angles = torch.arange(rows)[:, None] * 0.7 ** torch.arange(pairs)
    return rk.Table(angles.cos().to(device), angles.sin().to(device))


def plain_norm(x, weight, eps=1e-6, unit_offset=False, across_heads=False):
    mean = x.square().mean((-2, -1) if across_heads else -1, keepdim=True)
    normed = x * torch.rsqrt(mean + eps)
    if weight is None:
        return normed
    weight = weight.view(-1, x.shape[-1]).squeeze(0)
    return normed * (1 + weight if unit_offset else weight)


def plain_rotation(x, table, positions, pairing="half", offset=0):
    cos, sin = (half[positions].unsqueeze(-2).to(x.dtype) for half in (table.cos, table.sin))
    end = offset + 2 * cos.shape[-1]
    part = x[..., offset:end]
    a, b = part.chunk(2, -1) if pairing == "half" else (part[..., ::2], part[..., 1::2])
    pair = a * cos - b * sin, b * cos + a * sin
    part = torch.stack(pair, -1).flatten(-2) if pairing == "interleaved" else torch.cat(pair, -1)
    return torch.cat([x[..., :offset], part, x[..., end:]], -1)


def gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(7)
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    return torch.autograd.grad(outputs, inputs, upstream)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "ropekit":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))

    def opcheck(self):
        for function, arguments in self.calls:
            differentiable = "backward" not in function.name()
            arguments = [
                x.detach().requires_grad_(x.requires_grad and differentiable)
                if isinstance(x, torch.Tensor)
                else x
                for x in arguments
            ]
            torch.library.opcheck(function, tuple(arguments))
