"""Times what a call adds between two matrix products, where a model runs it.

Back to back, small launches overlap each other and find their weights and code in the caches.
Here each layer streams weights of its own through a projection, the call reads what that has just
written, and a small product reads the call's output. The layers make one CUDA graph, and the call's
time is the difference from the same graph without it.
"""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.common.harness import Call

LAYERS = 24
LAYER_WEIGHTS = 6144 * 4096  # Qwen3-8B's QKV projection, which is about as large as an H100's L2.
MAX_HIDDEN = 8192
READER_OUTPUTS = 128
ALIGNMENT = 8  # cuBLAS has its fast kernels for rows that are multiples of 16 bytes.
# The products are in bf16 whatever the call's dtype. Their bits are sound in fp16 and fp32 too.
DTYPE = torch.bfloat16
ROUNDS_PER_BATCH = 16
# Replays stop once every standard error is below either: microseconds, or a share of the time.
ENOUGH, ENOUGH_SHARE = 0.0125, 0.002


class Site(NamedTuple):
    """One layer's call, and the inputs that its projection writes."""

    call: Call
    fresh: Sequence[Tensor]


class Estimate(NamedTuple):
    time: float
    error: float


def _memory(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=DTYPE, device=x.device).set_(x.untyped_storage())


def _matrix(x: Tensor, tokens: int, width: int | None = None) -> Tensor:
    """The start of the memory under x, so that no product depends on a contender's layout."""
    memory = _memory(x)
    width = (width or len(memory) // tokens) // ALIGNMENT * ALIGNMENT
    return memory[: tokens * width].view(tokens, width)


def _first(result: Any) -> Tensor:
    first: Tensor = result if isinstance(result, Tensor) else result[0]
    return first


def elementwise(fresh: Sequence[Tensor]) -> Site:
    """The floor: a kernel that only negates the projection's output in place."""
    return Site(_memory(fresh[0]).neg_, fresh)


@cache
def _weights(device: torch.device) -> Tensor:
    return torch.randn(LAYERS, LAYER_WEIGHTS, dtype=DTYPE, device=device)


def _projections(fresh: Sequence[Tensor], tokens: int, layer: int) -> list[Call]:
    """One product for each allocation: one if q, k and v are packed, and three if they are not."""
    distinct = {x.untyped_storage().data_ptr(): x for x in fresh}
    outputs = [_matrix(x, tokens) for x in distinct.values()]
    widths, device = [x.shape[1] for x in outputs], outputs[0].device
    hidden = min(MAX_HIDDEN, LAYER_WEIGHTS // sum(widths) // ALIGNMENT * ALIGNMENT)
    weights = _weights(device)[layer, : sum(widths) * hidden].view(-1, hidden).split(widths)
    x = _activations(tokens, hidden, device)
    return [partial(torch.mm, x, w.T, out=out) for w, out in zip(weights, outputs, strict=True)]


@cache
def _activations(rows: int, width: int, device: torch.device) -> Tensor:
    """Scaled so that a product with `_weights` is standard normal."""
    return torch.randn(rows, width, dtype=DTYPE, device=device) * float(width**-0.5)


class _Model:
    """The layers around one contender's calls or, with `calling` off, the products alone."""

    def __init__(self, sites: Sequence[Site], tokens: int, read: int, calling: bool) -> None:
        self.sites, self.tokens, self.read, self.calling = sites, tokens, read, calling
        self.device = sites[0].fresh[0].device
        self.projections = [_projections(site.fresh, tokens, i) for i, site in enumerate(sites)]
        self.reader = _activations(READER_OUTPUTS, read, self.device).T
        self.result = torch.empty(tokens, READER_OUTPUTS, dtype=DTYPE, device=self.device)

    def run(self, layers: int = LAYERS) -> None:
        for site, projections in zip(self.sites[:layers], self.projections, strict=False):
            for project in projections:
                project()
            output = _first(site.call()) if self.calling else site.fresh[0]
            torch.mm(_matrix(output, self.tokens, self.read), self.reader, out=self.result)


def _capture(run: Call, device: torch.device) -> Call:
    if device.type == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph() would also collect garbage, which takes longer than the measurement.
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    return graph.replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


@contextmanager
def _capturable(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    if device.type == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield
    torch.cuda.synchronize()


def _durations(replays: Sequence[Call], device: torch.device) -> list[float]:
    """Of each replay in microseconds. A GPU runs them with no pause, since the host is ahead."""
    if device.type == "cpu":
        marks = [time.perf_counter()]
        for replay in replays:
            replay()
            marks.append(time.perf_counter())
        return [(end - start) * 1e6 for start, end in itertools.pairwise(marks)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]
    events[0].record()
    for replay, event in zip(replays, events[1:], strict=True):
        replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def _batch(replays: Sequence[Call], round_count: int, device: torch.device) -> list[list[float]]:
    """Each replay's duration in each round. Shuffling spreads drift and neighbours over all."""
    count = len(replays)
    order = [i for _ in range(1 + round_count) for i in random.sample(range(count), count)]
    durations = _durations([replays[i] for i in order], device)
    rounds = [[0.0] * count for _ in range(1 + round_count)]
    for place, (i, duration) in enumerate(zip(order, durations, strict=True)):
        rounds[place // count][i] = duration
    return rounds[1:]  # The first began on an idle device.


def time_in_turns(
    runs: Sequence[Call], warm_up: Call, round_count: int, device: torch.device
) -> list[list[float]]:
    """Each run's duration in each round. On a GPU each is a CUDA graph."""
    with _capturable(device):
        warm_up()
        return _batch([_capture(run, device) for run in runs], round_count, device)


def _estimate(rounds: Sequence[Sequence[float]], with_call: int, without: int) -> Estimate:
    added = [(each[with_call] - each[without]) / LAYERS for each in rounds]
    low, median, high = np.percentile(added, [25, 50, 75]).tolist()
    return Estimate(median, 0.93 * (high - low) / len(added) ** 0.5)  # as for a normal sample


def added_times(
    contenders: Mapping[str, Sequence[Site]], tokens: int, seconds: float
) -> dict[str, Estimate]:
    """Takes a site for each layer. Replays for up to about `seconds` for each contender."""
    firsts = [sites[0] for sites in contenders.values()]
    device = firsts[0].fresh[0].device
    sizes = [x.nbytes for site in firsts for x in (_first(site.call()), site.fresh[0])]
    read = min(sizes) // DTYPE.itemsize // tokens // ALIGNMENT * ALIGNMENT

    models = [_Model(sites, tokens, read, calling=True) for sites in contenders.values()]
    baselines: dict[int, int] = {}  # Contenders on the same buffers share one.
    for sites in contenders.values():
        if (address := sites[0].fresh[0].data_ptr()) not in baselines:
            baselines[address] = len(models)
            models.append(_Model(sites, tokens, read, calling=False))

    with _capturable(device):
        for model in models:
            model.run(layers=1)  # cuBLAS sets up for each stream and shape outside a capture
        replays = [_capture(model.run, device) for model in models]
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + seconds * len(contenders)
        while True:
            rounds += _batch(replays, ROUNDS_PER_BATCH, device)
            estimates = {
                name: _estimate(rounds, i, baselines[site.fresh[0].data_ptr()])
                for i, (name, site) in enumerate(zip(contenders, firsts, strict=True))
            }
            settled = len(rounds) > ROUNDS_PER_BATCH and all(
                error < max(ENOUGH, ENOUGH_SHARE * added) for added, error in estimates.values()
            )
            if settled or time.perf_counter() > deadline:
                break
    _activations.cache_clear()
    return estimates
