"""Times exports in stock ONNX Runtime, and rewritten with ropekit.

python -m benchmarks onnx_models subgraph     # what the rewriter replaces in a layer of Qwen3-0.6B
python -m benchmarks onnx_models model        # the whole of that model, with random weights
python -m benchmarks onnx_models file A.onnx  # a decoder from optimum, beside its config.json
"""

import argparse
import dataclasses
import json
import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import ropekit as rk
import ropekit.onnx
from benchmarks.common import harness
from benchmarks.onnx.sessions import Bound, Setting, compare, repeated, repeated_inputs, title
from testing import onnx_decoders as decoders

HEADS, KV_HEADS, WIDTH = 16, 8, 128
SHARED = ("angles",)


class BeforeAttention(torch.nn.Module):
    """A Qwen3 layer from the projections' results to what attention reads."""

    def __init__(self, cache: bool, repeat: bool) -> None:
        from transformers.models.qwen3 import modeling_qwen3

        super().__init__()
        self.qwen3: Any = modeling_qwen3
        self.q_norm, self.k_norm = (self.qwen3.Qwen3RMSNorm(WIDTH) for _ in "qk")
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) / 8
        self.cache, self.repeat = cache, repeat

    def forward(self, angles: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # With -1 for the heads, the dynamo exporter would fuse less than it does in a model.
        q, k, v = (x.view(*x.shape[:2], x.shape[2] // WIDTH, WIDTH) for x in tensors[:3])
        doubled = torch.cat([angles, angles], -1)
        q, k = self.qwen3.apply_rotary_pos_emb(
            self.q_norm(q).transpose(1, 2),
            self.k_norm(k).transpose(1, 2),
            doubled.cos().to(q.dtype),
            doubled.sin().to(q.dtype),
        )
        if not self.cache:
            return [q, k]
        present = [
            torch.cat(pair, -2) for pair in ((tensors[3], k), (tensors[4], v.transpose(1, 2)))
        ]
        copies = [self.qwen3.repeat_kv(x, HEADS // KV_HEADS) for x in present if self.repeat]
        return [q, *present, *copies]


def layer_inputs(dtype: str, batch: int, tokens: int, cached: int) -> dict[str, Any]:
    shapes = {
        "q": (batch, tokens, HEADS * WIDTH),
        **dict.fromkeys("kv", (batch, tokens, KV_HEADS * WIDTH)),
        **dict.fromkeys(("past_k", "past_v"), (batch, KV_HEADS, cached, WIDTH)),
    }
    rng = np.random.default_rng(0)
    return {
        "angles": rng.standard_normal((batch, tokens, WIDTH // 2), np.float32),
        **{name: rng.standard_normal(s, np.float32).astype(dtype) for name, s in shapes.items()},
    }


def export_layer(
    folder: Path, route: str, dtype: str, cache: bool, repeat: bool
) -> onnx.ModelProto:
    path = folder / f"layer-{route}-{dtype}-{cache:d}{repeat:d}.onnx"
    if not path.exists():
        inputs = layer_inputs(dtype, 2, 5, 3)
        axes = {
            n: {0: "batch", **({2: "cached"} if "past" in n else {1: "tokens"})} for n in inputs
        }
        angles, *tensors = map(torch.from_numpy, inputs.values())
        outputs = [f"out{index}" for index in range(2 + cache + 2 * repeat)]
        torch.manual_seed(0)
        module = BeforeAttention(cache, repeat).to(getattr(torch, dtype))
        decoders.export_module(module, (angles, tensors), axes, outputs, route, path)
    return onnx.load(path)


def time_subgraphs(folder: Path, routes: list[str], dtype: str, setting: Setting) -> None:
    # The rewritten model has no repeated heads at all, since attention then reads them grouped.
    cases = [
        ("norm, rotation: 1 token", False, False, 1, 0),
        ("norm, rotation: 512 tokens", False, False, 512, 0),
        ("+ Concat: 1 token, 512 cached", True, False, 1, 512),
        ("+ Concat, repetition: 1 token, 512 cached", True, True, 1, 512),
        ("+ Concat, repetition: 512 tokens", True, True, 512, 0),
    ]
    rows = []
    for route in routes:
        for name, cache, repeat, tokens, cached in cases:
            stock = export_layer(folder, route, dtype, cache, repeat)
            ours = rk.onnx.optimize(export_layer(folder, route, dtype, cache, False))
            assert [node.op_type for node in ours.graph.node if node.domain] == ["rope"]
            # Many layers hide the cost of a run; few keep a CPU's operands cached, as in a model.
            layers = 4 if setting.device == "cpu" and tokens > 1 else 28
            inputs = repeated_inputs(layer_inputs(dtype, 1, tokens, cached), layers, SHARED)
            sizes = {"batch": 1, "tokens": tokens, "cached": cached}
            sessions = [setting.open(repeated(m, layers, SHARED), sizes) for m in (stock, ours)]
            pair = [Bound(session, inputs, setting.device) for session in sessions]
            slow, fast = compare(pair[0], pair[1], setting.seconds)
            rows.append([f"{route}: {name}", slow / layers, fast / layers, slow / fast])
    header = ["subgraph", "stock", "ropekit", "ratio"]
    harness.print_table(title(f"Microseconds per layer, {dtype}", setting), header, rows)


def time_model(folder: Path, route: str, dtype: str, setting: Setting, prefill: int) -> None:
    place = folder / f"qwen3-{route}-{dtype}"
    stock = place / "model.onnx"
    if not stock.exists():
        place.mkdir(exist_ok=True)
        model = decoders.random_decoder("qwen3", getattr(torch, dtype), **decoders.QWEN3_06B)
        decoders.export(model, route, stock)
        del model
    time_steps(stock, place, decoders.QWEN3_06B, dtype, setting, prefill)


def time_steps(
    stock: Path, folder: Path, sizes: dict[str, Any], dtype: str, setting: Setting, prefill: int
) -> None:
    ours = folder / f"ropekit-{setting.device}.onnx"
    rk.onnx.optimize(stock, device=setting.device, output=ours)
    config = types.SimpleNamespace(**sizes)
    rows = []
    sessions: list[Any] = []
    for tokens, cached in [(1, 64), (1, 512), *([(prefill, 0)] if prefill else [])]:
        axes = {"batch": 1, "tokens": tokens, "cached": cached, "total": tokens + cached}
        if setting.graph or not sessions:
            sessions = [setting.open(path, axes) for path in (stock, ours)]
        inputs = decoders.step_inputs(config, dtype, 1, tokens, cached)
        pair = [Bound(session, inputs, setting.device) for session in sessions]
        slow, fast = compare(pair[0], pair[1], 4 * setting.seconds, setting.slack)
        rows.append([f"{tokens} new, {cached} cached", slow / 1e3, fast / 1e3, slow / fast])
    header = ["tokens", "stock", "ropekit", "ratio"]
    what = f"Milliseconds per step, {stock.parent.name}/{stock.name}"
    harness.print_table(title(what, setting), header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("subgraph", "model", "file"))
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--routes", nargs="+", choices=decoders.ROUTES, default=decoders.ROUTES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prefill", type=int, default=128, help="tokens; 0 times decode only")
    parser.add_argument("--folder", type=Path, help="keeps the exports for the next run")
    parser.add_argument(
        "--slack", type=float, default=0, help="further relative error, for 8-bit activations"
    )
    arguments = parser.parse_args()
    plain = Setting(arguments.device, arguments.threads, slack=arguments.slack)
    settings = [plain] if plain.device == "cpu" else [plain, dataclasses.replace(plain, graph=True)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        if arguments.what == "file":
            for file in arguments.files:
                sizes = json.loads(file.with_name("config.json").read_text())
                time_steps(file, folder, sizes, arguments.dtype, plain, arguments.prefill)
            return
        for setting in settings:
            if arguments.what == "subgraph":
                time_subgraphs(folder, arguments.routes, arguments.dtype, setting)
                continue
            for route in arguments.routes:
                time_model(folder, route, arguments.dtype, setting, arguments.prefill)
