"""Runs tasks past their failures, and compiles peers in many processes before any is timed."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

import torch

from benchmarks.common import harness

Task = TypeVar("Task")
Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0))
CORES_PER_CPU_TIMING = 4
# Many processes that import these at once take several times as long as one does.
PRELOADED = [
    "benchmarks.kernels.compare",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "triton",
]


@dataclass(frozen=True)
class Failure:
    message: str
    fatal: bool = False  # A stray access ends a process's CUDA context for good.


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, default=CORES, help="processes that compile at once; 0 starts none"
    )


def _attempt(function: Callable[[Task], Result], task: Task) -> Result | Failure:
    harness.keep_freed_memory()
    torch.manual_seed(0)
    outcome: Result | Failure
    try:
        outcome = function(task)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        outcome = Failure(f"{error!r:.600} at {os.path.basename(place.filename)}:{place.lineno}")
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return Failure(outcome.message if isinstance(outcome, Failure) else repr(error), fatal=True)
    return outcome


class _Worker:
    """A process, which may be this one. After a fatal failure a new one takes its place."""

    def __init__(self, here: bool) -> None:
        self.here = here
        self.process: ProcessPoolExecutor | None = None

    def run(self, function: Callable[[Task], Result], task: Task) -> Result | Failure:
        try:
            if self.here:
                outcome = _attempt(function, task)
            else:
                self.process = self.process or new_process()
                outcome = self.process.submit(_attempt, function, task).result()
        except BrokenProcessPool:
            outcome = Failure("the process died", fatal=True)
        if isinstance(outcome, Failure) and outcome.fatal:
            self.close()
            self.here = False
        return outcome

    def close(self) -> None:
        if self.process:
            self.process.shutdown(wait=False)
        self.process = None


def new_process() -> ProcessPoolExecutor:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before a fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return ProcessPoolExecutor(1, context)


def prepare_then_time(
    prepare: Callable[[Task], object],
    time: Callable[[Task], Result],
    tasks: Sequence[Task],
    device: str,
    jobs: int,
) -> Iterator[Result | Failure]:
    """Yields `time(task)` for each task in order, from the process that ran `prepare(task)`.

    Nothing is timed until all is prepared. `prepare` only saves time, so its failures are left for
    `time` to meet, and with no jobs it is not called. A GPU runs one timing at a time; on a CPU
    they share the machine, but leave most of its cores idle.
    """
    if jobs == 0:
        with closing(_Worker(here=True)) as worker:
            yield from (worker.run(time, task) for task in tasks)
        return
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def prepare_somewhere(task: Task) -> _Worker:
        worker = idle.get()
        worker.run(prepare, task)
        idle.put(worker)
        print(".", end="", file=sys.stderr, flush=True)
        return worker

    with ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(closing(_Worker(here=False))))
        with ThreadPoolExecutor(jobs) as threads:
            # The gradients, which take longest to compile, tend to be listed last.
            owners = list(threads.map(prepare_somewhere, tasks[::-1]))[::-1]
        print(file=sys.stderr)
        at_once = max(1, jobs // CORES_PER_CPU_TIMING) if device == "cpu" else 1
        with ThreadPoolExecutor(at_once) as threads:
            yield from threads.map(lambda worker, task: worker.run(time, task), owners, tasks)
