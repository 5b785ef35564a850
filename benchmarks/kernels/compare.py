"""Times contenders on one workload at several sizes, and reports them side by side."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch

from benchmarks.common import harness
from benchmarks.common.workloads import Buffers, Hidden, Layer, verify
from benchmarks.peers import libraries, pytorch

Contender: TypeAlias = Callable[[Any], harness.Call | None]
"""Takes one set of buffers, and returns the call that is timed on it, or None if it has none."""

Times: TypeAlias = dict[str, list[float]]

OURS, COPY, EAGER = "ropekit", "copy", "PyTorch eager"
COMPILED, COMBINED = "torch.compile", "torch.compile, combo_kernels"
GPU_PACKAGES = {"FlashInfer": "flashinfer", "Liger": "liger_kernel"}


def ropekit(buffers: Any) -> harness.Call:
    call: harness.Call = buffers.bind()
    return call


CONTENDERS: dict[str, Contender] = {
    OURS: ropekit,
    EAGER: pytorch.eager,
    COMPILED: pytorch.compiled,
    COMBINED: pytorch.combined,
    "FlashInfer": libraries.flashinfer,
    "Liger": libraries.liger,
}


def make_parser(description: str | None, tokens: Sequence[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument("--tokens", type=int, nargs="+", default=tokens)
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="contenders whose names hold one of these words"
    )
    return parser


def matches(name: str, words: Sequence[str] | None) -> bool:
    return words is None or any(word.lower() in name.lower() for word in words)


@cache
def available(device: str) -> list[str]:
    """The contenders that can run on `device` here."""
    missing = {
        name for name, package in GPU_PACKAGES.items() if not importlib.util.find_spec(package)
    }
    for name in sorted(missing) if device == "cuda" else ():
        print(f"{name} is left out: {GPU_PACKAGES[name]} is not installed", file=sys.stderr)
    return [
        name for name in CONTENDERS if name not in (GPU_PACKAGES if device == "cpu" else missing)
    ]


def checked(
    buffers: Buffers,
    contenders: Mapping[str, Contender],
    check: Callable[[Buffers, Any, bool], None] = verify,
) -> dict[str, harness.Call]:
    """The calls of the contenders that apply and are right. A peer's failure is only reported."""
    calls = {}
    for name, contender in contenders.items():
        try:
            if call := contender(buffers):
                check(buffers, call, name == OURS)
                calls[name] = call
        except Exception as error:
            if name == OURS:
                raise
            print(f"{name} is left out at {buffers.tokens} tokens: {error!r:.300}", file=sys.stderr)
    return calls


def measure(
    workload: Layer | Hidden, names: Sequence[str], tokens: int, device: str, seconds: float = 0.2
) -> dict[str, float]:
    """Checks the contenders' results, and then times those that apply, all on the same buffers."""
    moved = workload.token_bytes * tokens
    sets = [workload.build(tokens, device) for _ in range(harness.set_count(moved))]
    first = checked(sets[0], {name: CONTENDERS[name] for name in names})
    calls: dict[str, Any] = {
        name: [first[name], *map(CONTENDERS[name], sets[1:])] for name in first
    }
    return {name: harness.device_time(each, moved, device, seconds) for name, each in calls.items()}


def best_peer(times: dict[str, float]) -> list[Any]:
    """The best peer, and ropekit's time over that peer's."""
    others = {name: time for name, time in times.items() if name not in (OURS, COPY)}
    if not others:
        return [None, None]
    best = min(others, key=others.__getitem__)
    return [best, times[OURS] / others[best]]


def compare(title: str, workload: Layer | Hidden, options: argparse.Namespace) -> Times:
    """Prints and returns the times of the contenders that `options` selects, and of a copy."""
    torch.manual_seed(0)
    device = options.device
    harness.keep_freed_memory()
    names = [name for name in available(device) if matches(name, options.only)]
    columns = []
    for tokens in options.tokens:
        columns.append(measure(workload, names, tokens, device))
        print(tokens, harness.in_brief(columns[-1]), file=sys.stderr, flush=True)
    names = [name for name in names if all(name in column for column in columns)]
    times = {name: [column[name] for column in columns] for name in names}
    others = [row for name, row in times.items() if name != OURS]
    times[COPY] = [harness.copy_time(workload.token_bytes * n, device) for n in options.tokens]

    def ratios(above: Sequence[float], below: Sequence[float]) -> list[str]:
        return [f"{a / b:.2f}x" for a, b in zip(above, below, strict=True)]

    rows: list[list[object]] = [[name, *row] for name, row in times.items()]
    if OURS in times and others:
        fastest = [min(column) for column in zip(*others, strict=True)]
        rows.append(["fastest peer / ropekit", *ratios(fastest, times[OURS])])
    if OURS in times:
        rows.append(["ropekit / copy", *ratios(times[OURS], times[COPY])])
    harness.print_table(f"{title}: microseconds per call", ["tokens", *options.tokens], rows)
    return times
