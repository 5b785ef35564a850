"""Timers for the `ropekit` command and the benchmarks. Every time is in microseconds per call."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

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
    import torch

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


def wall_time(calls: Sequence[Call], wait: Call = lambda: None, seconds: float = 0.2) -> float:
    """The median of 9 runs of many calls, which together take about `seconds`."""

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
