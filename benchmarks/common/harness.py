"""Timing and printing that the benchmarks share. Every time is in microseconds per call."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Mapping, Sequence
from functools import partial

import torch

import ropekit as rk
from ropekit._timing import Call as Call
from ropekit._timing import graph_time as graph_time
from ropekit._timing import set_count as set_count
from ropekit._timing import wall_time


def eager_time(calls: Sequence[Call], seconds: float = 0.2) -> float:
    """Wall time of GPU calls made from Python with no graph: the median of 9 runs of many calls."""
    return wall_time(calls, torch.cuda.synchronize, seconds)


def cpu_time(calls: Sequence[Call], seconds: float = 0.2) -> float:
    """Wall time of CPU calls: the median of 9 runs, which together take about `seconds`."""
    return wall_time(calls, seconds=seconds)


def device_time(
    calls: Sequence[Call], moved_bytes: int, device: str, seconds: float = 0.2
) -> float:
    """`cpu_time` or `graph_time`, as the device asks."""
    return cpu_time(calls, seconds) if device == "cpu" else graph_time(calls, moved_bytes)


def copy_time(moved_bytes: int, device: str, seconds: float = 0.2) -> float:
    """The time of a copy that reads half of `moved_bytes` and writes the other half.

    On a GPU it is the faster of an elementwise kernel and a memcpy node.
    """
    count = max(moved_bytes // 8, 1)
    sources = [torch.rand(count, device=device) for _ in range(set_count(moved_bytes))]
    pairs = [(source, torch.zeros_like(source)) for source in sources]
    ways = [[partial(target.copy_, source) for source, target in pairs]]
    if device != "cpu":
        ways.append([partial(torch.neg, source, out=target) for source, target in pairs])
    return min(device_time(calls, moved_bytes, device, seconds) for calls in ways)


def keep_freed_memory() -> None:
    """Spares new outputs and temporaries on the CPU their page faults, as tcmalloc would."""
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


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


def in_brief(times: Mapping[str, float]) -> str:
    return "; ".join(f"{name} {_cell(time)}" for name, time in times.items())


def print_table(title: str, header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    """Prints a Markdown table, with floats to three figures and None as a dash."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    print(f"\n{title}\n")
    for name, *values in cells:
        padded = (value.rjust(width) for value, width in zip(values, others, strict=True))
        print("| " + " | ".join([name.ljust(first), *padded]) + " |", flush=True)
