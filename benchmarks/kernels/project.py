"""The projections on a few tokens, beside the framework's product alone and the separate calls.

Each contender runs through enough layers with weights of their own that these come from memory. On
a GPU the layers make one CUDA graph. One projection's calls run back to back. Whole layers run the
four in a chain, with an elementwise kernel for attention. A projection's time in a layer, taken on
a GPU, is what the chain loses without it. The floor is the weights' time at the rate of a large
copy.
"""

from __future__ import annotations

import argparse
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import harness, in_model, report, workers
from benchmarks.common.timing import FLOOR, MIB, OURS, Times
from benchmarks.workloads import assert_near
from benchmarks.workloads.projections import (
    APART,
    MODELS,
    PACKED,
    PARTS,
    PRODUCT,
    Layer,
    Model,
    Step,
)

CONTENDERS = OURS, PRODUCT, PACKED, APART
TOKENS = {"cuda": (1, 4, 8, 16), "cpu": (1, 2, 4)}
STREAMED_BYTES = 200 * MIB  # at least: four times an H100's L2
LEAST_LAYERS = {"cuda": 8, "cpu": 1}  # over which a graph's own launch is spread
LAYER = "layer"  # in a projection's place: all four
IN_LAYER = " in a layer"


@dataclass(frozen=True)
class Setting:
    model: Model
    tokens: int
    dtype: torch.dtype
    device: str
    threads: int
    rounds: int

    def random(self, width: int) -> Tensor:
        return torch.randn(self.tokens, width, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Task:
    case: str
    part: str
    setting: Setting

    @property
    def size(self) -> str:
        return report.size_name(self.setting.tokens)


def _elements(model: Model, part: str) -> int:
    return sum(math.prod(PARTS[name].shape(model)) for name in (PARTS if part == LAYER else [part]))


def _layer_count(elements: int, dtype: torch.dtype, device: str) -> int:
    return max(LEAST_LAYERS[device], math.ceil(STREAMED_BYTES / (elements * dtype.itemsize)))


@cache
def _pool(dtype: torch.dtype, device: str) -> Tensor:
    """Random weights, enough for any case."""
    sizes = (_elements(model, part) for part in (*PARTS, LAYER) for model in MODELS.values())
    count = max(size * _layer_count(size, dtype, device) for size in sizes)
    return torch.empty(count, dtype=dtype, device=device).uniform_(-0.03, 0.03)


def _weights(setting: Setting, part: str) -> Tensor:
    """A row for each layer."""
    size = _elements(setting.model, part)
    count = _layer_count(size, setting.dtype, setting.device)
    return _pool(setting.dtype, setting.device)[: count * size].view(count, size)


def _steps(model: Model, part: str, stream: Tensor, weight: Tensor) -> dict[str, Step]:
    return PARTS[part].contenders(Layer(model, stream, weight.view(PARTS[part].shape(model))))


@cache
def _time_per_byte(device: str, threads: int) -> float:
    moved = STREAMED_BYTES * (4 if device == "cuda" else 1)
    return harness.copy_time(moved, device) / moved


def _time(
    setting: Setting, runs: Mapping[Any, Callable[[Any], object]], layers: Sequence[Any]
) -> dict[Any, Any]:
    """Each run's time for one layer, in each round."""

    def warm_up() -> None:
        for run in runs.values():
            run(layers[:1])

    graphs = [partial(run, layers) for run in runs.values()]
    rounds = in_model.time_in_turns(graphs, warm_up, setting.rounds, torch.device(setting.device))
    return dict(zip(runs, np.array(rounds).T / len(layers), strict=True))


def back_to_back(setting: Setting, part: str) -> Times:
    model = setting.model
    x, stream = setting.random(PARTS[part].shape(model)[1]), setting.random(model.hidden)
    weights = _weights(setting, part)
    results = [
        _steps(model, part, stream.clone(), weights[0])[name](x) for name in (OURS, PACKED, APART)
    ]
    for other in results[1:]:
        assert_near(results[0], other)

    def run(name: str, layers: Sequence[dict[str, Step]]) -> None:
        for steps in layers:
            steps[name](x)

    layers = [_steps(model, part, stream, weight) for weight in weights]
    times = _time(setting, {name: partial(run, name) for name in CONTENDERS}, layers)
    return {name: float(np.median(rounds)) for name, rounds in times.items()}


@cache
def in_layers(setting: Setting, each_part: bool) -> dict[str, Times]:
    """The time of a whole layer and, with `each_part`, what each projection adds to it."""
    model = setting.model
    stream = setting.random(model.hidden)
    attention, mlp = setting.random(model.heads * model.width), setting.random(model.intermediate)
    # What stands for a projection's result where it is left out.
    spare = {"qkv": attention, "output": stream, "gate": mlp, "down": stream}

    def run(name: str, without: str | None, layers: Sequence[Mapping[str, Any]]) -> None:
        x = stream
        for layer in layers:
            for part, like in spare.items():
                # A packed product's result is wider. Its start serves.
                x = like if part == without else layer[part][name](x)
                x = x.view(-1)[: like.numel()].view_as(like)
                if part == "qkv":
                    x = -x

    sizes = [_elements(model, part) for part in PARTS]
    layers = [
        {p: _steps(model, p, stream, w) for p, w in zip(PARTS, weights.split(sizes), strict=True)}
        for weights in _weights(setting, LAYER)
    ]
    parts = list(PARTS) if each_part else []
    keys = itertools.product(CONTENDERS, (None, *parts))
    times = _time(setting, {key: partial(run, *key) for key in keys}, layers)
    return {
        part: {
            name: float(np.median(times[name, None] - times.get((name, part), 0)))
            for name in CONTENDERS
        }
        for part in (*parts, LAYER)
    }


def measure(task: Task) -> Times:
    setting, part = task.setting, task.part
    torch.set_num_threads(setting.threads)
    on_gpu = setting.device == "cuda"
    times = in_layers(setting, on_gpu)[part] if part == LAYER else back_to_back(setting, part)
    if on_gpu:
        times = times | {name + IN_LAYER: t for name, t in in_layers(setting, True)[part].items()}
    size = _elements(setting.model, part) * setting.dtype.itemsize
    return times | {FLOOR: size * _time_per_byte(setting.device, setting.threads)}


def _print_table(results: report.Report, title: str, suffix: str) -> None:
    def own(times: Times) -> Times:
        return {name: times[name + suffix] for name in CONTENDERS}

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
        Task(case, part, Setting(model, tokens, dtype, device, threads, options.rounds))
        for threads in (pools if device == "cpu" else [1])
        for part in (*PARTS, LAYER)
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
        _print_table(results, "In a layer", IN_LAYER)
    results.exit()
