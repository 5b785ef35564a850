"""Every named operator on a GPU, beside a copy (or a fill) of the same bytes, and torch.compile."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch

from benchmarks.common import harness, workers
from benchmarks.common.workloads import assert_near
from benchmarks.operators import peers
from benchmarks.operators.cases import Case, all_cases
from ropekit import ops

RANGE_BYTES = 4 << 30

copy_time = cache(harness.copy_time)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.to(a.device).view(torch.uint8))


@dataclass(frozen=True)
class Task:
    dtype: str
    index: int
    tokens: int
    device: str
    with_peer: bool

    @property
    def case(self) -> Case:
        return cases(self.dtype, self.tokens, self.device)[self.index]


@cache
def cases(dtype: str, tokens: int, device: str) -> list[Case]:
    return list(all_cases(tokens, getattr(torch, dtype), device))


def check(task: Task) -> None:
    harness.keep_freed_memory()
    case = task.case
    inputs = case.make()
    on_cpu = [tensor.to("cpu", copy=True) for tensor in inputs]
    theirs: Any = task.with_peer and [x.clone() for x in peers.compiled(case, inputs)()]
    outputs = case.run(*inputs)
    assert all(map(same_bits, outputs, case.run(*on_cpu))), f"{case.label}: differs from the CPU"
    for actual, wanted in zip(theirs, outputs, strict=True) if theirs else ():
        assert_near(actual, wanted)
    del inputs, theirs, outputs
    torch.cuda.empty_cache()


def time_case(task: Task) -> list[float]:
    """ropekit's time, and its ratio to a copy's and to the peer's."""
    case, device = task.case, task.device
    inputs = case.make()
    moved = case.moved_bytes(inputs, case.run(*inputs))
    sets = [inputs, *(case.make() for _ in range(harness.set_count(moved) - 1))]
    time = harness.device_time([partial(case.run, *each) for each in sets], moved, device)
    others = [copy_time(moved, device)]
    if task.with_peer:
        calls = [peers.compiled(case, each) for each in sets]
        others.append(harness.device_time(calls, moved, device))
    return [time, *(time / other for other in others)]


def check_and_time(task: Task) -> list[float]:
    check(task)
    return time_case(task)


def time_range(dtype: torch.dtype, size: int, device: str) -> list[object]:
    """Wall time, as Range cannot be captured. It includes reading its three inputs back."""
    count = size // dtype.itemsize
    values = (0, 2**15, 2**15 / count) if dtype.is_floating_point else (0, count, 1)
    inputs = torch.tensor(values, dtype=dtype, device=device).unbind()
    result = ops.range(*inputs)
    if len(result) != count or not same_bits(result[::1024].contiguous(), every_1024th(inputs)):
        raise SystemExit(f"Range, {dtype}: wrong result")
    timer = harness.cpu_time if device == "cpu" else harness.eager_time
    time, fill = timer([partial(ops.range, *inputs)]), timer([partial(result.fill_, 1)])
    return [str(dtype).removeprefix("torch."), time, fill, time / fill]


def every_1024th(inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    start, limit, delta = (value.item() for value in inputs)
    steps = torch.arange(round((limit - start) / delta / 1024), dtype=torch.float64)
    return (steps * 1024 * delta).to(inputs[0].dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16_384])
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--range-bytes", type=int, default=RANGE_BYTES, help="0 leaves Range out")
    parser.add_argument("--only", default="", help="a regular expression for operators' names")
    parser.add_argument("--peers", action="store_true", help="also time torch.compile")
    workers.add_option(parser)
    arguments = parser.parse_args()
    device, sizes = harness.default_device(), arguments.tokens
    print(harness.describe(device))
    tasks = [
        Task(dtype, index, tokens, device, arguments.peers)
        for dtype in arguments.dtypes
        for index, case in enumerate(cases(dtype, 1, "cpu"))
        for tokens in sizes
        if re.search(arguments.only, case.name)
    ]
    outcomes: Iterator[list[float]] = map(check_and_time, tasks)
    if arguments.peers:
        outcomes = workers.prepare_then_time(check, time_case, tasks, device, arguments.jobs)
    ratios = ["/ copy", "/ torch.compile"][: 1 + arguments.peers]
    header = ["operator", *(cell for n in sizes for cell in (f"{n:,} tokens", *ratios))]
    for dtype, group in groupby(zip(tasks, outcomes, strict=True), lambda pair: pair[0].dtype):
        rows: dict[int, list[object]] = {}
        for task, cells in group:
            rows.setdefault(task.index, [cases(dtype, 1, "cpu")[task.index].label]).extend(cells)
        harness.print_table(f"{dtype}, microseconds", header, list(rows.values()))
    if size := arguments.range_bytes:
        dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
        ranges = [time_range(dtype, size, device) for dtype in dtypes]
        title = f"Range of {size >> 20:,} MiB, microseconds"
        harness.print_table(title, ["dtype", "ropekit", "fill", "ratio"], ranges)


if __name__ == "__main__":
    main()
