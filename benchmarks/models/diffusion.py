"""diffusers' Flux at 1024 x 1024 and Wan 1.3B at 480p on a GPU, stock and patched.

    python -m benchmarks diffusion

bf16, random weights, batch 1. The first table is the GPU's time for the q/k norms and rotation of
one block: the model's own attention processor, with its projections and its attention taken out.
torch.compile gets the same code, and the faster of its defaults and `combo_kernels`.
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from benchmarks.common.harness import default_device, describe, device_time, print_table
from benchmarks.models.timing import milliseconds
from ropekit import hf

TEXT = 512
BLOCKS = "Flux, double-stream", "Flux, single-stream", "Wan 1.3B"


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _build(kind: Any, **settings: Any) -> Any:
    """In bf16 from the start. As with `from_pretrained`, Wan's table stays fp32."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        return kind(**settings).eval().requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)


def flux(side: int = 64, layers: tuple[int, int] = (19, 38)) -> tuple[Any, dict[str, Any]]:
    model = _build(
        diffusers.FluxTransformer2DModel, num_layers=layers[0], num_single_layers=layers[1]
    )
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(side * 1.0), torch.arange(side * 1.0))
    return model, {
        "hidden_states": _random(1, side * side, 64),
        "encoder_hidden_states": _random(1, TEXT, 4096),
        "pooled_projections": _random(1, 768), "timestep": torch.rand(1),
        "img_ids": grid, "txt_ids": torch.zeros(TEXT, 3),
    }  # fmt: skip


def wan(frames: int = 21, layers: int = 30) -> tuple[Any, dict[str, Any]]:
    """21 latent frames of 60 x 104 are 81 frames of 480 x 832."""
    model = _build(
        diffusers.WanTransformer3DModel, num_attention_heads=12, ffn_dim=8960, num_layers=layers
    )
    return model, {
        "hidden_states": _random(1, 16, frames, 60, 104), "timestep": torch.rand(1),
        "encoder_hidden_states": _random(1, TEXT, 4096),
    }  # fmt: skip


class Given(nn.Module):
    """Stands for a projection whose result is already there."""

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.result = nn.Buffer(_random(1, tokens, width))

    def forward(self, _: Tensor) -> Tensor:
        return self.result


_operands: list[Tensor] = []


def _keep_operands(query: Tensor, key: Tensor, *_: Any, **__: Any) -> Tensor:
    _operands[:] = query, key
    return query


def _attention(block: str) -> tuple[nn.Module, tuple[Any, ...]]:
    """A block's attention module with nothing left but norms and rotation, and its arguments."""
    if block.startswith("Flux"):
        model, inputs = flux(layers=(1, 1))
        table = model.pos_embed(torch.cat((inputs["txt_ids"], inputs["img_ids"])))
        double = "double" in block
        blocks = model.transformer_blocks if double else model.single_transformer_blocks
        attention = blocks[0].attn
        tokens = len(inputs["img_ids"]) + TEXT * (not double)
    else:
        model, inputs = wan(layers=1)
        table, attention, double = model.rope(inputs["hidden_states"]), model.blocks[0].attn1, False
        tokens = table[0].shape[1]
    width = attention.to_q.out_features
    streams = {"to_{}": tokens, "add_{}_proj": TEXT} if double else {"to_{}": tokens}
    for pattern, count in streams.items():
        for name in "qkv":  # v is narrow, so that joining its streams costs nothing
            given = Given(count, 128 * (1 if double else 12) if name == "v" else width)
            setattr(attention, pattern.format(name), given)
    attention.to_out = nn.ModuleList([nn.Identity(), nn.Identity()])
    attention.to_add_out = nn.Identity()
    return attention, (_random(1, tokens, 8), _random(1, TEXT, 8) if double else None, None, table)


def prepare(block: str, device: str) -> dict[str, Callable[[], object]]:
    """Each variant's call, compiled and checked."""
    with torch.device(device):  # only here: under this mode torch.compile breaks its graph
        attention, arguments = _attention(block)
    patched = copy.deepcopy(attention)
    report = hf.patch(patched)
    variants: dict[str, Any] = {"stock": attention, "ropekit": patched}
    for name, combo in ("compiled", False), ("combo", True):
        options: Any = {"combo_kernels": combo}
        variants[name] = torch.compile(attention, fullgraph=True, dynamic=False, options=options)
    home = vars(sys.modules[type(attention).__module__])

    def run(module: Any) -> list[Tensor]:
        attend, home["dispatch_attention_fn"] = home["dispatch_attention_fn"], _keep_operands
        try:
            module(*arguments)
        finally:
            home["dispatch_attention_fn"] = attend
        return list(_operands)

    expected = run(attention)
    for module in variants.values():
        torch.testing.assert_close(run(module), expected, rtol=0.02, atol=0.05)
    assert not report.left + report.fallbacks, report
    return {name: functools.partial(run, module) for name, module in variants.items()}


def block_row(block: str, calls: dict[str, Callable[[], object]], device: str) -> list[Any]:
    moved = 2 * sum(x.nbytes for x in _operands)
    times = {name: device_time([call], moved, device) for name, call in calls.items()}
    stock, compiled, ours = times["stock"], min(times["compiled"], times["combo"]), times["ropekit"]
    return [block, stock, compiled, ours, stock / ours, compiled / ours]


def step_row(name: str, build: Callable[[], Any], device: str, rounds: int) -> list[Any]:
    with torch.device(device):
        model, inputs = build()
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):  # the first round warms up
        times[0].append(milliseconds(lambda: model(**inputs)))
        report = hf.patch(model)
        model(**inputs)
        times[1].append(milliseconds(lambda: model(**inputs)))
        assert not report.fallbacks, report
        hf.unpatch(model)
    stock, ours = (statistics.median(each[1:]) for each in times)
    return [name, stock, ours, stock / ours]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, device = parser.parse_args().rounds, default_device()
    print(f"{describe(device)}, diffusers {diffusers.__version__}")
    rows = [block_row(block, prepare(block, device), device) for block in BLOCKS]
    header = ["", "stock", "torch.compile", "ropekit", "over stock", "over torch.compile"]
    print_table("q/k norms and rotation of one block, µs", header, rows)
    rows = [step_row("Flux", flux, device, rounds), step_row("Wan 1.3B", wan, device, rounds)]
    print_table("One step of the transformer, ms", ["", "stock", "ropekit", "speed-up"], rows)
