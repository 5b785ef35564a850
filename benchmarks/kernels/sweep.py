"""Every option and many shapes, ranked by their time over a copy's and over the best peer's."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from benchmarks.common import harness, workers
from benchmarks.common.workloads import Hidden, Layer
from benchmarks.kernels.compare import (
    COMPILED,
    CONTENDERS,
    COPY,
    EAGER,
    OURS,
    available,
    best_peer,
    matches,
    measure,
)
from benchmarks.kernels.sweep_cases import WORKLOADS

SMALL_TOKENS = (1, 256)
LARGE_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}
TENFOLD = ("append", "append, width 80", "rope, backward", "rms_norm 4096")


@dataclass(frozen=True)
class Task:
    """One case at one size. A large case is within a few tokens of `copied` bytes."""

    name: str
    tokens: int
    copied: int
    contenders: list[str]
    device: str
    seconds: float


def make_tasks(name: str, contenders: list[str], options: argparse.Namespace) -> Iterator[Task]:
    workload, large = WORKLOADS[name], LARGE_BYTES[options.device]
    size, batch = workload.token_bytes, getattr(workload, "batch", 1)
    sizes = [(tokens, tokens * size) for tokens in SMALL_TOKENS]
    sizes.append((large // size // batch * batch, large))
    for tokens, copied in sizes:
        names = [each for each in contenders if can_win(each, workload, tokens, options.device)]
        yield Task(name, tokens, copied, names, options.device, options.seconds)
    if name in TENFOLD:
        yield Task(name, sizes[-1][0] * 10, large * 10, [OURS], options.device, options.seconds)


def can_win(contender: str, workload: Layer | Hidden, tokens: int, device: str) -> bool:
    """Leaves out chains of many kernels, which `fused` shows to be far behind."""
    if device == "cpu":
        return contender != EAGER or tokens == 1
    if isinstance(workload, Hidden):
        return True
    return contender not in (EAGER, COMPILED) and not (contender == "Liger" and workload.cache)


def prepare(task: Task) -> None:
    harness.keep_freed_memory()
    buffers = WORKLOADS[task.name].build(task.tokens, task.device)
    for name in task.contenders:
        with suppress(Exception):  # `measure` meets it again, and reports it
            if call := CONTENDERS[name](buffers):
                call()
    del buffers, call
    torch.cuda.empty_cache()


copy_time = cache(harness.copy_time)


def time(task: Task) -> dict[str, float] | str:
    """The times of the contenders and of a copy, or what is wrong with ropekit's result."""
    torch.manual_seed(0)
    workload = WORKLOADS[task.name]
    try:
        times = measure(workload, task.contenders, task.tokens, task.device, task.seconds)
    except AssertionError as error:
        return f"{task.name} is wrong at {task.tokens} tokens: {error}"
    copy = copy_time(task.copied, task.device, seconds=task.seconds)
    torch.cuda.empty_cache()
    return times | {COPY: copy * task.tokens * workload.token_bytes / task.copied}


def report(results: dict[str, list[dict[str, float]]], device: str, with_peers: bool) -> None:
    large = LARGE_BYTES[device] >> 20
    sizes = ["1 token", "256 tokens", f"{large} MiB"]

    def ranking(title: str, columns: list[str], cells: Any, distance: Any) -> None:
        header = ["case", *(cell for size in sizes for cell in (size, *columns))]
        rows = [
            [name, *(cell for times in row[: len(sizes)] for cell in (times[OURS], *cells(times)))]
            for name, row in results.items()
        ]
        title = f"{harness.describe(device)}: microseconds per call, {title}"
        harness.print_table(title, header, sorted(rows, key=distance, reverse=True))

    def over_copy(times: dict[str, float]) -> list[float]:
        return [times[OURS] / times[COPY]]

    ranking("furthest from a copy first", ["/ copy"], over_copy, lambda row: row[-1])
    if with_peers:
        title, columns = "furthest behind a peer first", ["best peer", "/ peer"]
        ranking(title, columns, best_peer, lambda row: max(x or 0 for x in row[3::3]))
    tenfold = [
        [name, row[-1][OURS], *over_copy(row[-1]), row[-1][OURS] / row[-2][OURS]]
        for name, row in results.items()
        if name in TENFOLD
    ]
    if tenfold:
        header = ["case", f"{large * 10:,} MiB", "/ copy", "growth"]
        harness.print_table("At ten times the size", header, tenfold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument("--only", nargs="+", metavar="WORD", help="cases with one of these words")
    parser.add_argument("--peers", action="store_true", help="also time the peers, on one thread")
    workers.add_option(parser)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each timing on a CPU")
    options = parser.parse_args()
    contenders = available(options.device) if options.peers else [OURS]
    names = [name for name in WORKLOADS if matches(name, options.only)]
    tasks = [task for name in names for task in make_tasks(name, contenders, options)]
    outcomes: Iterator[dict[str, float] | str] = map(time, tasks)
    if options.peers:
        outcomes = workers.prepare_then_time(prepare, time, tasks, options.device, options.jobs)

    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    failures = {}
    for task, outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, str):
            failures[task.name] = outcome
            continue
        results[task.name].append(outcome)
        line = f"{task.name}, {task.tokens:,} tokens: {harness.in_brief(outcome)}\n"
        print(line if options.peers else ".", end="", file=sys.stderr, flush=True)
    right = {name: row for name, row in results.items() if name not in failures}
    report(right, options.device, options.peers)
    sys.exit("\n".join(failures.values()) or None)


if __name__ == "__main__":
    main()
