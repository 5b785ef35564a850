"""Compiles peers in many processes at once, and then times them on a quiet machine."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TypeVar

import torch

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


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=CORES, help="processes that compile at once")


def prepare_then_time(
    prepare: Callable[[Task], object],
    time: Callable[[Task], Result],
    tasks: Sequence[Task],
    device: str,
    jobs: int,
) -> Iterator[Result]:
    """Yields `time(task)` for each task in order, from the process that ran `prepare(task)`.

    Nothing is timed until all is prepared. Each process has one thread. A GPU runs one timing at
    a time; on a CPU they share the machine, but leave most of its cores idle.
    """
    torch.set_num_threads(1)  # for `harness.describe`
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before a fork
    idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()

    def prepare_somewhere(task: Task) -> ProcessPoolExecutor:
        worker = idle.get()
        try:
            worker.submit(prepare, task).result()
        finally:
            idle.put(worker)
        print(".", end="", file=sys.stderr, flush=True)
        return worker

    with ExitStack() as stack:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        for _ in range(jobs):
            worker = ProcessPoolExecutor(1, context)
            stack.callback(worker.shutdown, wait=False)
            idle.put(worker)
        with ThreadPoolExecutor(jobs) as threads:
            # The gradients, which take longest to compile, tend to be listed last.
            owners = list(threads.map(prepare_somewhere, tasks[::-1]))[::-1]
        print(file=sys.stderr)
        at_once = max(1, jobs // CORES_PER_CPU_TIMING) if device == "cpu" else 1
        with ThreadPoolExecutor(at_once) as threads:
            yield from threads.map(lambda at, task: at.submit(time, task).result(), owners, tasks)
