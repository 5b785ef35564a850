"""Prints each row as it finishes, keeps the times in a file, and compares two such files."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness, timing, workers
from benchmarks.common.timing import FLOOR, OURS, Times


@dataclass
class Report:
    """`times` and `failures` are by case, and then by size."""

    machine: str
    times: dict[str, dict[str, Times]] = field(default_factory=dict)
    failures: dict[str, dict[str, str]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> Report:
        return Report(**json.loads(path.read_text()))

    def exit(self) -> None:
        """With an error that names the cases that failed, if any did."""
        failed = (f"{case} ({', '.join(sizes)})" for case, sizes in self.failures.items())
        sys.exit(f"\nFailed: {'; '.join(failed)}" if self.failures else None)

    def print_table(
        self, title: str, columns: Sequence[str], cells: Callable[[Times], Sequence[object]]
    ) -> None:
        """A row for each case, with ropekit's time and then `cells` at each size."""
        sizes = list(dict.fromkeys(size for row in self.times.values() for size in row))
        rows: list[list[object]] = [[case] for case in self.times]
        for row, by_size in zip(rows, self.times.values(), strict=True):
            for times in map(by_size.get, sizes):
                row += [times[OURS], *cells(times)] if times else [None] * (1 + len(columns))
        header = ["case", *(cell for size in sizes for cell in (size, *columns))]
        harness.print_table(f"{title}, microseconds", header, rows)

    def print_ratios(self, with_peers: bool) -> None:
        def cells(times: Times) -> list[object]:
            return [times[OURS] / times[FLOOR], *(timing.best_peer(times) if with_peers else ())]

        columns = ["/ floor", *(["best peer", "/ peer"] if with_peers else [])]
        self.print_table(self.machine, columns, cells)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases that match")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the times, for `diff`")
    workers.add_option(parser)


def size_name(tokens: int) -> str:
    return f"{tokens:,} token{'s' * (tokens != 1)}"


def collect(
    prepare: Callable[[Any], object] | None,
    time: Callable[[Any], Times],
    tasks: Sequence[Any],
    options: argparse.Namespace,
) -> Report:
    """Times tasks that have a `case` and a `size`, on one thread. `prepare` runs in parallel."""
    if not tasks:
        sys.exit(f"No case matches {options.only!r}.")
    torch.set_num_threads(1)
    report = Report(harness.describe(options.device))
    print(report.machine, flush=True)
    jobs = min(options.jobs, len(tasks)) if prepare else 0
    outcomes = workers.prepare_then_time(prepare or time, time, tasks, options.device, jobs)
    for task, outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, workers.Failure):
            report.failures.setdefault(task.case, {})[task.size] = outcome.message
            print(f"{task.case}, {task.size}: FAILED: {outcome.message}", flush=True)
        elif outcome:
            report.times.setdefault(task.case, {})[task.size] = outcome
            print(f"{task.case}, {task.size}: {harness.in_brief(outcome)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(asdict(report), indent=1))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares ropekit's times in two --json files.")
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    options = parser.parse_args()
    before, after = Report.load(options.before), Report.load(options.after)
    rows: list[list[Any]] = []
    for case, by_size in after.times.items():
        for size, times in by_size.items():
            old, new = before.times.get(case, {}).get(size, {}).get(OURS), times[OURS]
            rows.append([f"{case}, {size}", old, new, old and new / old, new / times[FLOOR]])
    rows.sort(key=lambda row: row[3] or 0)
    header = ["case", "before", "after", "after / before", "after / floor"]
    harness.print_table(f"{after.machine}: microseconds, with the worst change last", header, rows)
    after.exit()
