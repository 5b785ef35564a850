"""Calls of plain linear layers. On a few tokens the host starts `project` sooner than cuBLAS."""

from __future__ import annotations

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor, nn

from ropekit import _native
from ropekit._torch.arguments import NO_NORM
from ropekit.hf._lazy import Held, current
from ropekit.hf._modules import PRODUCT, direct, home, member
from ropekit.hf._report import Finding, Journal, Site
from ropekit.hf._sites import call_module

DEVICES = {"cuda"}  # tests add the CPU
_DTYPES = torch.float16, torch.bfloat16
_PLAIN = Tensor, nn.Parameter
_FORWARD = nn.Linear.forward.__code__ if home(nn.Linear.forward) == nn.Linear.__module__ else 0
_Arguments = namedtuple(
    "_Arguments", "x weight bias gate gate_bias activation residual x_weight x_eps x_form"
)
_NOTHING_ELSE = None, None, "silu", None, None, 0.0, NO_NORM


class Linears(Site):
    """`call` is `call_module` with one argument, and needs no Python for a plain linear layer."""

    def __init__(self, journal: Journal, projects: bool) -> None:
        super().__init__("projection", "a linear layer", journal)
        few = self._project if projects else None
        self.call = _native.linear_caller(direct, member, _FORWARD, PRODUCT, call_module, few)

    def findings(self) -> list[Finding]:
        detail = f"linear layers on up to {_native.MAX_PROJECTED_TOKENS} tokens, with gradients off"
        return [Finding(True, self.kind, detail)] if self.fused else []

    def _project(self, held: Held, x: Tensor, weight: Any, bias: Any) -> Any:
        """`F.linear(x, weight, bias)`, or NotImplemented. x is plain, and has few tokens."""
        if (
            x.dtype not in _DTYPES
            or (device := x.device.type) not in DEVICES
            or held is not current()
            or torch.is_autocast_enabled(device)
            or type(weight) not in _PLAIN
            or weight.layout is not torch.strided
            or not weight.is_contiguous()
        ):
            return NotImplemented
        arguments = tuple.__new__(_Arguments, (x, weight, bias, *_NOTHING_ELSE))
        try:
            result = _native.flat_project(arguments, inplace=False, guard=True)
        except (TypeError, ValueError):  # torch takes it, or has an error of its own
            return NotImplemented
        self.fused = self.fused or result is not NotImplemented
        return result
