"""The same work through every interface, each beside its best peer there.

Times are wall times of calls from Python with no CUDA graph, in fp32 on one CPU thread or in fp16
on a GPU. The floor is one eager `Tensor.add_` that reads and writes as many bytes as the
forward pass, weights aside.
"""

from __future__ import annotations

import argparse
import re
import statistics
from dataclasses import dataclass
from functools import partial

import torch

import ropekit as rk
from benchmarks.common import harness, report
from benchmarks.common.timing import FLOOR, Times
from benchmarks.interfaces.calls import INTERFACES, Calls
from benchmarks.interfaces.cases import CASES, on

TOKENS = {"cpu": (1, 512), "cuda": (1, 16_384)}
ROUNDS, SECONDS = 3, 0.02


@dataclass(frozen=True)
class Task:
    interface: str
    workload: str
    tokens: int
    device: str

    @property
    def case(self) -> str:
        return f"{self.interface}: {self.workload}"

    @property
    def size(self) -> str:
        return report.size_name(self.tokens)


def prepare(task: Task) -> Calls:
    workload = on(task.device, CASES[task.workload])
    calls = INTERFACES[task.interface](workload.build(task.tokens, task.device))
    if calls:
        zeros = torch.zeros(workload.token_bytes * task.tokens // 8, device=task.device)
        calls[FLOOR] = partial(zeros.add_, zeros)
    return calls


def compile_ahead(task: Task) -> None:
    """The buffers of all tasks would not fit in memory together, so only the code is kept."""
    if "compile" in task.interface:
        prepare(task)


def time(task: Task) -> Times:
    """The calls take turns, which spreads any drift of the host's speed over all of them."""
    calls = prepare(task)
    rk.set_num_threads(1)  # for NumPy's arrays
    timer = harness.cpu_time if task.device == "cpu" else harness.eager_time
    rounds = [{name: timer([call], SECONDS) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog='A case is "INTERFACE: WORK".')
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument("--tokens", type=int, nargs="+")
    report.add_options(parser)
    options = parser.parse_args()
    tasks = [
        Task(interface, workload, tokens, options.device)
        for interface in INTERFACES
        for workload in CASES
        for tokens in options.tokens or TOKENS[options.device]
    ]
    tasks = [task for task in tasks if re.search(options.only, task.case)]
    results = report.collect(compile_ahead, time, tasks, options)
    results.print_ratios(with_peers=True)
    results.exit()
