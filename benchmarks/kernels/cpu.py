"""The fused pass on the CPU: one thread beside PyTorch and a copy, and then on more threads."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

import ropekit as rk
from benchmarks.common import harness
from benchmarks.common.workloads import Layer
from benchmarks.kernels.compare import OURS, compare, make_parser, measure

TOKENS = (1, 128, 4096)
DTYPES = ("float32", "float16", "bfloat16")
PARTS = ("peers", "threads")


def scaling(name: str, layer: Layer, tokens: Sequence[int]) -> None:
    cores = len(os.sched_getaffinity(0))
    times: dict[int, list[float]] = {}
    rows = []
    for threads in sorted({min(1 << i, cores) for i in range(cores.bit_length() + 1)}):
        torch.set_num_threads(threads)
        times[threads] = [measure(layer, [OURS], count, "cpu")[OURS] for count in tokens]
        row: list[object] = [threads]
        for count, time, alone in zip(tokens, times[threads], times[1], strict=True):
            copy = harness.copy_time(layer.token_bytes * count, "cpu")
            row += [time, alone / time, time / copy]
        rows.append(row)
    columns = (cell for count in tokens for cell in (f"{count:,} tokens", "speed-up", "/ copy"))
    title = f"{name}, with the copy on as many threads: microseconds per call"
    harness.print_table(title, ["threads", *columns], rows)


def main() -> None:
    parser = make_parser(__doc__, TOKENS)
    parser.set_defaults(device="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--target", choices=rk.cpu_targets(), default=rk.cpu_targets()[0])
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("this benchmark is of the CPU; `fused` has the GPU's")
    rk.set_cpu_target(options.target)
    print(f"{options.target}, torch {torch.__version__}")
    for name in options.dtypes:
        layer = Layer(dtype=getattr(torch, name))
        if "peers" in options.parts:
            torch.set_num_threads(1)
            compare(f"{name}, one thread", layer, options)
        if "threads" in options.parts:
            scaling(name, layer, options.tokens)


if __name__ == "__main__":
    main()
