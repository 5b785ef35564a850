"""Chooses how calls are timed: small ones on a GPU as a model runs them, others back to back."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias

import torch

from benchmarks.common import harness, in_model
from benchmarks.common.harness import Call

Times: TypeAlias = dict[str, float]

OURS = "ropekit"
FLOOR = "floor"  # An elementwise kernel in a model, and otherwise a copy of the same bytes.
ERROR = "standard error"  # Of ropekit's time in a model.
SMALL_TOKENS, SMALL_BYTES = 2048, 128 << 20
MIB = 1 << 20


class Operands(Protocol):
    """One layer's tensors. `fresh` are those that a matrix product would just have written."""

    tokens: int
    fresh: list[torch.Tensor]

    def another(self) -> Operands: ...


@dataclass(frozen=True)
class Setting:
    device: str
    method: str = "auto"
    seconds: float = 0.15

    def is_in_model(self, tokens: int, moved_bytes: int) -> bool:
        small = tokens <= SMALL_TOKENS and moved_bytes <= SMALL_BYTES
        return small and self.device == "cuda" if self.method == "auto" else self.method == "model"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    parser.add_argument(
        "--method",
        choices=["auto", "model", "back-to-back"],
        default=Setting.method,
        help=f"auto times up to {SMALL_TOKENS:,} tokens on a GPU between two matrix products",
    )
    parser.add_argument(
        "--seconds", type=float, default=Setting.seconds, help="for each timing, at most"
    )


def setting(options: argparse.Namespace) -> Setting:
    return Setting(options.device, options.method, options.seconds)


@cache
def _large_copy_rate(mebibytes: int) -> float:
    return harness.copy_time(mebibytes * MIB, "cuda") / (mebibytes * MIB)


def _copy_time(moved_bytes: int, setting: Setting) -> float:
    if setting.device == "cuda" and moved_bytes > SMALL_BYTES:
        return _large_copy_rate(round(moved_bytes / MIB)) * moved_bytes
    return harness.copy_time(moved_bytes, setting.device, setting.seconds)


def _site(call: Call, operands: Operands) -> in_model.Site:
    """A call that brings `buffers` of its own has the projection write those."""
    return in_model.Site(call, getattr(call, "buffers", operands).fresh)


def time_contenders(
    first: Operands,
    contenders: Mapping[str, Callable[[Any], Any]],
    moved_bytes: int,
    setting: Setting,
) -> Times:
    """Microseconds for each contender, which makes a call of operands, and for the floor."""
    in_a_model = setting.is_in_model(first.tokens, moved_bytes)
    count = in_model.LAYERS if in_a_model else harness.set_count(moved_bytes)
    sets = [first, *(first.another() for _ in range(count - 1))]

    def calls(name: str) -> Sequence[Call]:
        return [contenders[name](operands) for operands in sets]

    if in_a_model:
        sites = {name: list(map(_site, calls(name), sets)) for name in contenders}
        sites[FLOOR] = [in_model.elementwise(operands.fresh) for operands in sets]
        estimates = in_model.added_times(sites, first.tokens, setting.seconds)
        return {name: x.time for name, x in estimates.items()} | {ERROR: estimates[OURS].error}
    times = {
        name: harness.device_time(calls(name), moved_bytes, setting.device, setting.seconds)
        for name in contenders
    }
    return times | {FLOOR: _copy_time(moved_bytes, setting)}


def best_peer(times: Times) -> list[Any]:
    """The best peer, and ropekit's time over that peer's."""
    others = {name: time for name, time in times.items() if name not in (OURS, FLOOR, ERROR)}
    if not others:
        return [None, None]
    best = min(others, key=others.__getitem__)
    return [best, times[OURS] / others[best]]
