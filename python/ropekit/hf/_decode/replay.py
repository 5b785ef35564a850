"""The replayed steps of one call of `generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ropekit.hf._decode.graph import Outputs
from ropekit.hf._decode.inputs import Inputs
from ropekit.hf._decode.plans import Plans
from ropekit.hf._decode.program import Eager
from ropekit.hf._decode.snapshot import Snapshot
from ropekit.hf._decode.store import Access

_LEAST_SPARE = 64 << 20


@contextlib.contextmanager
def _ordinary(device: torch.device, casts: bool = False) -> Iterator[None]:
    """What is kept must also serve a later call, in whatever mode that is."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if not casts:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


class Replay:
    def __init__(self, model: nn.Module, plans: Plans, inputs: Inputs, watches: bool) -> None:
        self.plans, self.inputs = plans, inputs
        self.sources = inputs.cache.layers
        self.length, self.mask = inputs.length, inputs.real()[:, :-1]  # of the accepted tokens
        self.outputs: Outputs | None = None  # of a step that is launched and not yet accepted
        with _ordinary(inputs.device, casts=True):
            snapshot = Snapshot(model)
            self.plan = plans.find(model, snapshot, inputs)
            self._require_unbroken_rows(inputs.real())
            self.seat = plans.take(self.plan, inputs, state := inputs.state())
            self.seat.lane.join()
            self.seat.state.copy_(state)
        self.tensors = snapshot.tensors
        self.is_unchanged = snapshot.watch() if watches else lambda: True
        # Holding the storages keeps a graph's addresses valid, whatever a callback does.
        self.storages = [self.tensors[x.place].untyped_storage() for x in self.plan.program.leaves]
        addresses = [each.data_ptr() for each in self.storages]
        if addresses != self.seat.addresses:
            self.seat.addresses, self.seat.graphs = addresses, {}
        # Memory may exceed what eager steps take by a tenth.
        self.spare = max(sum(each.nbytes() for each in self.storages) // 10, _LEAST_SPARE)
        self.bound = 0
        self.tokens, self.counters = (
            self.seat.state[: inputs.batch],
            self.seat.state[inputs.counting :],
        )

    def _require_unbroken_rows(self, real: Tensor) -> None:
        """A window counts padding too, and a row in the store has none."""
        if self.inputs.mask is None:
            return
        spans = (node.args["span"] for node in self.plan.program.nodes if "span" in node.args)
        checked = real if any(span.arguments[1] for span in spans) else real[:, -2:]
        if not (real[:, -1:] & (checked[:, 1:] >= checked[:, :-1])).all():
            raise Eager("padding follows a token, within a sliding window")

    def _next_bound(self) -> int:
        """It depends on the length alone, since the order of attention's sums depends on it."""
        store, needed = self.seat.store, self.length + 1
        affordable = (self.spare + store.bytes(needed) // 10) // store.bytes(1)
        step = 1 << min(max(affordable, 32), max(needed // 8, 256)).bit_length() - 1
        return -(-needed // step) * step

    def _prepare(self) -> None:
        seat, is_first = self.seat, not self.bound
        self.bound = bound = self._next_bound()
        if bound > seat.store.capacity:
            seat.graphs.clear()
        if is_first:
            seat.store.load(self.sources, self.mask, bound)
        elif bound > seat.store.capacity:
            seat.store.grow(bound)
        self.graph = seat.graphs.get(bound)
        if self.graph is None:
            store, state, program, tensors = seat.store, seat.state, seat.plan.program, self.tensors
            _, before, after, _ = self.inputs.views(state)

            def step() -> Outputs:
                with _ordinary(store.device):
                    return program.run(state, tensors, Access(store, before, after, bound))

            self.graph = seat.lane.capture(step)
            if self.graph is not step:  # which would keep the model's tensors alive
                seat.graphs[bound] = self.graph

    def launch(self, tokens: Tensor | None = None) -> None:
        """Starts the first step, or with `tokens` the one that follows the last accepted."""
        if tokens is not None:
            self.tokens.copy_(tokens)
            self.counters.add_(1)
        if self.length >= self.bound:
            with _ordinary(self.inputs.device):
                self._prepare()
        assert self.graph is not None
        self.outputs = self.graph()

    def check(self, inputs: Inputs, is_regular: bool) -> None:
        """Raises unless the launched step is the one that `generate` now asks for.

        Comparing values does not wait for the step, but costs the host a fifth of a small model's.
        Inputs that are regular by construction are spared it from the third step on.
        """
        given = None if is_regular and self.length > self.inputs.length + 1 else inputs.given()
        if not (
            self.outputs is not None
            and inputs.cache is self.inputs.cache
            and inputs.signature == self.inputs.signature
            and (given is None or torch.equal(given, self.seat.state[: len(given)]))
        ):
            raise Eager("a step's inputs do not follow from the last one's")
        if not self.is_unchanged():
            raise Eager("the model changes between steps")

    def accept(self) -> Any:
        assert self.outputs is not None
        self.seat.lane.join()
        outputs, self.outputs = self.outputs, None
        self.length += 1
        # The loop copies the logits at once.
        kept = {name: x if name == "logits" else x.clone() for name, x in outputs.items()}
        return self.plan.output_class(**kept, **{self.inputs.cache_name: self.inputs.cache})

    def close(self, restore: bool, failed: bool) -> None:
        """With `restore`, transformers' layers get all accepted tokens."""
        seat = self.seat
        seat.lane.join()
        keep = not failed and seat.store.bytes(seat.store.capacity) <= self.spare
        if restore:
            mask = nn.functional.pad(self.mask, (0, self.length - self.inputs.length), value=True)
            seat.store.unload(self.sources, mask, keep)
        seat.lane.follow()
        self.plans.give_back(seat, keep, self.spare)
