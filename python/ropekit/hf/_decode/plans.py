"""What a model keeps between calls of `generate`: programs, and a few graphs with their stores."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ropekit.hf._decode.fuse import fuse
from ropekit.hf._decode.graph import CudaLane, Lane, Outputs
from ropekit.hf._decode.inputs import Inputs
from ropekit.hf._decode.program import Eager, Program
from ropekit.hf._decode.snapshot import Snapshot
from ropekit.hf._decode.store import Layer, Store
from ropekit.hf._decode.trace import trace

MOST_PLANS, MOST_SEATS = 32, 4


def reason_of(error: Exception) -> str:
    if isinstance(error, Eager):
        return str(error)
    return f"a step could not be recorded ({type(error).__name__}: {error})".partition("\n")[0]


@dataclass(eq=False)
class Plan:
    program: Program
    output_class: type
    layers: tuple[Layer, ...]


@dataclass(eq=False)
class Seat:
    """A store and the graphs that hold its addresses. One call has it at a time."""

    plan: Plan
    lane: Lane
    store: Store
    state: Tensor
    addresses: list[int] = field(default_factory=list)  # of the model's tensors in the graphs
    graphs: dict[int, Callable[[], Outputs]] = field(default_factory=dict)  # by their bound


class Plans:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._plans: list[tuple[Any, Plan | str]] = []  # the last used first, as are the seats
        self.seats: list[Seat] = []
        self._lanes: list[tuple[torch.device, Lane]] = []  # that no seat has

    def find(self, model: nn.Module, snapshot: Snapshot, inputs: Inputs) -> Plan:
        layers = tuple(
            Layer.of(layer, inputs.batch, inputs.length, inputs.device)
            for layer in inputs.cache.layers
        )
        key = inputs.signature, layers, snapshot.facts
        with self._lock:
            found = next((each for each in self._plans if each[0] == key), None)
            if found is None:
                try:
                    program, output_class = trace(model, snapshot, inputs, layers)
                    found = key, Plan(fuse(program, inputs.batch), output_class, layers)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # if it is the model's own, an eager step raises it
                    found = key, reason_of(error)
            self._plans = [found, *(x for x in self._plans if x is not found)][:MOST_PLANS]
        if isinstance(found[1], str):
            raise Eager(found[1])
        return found[1]

    def take(self, plan: Plan, inputs: Inputs, state: Tensor) -> Seat:
        device = inputs.device
        with self._lock:
            if seat := next((each for each in self.seats if each.plan is plan), None):
                self.seats.remove(seat)
                return seat
            if idle := next((each for each in self._lanes if each[0] == device), None):
                self._lanes.remove(idle)
        lane = idle[1] if idle else CudaLane(device) if device.type == "cuda" else Lane()
        return Seat(plan, lane, Store(plan.layers, inputs.batch, device), state)

    def give_back(self, seat: Seat, keep: bool, spare: int) -> None:
        """Keeps the latest seats whose stores fit in `spare` bytes together."""
        with self._lock:
            seats = self.seats = [seat, *self.seats] if keep else self.seats
            dropped = [] if keep else [seat]
            while (
                len(seats) > MOST_SEATS
                or sum(x.store.bytes(x.store.capacity) for x in seats) > spare
            ):
                dropped.append(seats.pop())
            self._lanes += [(each.store.device, each.lane) for each in dropped]
