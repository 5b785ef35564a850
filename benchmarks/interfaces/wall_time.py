"""The same work through every interface, each beside its best peer there.

Times are wall times of calls from Python with no CUDA graph, in fp32 on one CPU thread or in fp16
on a GPU. `add_` is one eager `Tensor.add_` that reads and writes as many bytes as the forward pass.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from benchmarks.common import harness, workers
from benchmarks.common.workloads import Hidden, Layer
from benchmarks.interfaces.calls import INTERFACES, Calls
from benchmarks.kernels.compare import OURS, best_peer, matches

CASES: dict[str, Layer | Hidden] = {
    "append, in place": Layer(),
    "rotate, in place": Layer(cache=None, norm=None),
    "rotate": Layer(cache=None, norm=None, layout="dense", inplace=False),
    "rope": Layer(cache=None, layout="dense", inplace=False),
    "rms_norm": Hidden(),
    "rms_norm, residual": Hidden(residual=True),
}
DTYPES = {"cpu": torch.float32, "cuda": torch.float16}
TOKENS = {"cpu": (1, 512), "cuda": (1, 16_384)}
FLOOR = "add_"
ROUNDS, SECONDS = 3, 0.02


@dataclass(frozen=True)
class Task:
    interface: str
    case: str
    tokens: int
    device: str


_prepared: dict[Task, Calls] = {}


def prepare(task: Task) -> None:
    harness.keep_freed_memory()
    torch.manual_seed(0)
    workload = replace(CASES[task.case], dtype=DTYPES[task.device])
    calls = _prepared[task] = INTERFACES[task.interface](workload.build(task.tokens, task.device))
    if calls:
        zeros = torch.zeros(workload.token_bytes * task.tokens // 8, device=task.device)
        calls[FLOOR] = partial(zeros.add_, zeros)
    torch.cuda.empty_cache()


def time(task: Task) -> dict[str, float]:
    """The calls take turns, which spreads any drift of the host's speed over all of them."""
    calls = _prepared.pop(task)
    timer = harness.cpu_time if task.device == "cpu" else harness.eager_time
    rounds = [{name: timer([call], SECONDS) for name, call in calls.items()} for _ in range(ROUNDS)]
    torch.cuda.empty_cache()
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help='rows whose "INTERFACE: CASE" holds one of these'
    )
    workers.add_option(parser)
    options = parser.parse_args()
    device, sizes = options.device, options.tokens or TOKENS[options.device]
    tasks = [
        Task(interface, case, tokens, device)
        for interface in INTERFACES
        for case in CASES
        for tokens in sizes
        if matches(f"{interface}: {case}", options.only)
    ]
    rows: dict[str, list[Any]] = {}
    outcomes = workers.prepare_then_time(prepare, time, tasks, device, options.jobs)
    for task, times in zip(tasks, outcomes, strict=True):
        if times:
            name = f"{task.interface}: {task.case}"
            print(f"{name}, {task.tokens:,} tokens: {harness.in_brief(times)}", file=sys.stderr)
            over_floor = times[OURS] / times.pop(FLOOR)
            rows.setdefault(name, [name]).extend([times[OURS], over_floor, *best_peer(times)])
    columns = (cell for n in sizes for cell in (f"{n:,} tokens", "/ add_", "best peer", "/ peer"))
    title = f"{harness.describe(device)}: microseconds per call"
    harness.print_table(title, ["case", *columns], list(rows.values()))


if __name__ == "__main__":
    main()
