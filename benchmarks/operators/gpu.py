"""Every named operator on a GPU, beside the floor (for Range, a fill) and torch.compile."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.common import harness, report, timing
from benchmarks.common.timing import OURS, Setting, Times
from benchmarks.operators import peers
from benchmarks.operators.cases import ROWS, Case, all_cases
from benchmarks.peers import COMPILED
from benchmarks.workloads import assert_near
from ropekit import ops

RANGE_BYTES = 4 << 30
CPU_CHECKED_TOKENS = 256


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.to(a.device).view(torch.uint8))


@cache
def cases(dtype: str, tokens: int, device: str) -> dict[str, Case]:
    """By full names: an indented label is a variation of the last one that is not."""
    result, family = {}, ""
    for case in all_cases(tokens, getattr(torch, dtype), device):
        varies = case.label.startswith(" ")
        family = family if varies else case.label
        result[f"{dtype} {family}" + f", {case.label.strip()}" * varies] = case
    return result


@dataclass(frozen=True)
class Task:
    case: str
    size: str
    dtype: str
    tokens: int
    with_peer: bool
    setting: Setting


class Operands:
    """One layer's inputs. It shares tables and positions with the others, but not weights."""

    def __init__(self, case: Case, tokens: int) -> None:
        def is_weight(x: Tensor) -> bool:
            return x.is_floating_point() and x.ndim <= 2 and len(x) != ROWS

        first, *rest = case.make()
        self.case, self.tokens, self.fresh = case, tokens, [first]
        self.inputs = first, *(x.clone() if is_weight(x) else x for x in rest)

    def another(self) -> Operands:
        return Operands(self.case, self.tokens)


def check(task: Task) -> Operands:
    """Against PyTorch, and where that is quick also bit for bit against the CPU."""
    operands = Operands(cases(task.dtype, task.tokens, task.setting.device)[task.case], task.tokens)
    case, inputs = operands.case, operands.inputs
    theirs = [
        x.clone() for x in (peers.compiled if task.with_peer else peers.eager)(case, inputs)()
    ]
    outputs = case.run(*inputs)
    for actual, wanted in zip(outputs, theirs, strict=True):
        assert_near(actual, wanted)
    if task.tokens <= CPU_CHECKED_TOKENS:
        on_cpu = case.run(*(x.to("cpu", copy=True) for x in inputs))
        assert all(map(same_bits, outputs, on_cpu)), "it differs from the CPU"
    return operands


def prepare(task: Task) -> None:
    check(task)


def measure(task: Task) -> Times:
    first = check(task)
    case = first.case
    contenders: dict[str, Callable[[Operands], harness.Call]] = {
        OURS: lambda operands: partial(case.run, *operands.inputs)
    }
    if task.with_peer:
        contenders[COMPILED] = lambda operands: peers.compiled(case, operands.inputs)
    moved_bytes = case.moved_bytes(first.inputs, case.run(*first.inputs))
    return timing.time_contenders(first, contenders, moved_bytes, task.setting)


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
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--range-bytes", type=int, default=RANGE_BYTES, help="0 leaves Range out")
    parser.add_argument("--peers", action="store_true", help="also time torch.compile")
    timing.add_options(parser)
    report.add_options(parser)
    options = parser.parse_args()
    tasks = [
        Task(case, report.size_name(tokens), dtype, tokens, options.peers, timing.setting(options))
        for dtype in options.dtypes
        for case in cases(dtype, 1, "cpu")
        for tokens in options.tokens
        if re.search(options.only, case)
    ]
    if (size := options.range_bytes) and re.search(options.only, "Range"):
        dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
        ranges = [time_range(dtype, size, options.device) for dtype in dtypes]
        title = f"Range of {size >> 20:,} MiB, microseconds"
        harness.print_table(title, ["dtype", "ropekit", "fill", "ratio"], ranges)
        if not tasks:
            return
    results = report.collect(prepare if options.peers else None, measure, tasks, options)
    results.print_ratios(options.peers)
    results.exit()
