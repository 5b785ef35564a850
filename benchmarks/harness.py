"""Timing and printing that the benchmarks share. Every time is in microseconds per call."""

from __future__ import annotations

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch

import ropekit as rk

Call: TypeAlias = Callable[[], object]

REPLAYS = 9
MIN_SETS, MAX_SETS = 3, 12
ROTATED_BYTES = 40 << 20
MAX_GRAPH_CALLS = 240
GRAPH_BYTES = 2 << 30


def set_count(moved_bytes: int) -> int:
    """How many sets of buffers to rotate over, for a call that reads and writes `moved_bytes`.

    Small sets stay in a GPU's L2 cache together, as a projection's fresh output does. Large ones
    are evicted before they come round again.
    """
    return max(MIN_SETS, min(MAX_SETS, ROTATED_BYTES // max(moved_bytes, 1)))


def graph_time(calls: Sequence[Call], moved_bytes: int = 0) -> float:
    """The median of 9 replays of a CUDA graph that runs `calls` back to back, round after round.

    Give one call for each set of buffers. `moved_bytes` only shortens the graph of a large case.
    """
    rounds = max(2, min(MAX_GRAPH_CALLS, GRAPH_BYTES // max(moved_bytes, 1)) // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        # torch.cuda.graph() would also collect garbage, which takes longer than the measurement.
        graph.capture_begin()
        try:
            for call in list(calls) * rounds:
                call()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        graph.replay()
        graph.replay()
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
    stream.synchronize()
    times = [float(start.elapsed_time(end)) for start, end in itertools.pairwise(events)]
    del graph
    torch.cuda.empty_cache()
    return statistics.median(times) * 1e3 / (rounds * len(calls))


def _wall_time(calls: Sequence[Call], wait: Call, seconds: float) -> float:
    def run(rounds: int) -> float:
        sequence = list(calls) * rounds
        wait()
        start = time.perf_counter()
        for call in sequence:
            call()
        wait()
        return (time.perf_counter() - start) / rounds

    run(1)
    rounds = max(1, int(seconds / REPLAYS / run(1)))
    return statistics.median(run(rounds) for _ in range(REPLAYS)) * 1e6 / len(calls)


def eager_time(calls: Sequence[Call], seconds: float = 0.2) -> float:
    """Wall time of GPU calls made from Python with no graph: the median of 9 runs of many calls."""
    return _wall_time(calls, torch.cuda.synchronize, seconds)


def cpu_time(calls: Sequence[Call], seconds: float = 0.2) -> float:
    """Wall time of CPU calls: the median of 9 runs, which together take about `seconds`."""
    return _wall_time(calls, lambda: None, seconds)


def device_time(calls: Sequence[Call], moved_bytes: int, device: str) -> float:
    """`cpu_time` or `graph_time`, as the device asks."""
    return cpu_time(calls) if device == "cpu" else graph_time(calls, moved_bytes)


def copy_time(moved_bytes: int, device: str, sets: int | None = None) -> float:
    """The time of a copy that reads half of `moved_bytes` and writes the other half.

    On a GPU it is the faster of an elementwise kernel and a memcpy node.
    """
    count = max(moved_bytes // 8, 1)
    sources = [torch.rand(count, device=device) for _ in range(sets or set_count(moved_bytes))]
    pairs = [(source, torch.zeros_like(source)) for source in sources]
    ways = [[partial(target.copy_, source) for source, target in pairs]]
    if device != "cpu":
        ways.append([partial(torch.neg, source, out=target) for source, target in pairs])
    return min(device_time(calls, moved_bytes, device) for calls in ways)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def describe(device: str) -> str:
    """The hardware and the torch version, for the first line of a report."""
    if device == "cpu":
        name = f"{platform.machine()} {rk.cpu_targets()[0]}, {torch.get_num_threads()} threads"
    else:
        name = torch.cuda.get_device_name()
    return f"{name}, torch {torch.__version__}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def print_table(title: str, header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    """Prints a Markdown table, with floats to three figures and None as a dash."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    print(f"\n{title}\n")
    for name, *values in cells:
        padded = (value.rjust(width) for value, width in zip(values, others, strict=True))
        print("| " + " | ".join([name.ljust(first), *padded]) + " |", flush=True)
