"""Checks and times ropekit and its peers on workloads, and reports them side by side."""

from __future__ import annotations

import argparse
import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from benchmarks import peers
from benchmarks.common import harness, report, timing
from benchmarks.common.report import Report
from benchmarks.common.timing import ERROR, FLOOR, OURS, Setting, Times
from benchmarks.peers import pytorch
from benchmarks.peers.serving import Contender
from benchmarks.workloads import Buffers, Hidden, Layer, verify
from benchmarks.workloads.buffers import assert_same_weight_gradients

CONTENDERS: dict[str, Contender] = {OURS: lambda buffers: buffers.bind(), **peers.PEERS}


@dataclass(frozen=True)
class Task:
    case: str
    size: str
    workload: Layer | Hidden
    tokens: int
    peers: Sequence[str]
    setting: Setting


def make_parser(description: str | None, with_peers: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--peers",
        nargs="?",
        const="",
        default="" if with_peers else None,
        metavar="REGEX",
        help="time the peers that match, or all of them",
    )
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=None)
    timing.add_options(parser)
    report.add_options(parser)
    return parser


def chosen_peers(options: argparse.Namespace) -> list[str]:
    if options.peers is None:
        return []
    return [name for name in peers.available(options.device) if re.search(options.peers, name)]


def checked(
    buffers: Buffers,
    contenders: Mapping[str, Contender],
    check: Callable[[Buffers, Any, bool], None] = verify,
) -> dict[str, harness.Call]:
    """The calls of the contenders that apply and are right. A peer's failure is only reported."""
    calls = {}
    for name, contender in contenders.items():
        try:
            if call := contender(buffers):
                check(buffers, call, name == OURS)
                calls[name] = call
        except Exception as error:
            if name == OURS:
                raise
            print(f"{name} is left out at {buffers.tokens} tokens: {error!r:.600}", file=sys.stderr)
    return calls


def prepare(task: Task) -> None:
    """Compiles the peers: in any order, so that processes do not all wait for the same module."""
    buffers = task.workload.build(task.tokens, task.setting.device)
    for name in random.sample(task.peers, len(task.peers)):
        with suppress(Exception):  # `measure` meets it again, and reports it
            if call := CONTENDERS[name](buffers):
                call()


def measure(task: Task) -> Times:
    """Checks the contenders' results, and then times those that apply."""
    buffers = task.workload.build(task.tokens, task.setting.device)
    if buffers.backward:
        assert_same_weight_gradients(buffers, buffers.run(), pytorch.eager(buffers)())
    right = checked(buffers, {name: CONTENDERS[name] for name in (OURS, *task.peers)})
    contenders = {name: CONTENDERS[name] for name in right}
    moved_bytes = task.workload.token_bytes * task.tokens
    return timing.time_contenders(buffers, contenders, moved_bytes, task.setting)


def collect(tasks: Sequence[Task], options: argparse.Namespace) -> Report:
    with_peers = any(task.peers for task in tasks)
    return report.collect(prepare if with_peers else None, measure, tasks, options)


def by_library(by_size: Mapping[str, Times]) -> dict[str, list[float | None]]:
    """For each library, the time of its fastest way at each size."""
    result: dict[str, list[float | None]] = {}
    for i, times in enumerate(by_size.values()):
        for name, time in times.items():
            row = result.setdefault(peers.library(name), [None] * len(by_size))
            row[i] = min(time, row[i] or time)
    return {name: result[name] for name in (*CONTENDERS, FLOOR, ERROR) if name in result}


def print_tables(results: Report) -> None:
    for case, by_size in results.times.items():
        rows: list[list[object]] = [[name, *row] for name, row in by_library(by_size).items()]
        over_peers = [timing.best_peer(times)[1] for times in by_size.values()]
        if any(over_peers):
            rows.append(["ropekit / best peer", *over_peers])
        rows.append(["ropekit / floor", *(x[OURS] / x[FLOOR] for x in by_size.values())])
        harness.print_table(f"{case}, microseconds", ["", *by_size], rows)


def compare(cases: Mapping[str, Layer | Hidden], options: argparse.Namespace) -> Report:
    """Prints a table for each of the cases that `options` selects, at each of `options.tokens`."""
    names, setting = chosen_peers(options), timing.setting(options)
    tasks = [
        Task(case, report.size_name(tokens), workload, tokens, names, setting)
        for case, workload in cases.items()
        for tokens in options.tokens
        if re.search(options.only, case)
    ]
    results = collect(tasks, options)
    print_tables(results)
    return results
