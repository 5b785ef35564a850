"""Times contenders on one workload at several sizes, and reports them side by side."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from benchmarks import harness
from benchmarks.workloads import Hidden, Layer, verify

Contender: TypeAlias = Callable[[Any], harness.Call]
"""Takes one set of buffers, and returns the call that is timed on it."""

Times: TypeAlias = dict[str, list[float]]

OURS, COPY = "ropekit", "copy"
GPU_PACKAGES = {"FlashInfer": "flashinfer", "Liger": "liger_kernel"}


def ropekit(buffers: Any) -> harness.Call:
    call: harness.Call = buffers.run
    return call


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


def _available(name: str, device: str) -> bool:
    package = GPU_PACKAGES.get(name)
    if package is None or (device == "cuda" and importlib.util.find_spec(package)):
        return True
    print(f"{name} is left out: it needs a GPU and the package {package}", file=sys.stderr)
    return False


def measure(
    workload: Layer | Hidden, contender: Contender, tokens: int, device: str, exact: bool = True
) -> float:
    """Checks the contender's result, and then times it."""
    moved = workload.token_bytes * tokens
    sets = [workload.build(tokens, device) for _ in range(harness.set_count(moved))]
    calls = [contender(buffers) for buffers in sets]
    verify(sets[0], calls[0], exact)
    return harness.device_time(calls, moved, device)


def compare(
    title: str,
    workload: Layer | Hidden,
    contenders: Mapping[str, Contender],
    options: argparse.Namespace,
) -> Times:
    """Prints and returns the times of the contenders that `options` selects, and of a copy."""
    torch.manual_seed(0)
    device = options.device
    copies = [harness.copy_time(workload.token_bytes * n, device) for n in options.tokens]
    times: Times = {}
    for name, contender in contenders.items():
        if not matches(name, options.only) or not _available(name, device):
            continue
        try:
            times[name] = [
                measure(workload, contender, n, device, exact=name == OURS) for n in options.tokens
            ]
        except Exception as error:
            if name == OURS:
                raise
            print(f"{name} is left out: it failed with {error!r}", file=sys.stderr)
        else:
            print(name, *(f"{time:.2f}" for time in times[name]), file=sys.stderr, flush=True)
    peers = [row for name, row in times.items() if name != OURS]
    times[COPY] = copies

    def ratios(above: Sequence[float], below: Sequence[float]) -> list[str]:
        return [f"{a / b:.2f}x" for a, b in zip(above, below, strict=True)]

    rows: list[list[object]] = [[name, *row] for name, row in times.items()]
    if OURS in times and peers:
        fastest = [min(column) for column in zip(*peers, strict=True)]
        rows.append(["fastest peer / ropekit", *ratios(fastest, times[OURS])])
    if OURS in times:
        rows.append(["ropekit / copy", *ratios(times[OURS], times[COPY])])
    harness.print_table(f"{title}: microseconds per call", ["tokens", *options.tokens], rows)
    return times
