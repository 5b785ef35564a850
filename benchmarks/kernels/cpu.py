"""The fused pass on the CPU: one thread beside PyTorch and a copy, and then on more threads."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

import ropekit as rk
from benchmarks.common import harness
from benchmarks.common.timing import FLOOR, OURS, Setting, Times
from benchmarks.kernels.compare import Task, compare, make_parser, measure
from benchmarks.workloads import Layer

TOKENS = (1, 128, 4096)
DTYPES = ("float32", "float16", "bfloat16")
PARTS = ("peers", "threads")


def scaling(name: str, layer: Layer, tokens: Sequence[int]) -> None:
    cores = len(os.sched_getaffinity(0))
    tasks = [Task(name, str(count), layer, count, [], Setting("cpu")) for count in tokens]
    times: dict[int, list[Times]] = {}
    rows = []
    for threads in sorted({min(1 << i, cores) for i in range(cores.bit_length() + 1)}):
        torch.set_num_threads(threads)
        times[threads] = list(map(measure, tasks))
        row: list[object] = [threads]
        for now, alone in zip(times[threads], times[1], strict=True):
            row += [now[OURS], alone[OURS] / now[OURS], now[OURS] / now[FLOOR]]
        rows.append(row)
    columns = (cell for count in tokens for cell in (f"{count:,} tokens", "speed-up", "/ copy"))
    title = f"{name}, with the copy on as many threads: microseconds per call"
    harness.print_table(title, ["threads", *columns], rows)


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(device="cpu", jobs=0)  # Other processes would not have the target.
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--target", choices=rk.cpu_targets(), default=rk.cpu_targets()[0])
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("this benchmark is of the CPU; `fused` has the GPU's")
    rk.set_cpu_target(options.target)
    harness.keep_freed_memory()
    layers = {name: Layer(dtype=getattr(torch, name)) for name in options.dtypes}
    print(f"Instruction set: {options.target}")
    for name, layer in layers.items() if "threads" in options.parts else ():
        scaling(name, layer, options.tokens)
    if "peers" in options.parts:
        compare(layers, options).exit()
