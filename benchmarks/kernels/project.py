"""The projections on a few tokens, beside the framework's product alone and the separate calls.

Each contender runs through enough layers with weights of their own that these come from memory. On
a GPU the layers make one CUDA graph. They run back to back, and again with an elementwise kernel
that writes x before each, whose own time is taken off. The floor is the weights' time at the rate
of a large copy.
"""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import harness, in_model, report, workers
from benchmarks.common.harness import Call
from benchmarks.common.timing import FLOOR, MIB, OURS, Times
from benchmarks.workloads import assert_near
from benchmarks.workloads.projections import APART, MODELS, PACKED, PARTS, PRODUCT, Layer, Model

TOKENS = {"cuda": (1, 4, 8, 16), "cpu": (1, 2, 4)}
STREAMED_BYTES = 200 * MIB  # at least: four times an H100's L2
LEAST_LAYERS = {"cuda": 8, "cpu": 1}  # over which a graph's own launch is spread
BETWEEN = " between"


@dataclass(frozen=True)
class Task:
    case: str
    model: Model
    part: str
    tokens: int
    dtype: torch.dtype
    device: str
    threads: int
    rounds: int

    @property
    def size(self) -> str:
        return report.size_name(self.tokens)


def _layer_count(elements: int, dtype: torch.dtype, device: str) -> int:
    return max(LEAST_LAYERS[device], math.ceil(STREAMED_BYTES / (elements * dtype.itemsize)))


@cache
def _pool(dtype: torch.dtype, device: str) -> Tensor:
    """Random weights, enough for any case."""
    sizes = (math.prod(part.shape(model)) for part in PARTS.values() for model in MODELS.values())
    count = max(size * _layer_count(size, dtype, device) for size in sizes)
    return torch.empty(count, dtype=dtype, device=device).uniform_(-0.03, 0.03)


@cache
def _time_per_byte(device: str, threads: int) -> float:
    moved = STREAMED_BYTES * (4 if device == "cuda" else 1)
    return harness.copy_time(moved, device) / moved


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def measure(task: Task) -> Times:
    torch.set_num_threads(task.threads)
    part = PARTS[task.part]
    rows, hidden = part.shape(task.model)
    count = _layer_count(rows * hidden, task.dtype, task.device)
    weights = _pool(task.dtype, task.device)[: count * rows * hidden].view(count, rows, hidden)
    x = torch.randn(task.tokens, hidden, dtype=task.dtype, device=task.device)
    layers = [part.contenders(Layer(task.model, x, weight)) for weight in weights]
    results: dict[str, Any] = {name: call() for name, call in layers[0].items()}
    for name in PACKED, APART:
        assert_near(results[OURS], results[name])

    runs = {name: [layer[name] for layer in layers] for name in layers[0]}
    if task.device == "cuda":
        for name, calls in list(runs.items()):
            runs[name + BETWEEN] = [step for call in calls for step in (x.neg_, call)]
        runs[BETWEEN] = [x.neg_] * count
    warm_up = partial(_run, list(layers[0].values()))
    graphs = [partial(_run, calls) for calls in runs.values()]
    durations = np.array(in_model.time_in_turns(graphs, warm_up, task.rounds, x.device)) / count
    each = dict(zip(runs, durations.T, strict=True))
    elementwise = each.pop(BETWEEN, 0)
    times = {
        name: float(np.median(rounds - elementwise * name.endswith(BETWEEN)))
        for name, rounds in each.items()
    }
    return times | {FLOOR: weights[0].nbytes * _time_per_byte(task.device, task.threads)}


def _print_table(results: report.Report, title: str, suffix: str) -> None:
    def own(times: Times) -> Times:
        return {name: times[name + suffix] for name in (OURS, PRODUCT, PACKED, APART)}

    def cells(times: Times) -> list[float]:
        return [times[OURS] / times[PRODUCT], *(times[x] / times[OURS] for x in (PACKED, APART))]

    chosen = {
        case: {size: own(times) for size, times in by_size.items()}
        for case, by_size in results.times.items()
    }
    columns = [f"/ {PRODUCT}", f"x {PACKED}", f"x {APART}"]
    report.Report(results.machine, chosen).print_table(title, columns, cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, nargs="+", help="on the CPU; by default 1 and all")
    parser.add_argument("--rounds", type=int, default=9, help="timings of each contender")
    report.add_options(parser)
    options = parser.parse_args()
    device, dtype = options.device, getattr(torch, options.dtype)
    pools = options.threads or sorted({1, workers.CORES})
    tasks = [
        Task(case, model, part, tokens, dtype, device, threads, options.rounds)
        for threads in (pools if device == "cpu" else [1])
        for part in PARTS
        for name, model in MODELS.items()
        for case in [
            f"{part} {name}" + f", {threads} thread{'s' * (threads > 1)}" * (device == "cpu")
        ]
        if re.search(options.only, case)
        for tokens in options.tokens or TOKENS[device]
    ]
    results = report.collect(None, measure, tasks, options)
    _print_table(results, "Back to back ('x' is a speed-up)", "")
    if device == "cuda":
        _print_table(results, "Between elementwise kernels", BETWEEN)
    results.exit()
