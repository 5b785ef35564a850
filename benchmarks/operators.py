"""Every named operator on a GPU, beside a copy (or a fill) of the same bytes."""

from __future__ import annotations

import argparse
from functools import partial

import torch

from benchmarks import harness
from benchmarks.operator_cases import Case, all_cases
from ropekit import ops

RANGE_BYTES = 4 << 30


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.to(a.device).view(torch.uint8))


def time_case(case: Case, device: str, copies: dict[int, float]) -> list[float]:
    inputs = case.make()
    expected = case.run(*(tensor.to("cpu", copy=True) for tensor in inputs))
    outputs = case.run(*inputs)
    if not all(map(same_bits, outputs, expected)):
        raise SystemExit(f"{case.label}: the result differs from the CPU's")
    moved = case.moved_bytes(inputs, outputs)
    sets = [inputs, *(case.make() for _ in range(harness.set_count(moved) - 1))]
    time = harness.device_time([partial(case.run, *each) for each in sets], moved, device)
    if moved not in copies:
        copies[moved] = harness.copy_time(moved, device)
    return [time, copies[moved], time / copies[moved]]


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
    arguments = parser.parse_args()
    device = harness.default_device()
    print(harness.describe(device))
    copies: dict[int, float] = {}
    header = [cell for n in arguments.tokens for cell in (f"{n:,} tokens", "copy", "ratio")]
    for name in arguments.dtypes:
        dtype = getattr(torch, name)
        sizes = [all_cases(tokens, dtype, device, arguments.only) for tokens in arguments.tokens]
        rows = [
            [cases[0].label, *(cell for case in cases for cell in time_case(case, device, copies))]
            for cases in zip(*sizes, strict=True)
        ]
        harness.print_table(f"{name}, microseconds", ["operator", *header], rows)
    if size := arguments.range_bytes:
        dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
        ranges = [time_range(dtype, size, device) for dtype in dtypes]
        title = f"Range of {size >> 20:,} MiB, microseconds"
        harness.print_table(title, ["dtype", "ropekit", "fill", "ratio"], ranges)


if __name__ == "__main__":
    main()
