"""Norm + rotation of q and k, forward and backward, beside Liger's separate kernels.

    python -m benchmarks training

bf16, 32 query and 8 KV heads of 128, one table row for each token, gradients of both weights.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.common import harness

HEADS, KV_HEADS, WIDTH, EPS = 32, 8, 128, 1e-6


def with_ropekit(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Any:
    table = rk.Table(cos[..., : WIDTH // 2], sin[..., : WIDTH // 2])
    norms = (rk.Norm(weight, EPS, round_before_weight=True) for weight in (wq, wk))
    return rk.rope(q, k, table, None, next(norms), next(norms), rounding="stepwise")


def with_torch(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def one(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        x = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)
        a, b = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat((-b, a), -1) * sin[:, :, None]

    return one(q, wq), one(k, wk)


def with_liger(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm, liger_rope

    q, k = (liger_rms_norm(x, weight, EPS).transpose(1, 2) for x, weight in ((q, wq), (k, wk)))
    return tuple(x.transpose(1, 2) for x in liger_rope(q, k, cos, sin))


def make_inputs(tokens: int, device: str) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, device=device, dtype=torch.bfloat16)

    shapes = (1, tokens, HEADS, WIDTH), (1, tokens, KV_HEADS, WIDTH)
    leaves = [random(*shape).requires_grad_() for shape in (*shapes, (WIDTH,), (WIDTH,))]
    angles = random(1, tokens, WIDTH // 2).repeat(1, 1, 2)
    return leaves, [angles.cos(), angles.sin()], [random(*shape) for shape in shapes]


def step(
    function: Callable[..., Any], leaves: list[Tensor], table: list[Tensor], upstream: list[Tensor]
) -> tuple[Tensor, ...]:
    outputs = function(*leaves, *table)
    return (*outputs, *torch.autograd.grad(outputs, leaves, upstream))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 2048, 4096, 16384, 65536])
    sizes, device = parser.parse_args().tokens, harness.default_device()
    print(harness.describe(device))
    variants = {"PyTorch": with_torch}
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        variants["Liger"] = with_liger
    variants["ropekit"] = with_ropekit

    rows: dict[str, list[list[Any]]] = {}
    for tokens in sizes:
        sets = [make_inputs(tokens, device) for _ in range(3)]
        leaves, table, upstream = sets[0]
        expected = step(with_torch, leaves, table, upstream)
        for name, function in variants.items():  # Liger overwrites the incoming gradients
            actual = step(function, leaves, table, [each.clone() for each in upstream])
            for ours, theirs in zip(actual, expected, strict=True):
                assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm(), name
        del expected, actual
        timers: dict[str, Callable[..., float]] = {"on the CPU": harness.cpu_time}
        if device == "cuda":
            moved = 5 * tokens * (HEADS + KV_HEADS) * WIDTH * 2
            timers = {
                "called from Python": partial(harness.eager_time, seconds=0.1),
                "under a CUDA graph": partial(harness.graph_time, moved_bytes=moved),
            }
        for title, timer in timers.items():
            times = [timer([partial(step, f, *each) for each in sets]) for f in variants.values()]
            rows.setdefault(title, []).append([tokens, *times, min(times[:-1]) / times[-1]])
    for title, lines in rows.items():
        header = ["tokens", *variants, "best peer / ropekit"]
        harness.print_table(f"Forward + backward, us, {title}", header, lines)
