"""Whole transformers models on a GPU: stock, with Liger's rope and rms_norm, and patched.

    python -m benchmarks models [--shapes 0.6B 8B] [--modes eager compile compile-decode]
    python -m benchmarks models --baseline FOLDER

bf16, SDPA, random weights. The variants share one set of weights and take turns. torch.compile
sees the same graph patched or not, so each compiled mode has one column. `--baseline` compares the
patched model with the one of another build, whose `ropekit` package lies in FOLDER.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from types import MethodType
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3

from benchmarks.common.harness import default_device, describe, print_table
from benchmarks.models.timing import milliseconds
from ropekit import hf

# hidden size, MLP size, layers, query heads, vocabulary, tied embeddings
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, 151936, True),
    "8B": (4096, 12288, 36, 32, 151936, False),
    "tiny": (64, 128, 2, 8, 512, True),
}
PROMPT, STEPS = 128, 12


def build(shape: str, device: str) -> Any:
    hidden, mlp, layers, heads, vocabulary, tied = SHAPES[shape]
    settings: dict[str, Any] = {
        "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": vocabulary, "tie_word_embeddings": tied,
    }  # fmt: skip
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen3Config(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextlib.contextmanager
def with_ropekit(model: Any) -> Iterator[None]:
    report = hf.patch(model)
    yield
    hf.unpatch(model)
    assert not report.left, report
    assert not report.fallbacks, report


@contextlib.contextmanager
def with_liger(model: Any) -> Iterator[None]:
    """What Liger's own patcher installs for rope=True and rms_norm=True, but reversibly."""
    from liger_kernel.transformers.rms_norm import LigerRMSNorm
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    with contextlib.ExitStack() as stack:
        swap = mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", liger_rotary_pos_emb)
        stack.enter_context(swap)
        for module in model.modules():
            if isinstance(module, modeling_qwen3.Qwen3RMSNorm):
                settings = {"offset": 0.0, "casting_mode": "llama", "in_place": True}
                forward = MethodType(LigerRMSNorm.forward, module)
                swap_norm = mock.patch.dict(vars(module), settings, row_mode=None, forward=forward)
                stack.enter_context(swap_norm)
        yield


@torch.no_grad()
def decode(model: Any, ids: torch.Tensor) -> float:
    """Greedy steps at batch 1 on the default dynamic cache, per token."""
    output = model(ids[:, :PROMPT], logits_to_keep=1)

    def steps() -> None:
        step = output
        for _ in range(STEPS):
            step = model(step.logits.argmax(-1), past_key_values=step.past_key_values)

    return milliseconds(steps) / STEPS


@torch.no_grad()
def prefill(model: Any, ids: torch.Tensor) -> float:
    return milliseconds(lambda: model(ids, logits_to_keep=1))


def train_layers(model: Any, ids: torch.Tensor) -> float:
    """The decoder alone, with a loss on its hidden states."""
    model.zero_grad()
    return milliseconds(lambda: model.model(ids, use_cache=False)[0].float().mean().backward())


def train(model: Any, ids: torch.Tensor) -> float:
    model.zero_grad()
    return milliseconds(lambda: model(ids, labels=ids, use_cache=False).loss.backward())


TASKS = {
    "decode, ms/token": decode,
    "prefill, ms": prefill,
    "forward + backward, decoder, ms": train_layers,
    "forward + backward, with head and loss, ms": train,
}


@torch.no_grad()
def check(model: Any, ids: torch.Tensor, variants: dict[str, Any]) -> None:
    outputs = {}
    for name, variant in variants.items():
        with variant(model):
            outputs[name] = model(ids[:, :PROMPT]).logits.float()
    for name, output in outputs.items():
        error = float((output - outputs["stock"]).norm() / outputs["stock"].norm())
        assert error < 0.1, f"{name}'s logits are off by {error}"


def eager(shape: str, ids: torch.Tensor, rounds: int) -> None:
    model, gpu = build(shape, str(ids.device)), ids.is_cuda
    variants: dict[str, Callable[[Any], AbstractContextManager[Any]]] = {
        "stock": contextlib.nullcontext
    }
    if gpu and importlib.util.find_spec("liger_kernel"):
        variants["Liger"] = with_liger
    variants["ropekit"] = with_ropekit
    check(model, ids, variants)

    rows: list[list[Any]] = []
    for title, task in TASKS.items():
        times: dict[str, list[float]] = {name: [] for name in variants}
        peaks = {}
        for name, variant in list(variants.items()) * 2:
            with variant(model):
                task(model, ids)  # warms up
                if gpu:
                    torch.cuda.reset_peak_memory_stats()
                times[name] += [task(model, ids) for _ in range(rounds)]
                peaks[name] = torch.cuda.max_memory_allocated() / 2**30 if gpu else None
        model.zero_grad()
        medians = [statistics.median(each) for each in times.values()]
        rows.append([title, *medians, medians[0] / medians[-1]])
        if title.startswith("forward"):
            rows.append(["    its peak memory, GiB", *peaks.values(), None])
    print_table(f"Qwen3-{shape}, {ids.shape[1]:,} tokens", ["", *variants, "speed-up"], rows)


def compiled(shape: str, ids: torch.Tensor, rounds: int) -> None:
    """Each decoder layer under torch.compile, which costs one layer's compile time."""
    model = build(shape, str(ids.device))
    hf.patch(model)
    tasks = {title: task for title, task in TASKS.items() if task is not decode}
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    # A cache would recompile for every layer's index.
    model.forward = functools.partial(model.forward, use_cache=False)
    rows = []
    for title, task in tasks.items():
        task(model, ids)
        rows.append([title, statistics.median(task(model, ids) for _ in range(2 * rounds))])
    print_table(f"Qwen3-{shape}, each layer under torch.compile", ["", "patched"], rows)


@torch.no_grad()
def compiled_decode(shape: str, ids: torch.Tensor, rounds: int) -> None:
    """The whole step as a CUDA graph on a static cache, as generate() compiles it."""
    model = build(shape, str(ids.device))
    hf.patch(model)
    cache = transformers.StaticCache(model.config, PROMPT + STEPS * (2 * rounds + 1))
    token = model(ids[:, :PROMPT], past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
    step = torch.compile(model, mode="reduce-overhead", fullgraph=True)

    def steps() -> None:
        last = token
        for _ in range(STEPS):
            last = step(last, past_key_values=cache).logits.argmax(-1)

    steps()
    per_token = statistics.median(milliseconds(steps) for _ in range(2 * rounds)) / STEPS
    rows = [["decode, ms/token", per_token]]
    print_table(f"Qwen3-{shape}, torch.compile with CUDA graphs", ["", "patched"], rows)


@functools.cache
def _patched(shape: str, tokens: int) -> tuple[Any, torch.Tensor]:
    model = build(shape, default_device())
    hf.patch(model)
    return model, torch.randint(512, (1, tokens), device=model.device)


def _turn(folder: Path, shape: str, tokens: int, title: str) -> list[float]:
    """Runs in the process of one build, and leaves the GPU's memory to the other."""
    assert Path(hf.__file__).is_relative_to(folder), f"{hf.__file__} was imported, not {folder}'s"
    model, ids = _patched(shape, tokens)
    times = [TASKS[title](model, ids) for _ in range(3)]
    model.zero_grad()
    torch.cuda.empty_cache()
    return times[1:]


def against(baseline: Path, shape: str, tokens: int, rounds: int) -> None:
    """Each build has a process of its own, and they take turns."""
    with contextlib.ExitStack() as stack:
        pools = []
        for folder in baseline.resolve(), Path(hf.__file__).parents[2]:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.object(sys, "path", [str(folder), *sys.path]):
                stack.enter_context(pool).submit(default_device)  # starts it, with this path
            pools.append((pool, folder))
        rows = []
        for title in TASKS:
            times: list[list[float]] = [[], []]
            for _ in range(rounds):
                for found, (pool, folder) in zip(times, pools, strict=True):
                    found += pool.submit(_turn, folder, shape, tokens, title).result()
            theirs, ours = map(statistics.median, times)
            rows.append([title, theirs, ours, theirs / ours])
    print_table(f"Qwen3-{shape}, {tokens:,} tokens", ["", "baseline", "patched", "speed-up"], rows)


MODES = {"eager": eager, "compile": compiled, "compile-decode": compiled_decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "8B"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["eager"])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    device = default_device()
    print(f"{describe(device)}, transformers {transformers.__version__}")
    ids = torch.randint(512, (1, arguments.tokens), device=device)
    for shape in arguments.shapes:
        if arguments.baseline:
            against(arguments.baseline, shape, arguments.tokens, arguments.rounds)
            continue
        for mode in arguments.modes:
            MODES[mode](shape, ids, arguments.rounds)


if __name__ == "__main__":
    main()
