"""One run of transformers' own decoding loop, with replays in place of its calls of the model.

The loop waits for the device after each token. So the next step starts as soon as its token is
queued, on another stream, and the loop's checks and bookkeeping run beside it. When the loop then
calls the model, it gets that step's outputs if its inputs are the ones that were foreseen.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.cache_utils import DynamicLayer

from ropekit.hf._decode.fuse import PROJECTIONS
from ropekit.hf._decode.inputs import Inputs
from ropekit.hf._decode.plans import Plans, reason_of
from ropekit.hf._decode.program import Eager
from ropekit.hf._decode.replay import Replay
from ropekit.hf._modules import home
from ropekit.hf._report import Site


class Criteria(StoppingCriteriaList):
    """Stopping criteria are the first to see each new token."""

    on_token: Callable[[Tensor], None]

    def __call__(self, input_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        self.on_token(input_ids)
        return super().__call__(input_ids, *arguments, **keywords)


def _stand_in(session: Session, layer: Any) -> Any:
    stand_in = object.__new__(_Away)
    object.__setattr__(stand_in, "parts", (session, layer))
    return stand_in


class _Away(DynamicLayer):
    """Stands for a layer that is in the store. Any use of its contents brings them all back."""

    def __getattribute__(self, name: str) -> Any:
        session, layer = object.__getattribute__(self, "parts")
        if name == "get_seq_length" and session.replay:
            return lambda: session.replay.length
        if name not in ("is_sliding", "is_compileable", "sliding_window", "__class__"):
            session.give_up(Eager("something reads the cache between steps"))
        return getattr(layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        session, layer = object.__getattribute__(self, "parts")
        session.give_up(Eager("something changes the cache between steps"))
        setattr(layer, name, value)


class Session:
    def __init__(
        self,
        model: Any,
        plans: Plans,
        site: Site,
        criteria: Any,
        shows_cache: bool,
        calls_back: bool,
    ) -> None:
        self.model, self.plans, self.site = model, plans, site
        self.shows_cache, self.calls_back = shows_cache, calls_back
        self.max_length = criteria.max_length or math.inf
        # Only these can make a step's inputs anything but the last token at the next position.
        makers = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
        self.is_regular = all(
            home(each).startswith("transformers.")
            and each.__module__.startswith("transformers.generation.")
            for each in (*makers, *(type(rule).__call__ for rule in criteria))
        )
        self.replay: Replay | None = None
        self.has_token = self.is_over = False

    def on_token(self, input_ids: Tensor) -> None:
        self.has_token = True
        if self.replay and input_ids.shape[1] < self.max_length:
            try:
                if self.replay.outputs is not None:
                    raise Eager("the loop skips a step")
                self.replay.launch(input_ids[:, -1])
            except Exception as error:
                self.give_up(error)

    def step(self, arguments: dict[str, Any]) -> Any:
        """The model's outputs, or None if the model must be called."""
        if self.is_over or not self.has_token:  # the prompt may come in several calls
            return None
        try:
            inputs = Inputs(arguments)
            if self.replay:
                self.replay.check(inputs, self.is_regular)
            else:
                self._start(inputs)
        except Exception as error:
            self.give_up(error)
        return self.replay.accept() if self.replay else None

    def _start(self, inputs: Inputs) -> None:
        self.replay = replay = Replay(self.model, self.plans, inputs, self.calls_back)
        inputs.cache.layers = [_stand_in(self, layer) for layer in replay.sources]
        replay.launch()
        nodes = replay.plan.program.nodes
        fused = sum(node.op in PROJECTIONS for node in nodes)
        self.site.fused = True
        self.site.detail = f"replayed as {len(nodes)} calls, {fused} of them fused projections"

    def give_up(self, error: Exception) -> None:
        """The remaining steps are eager."""
        if not self.is_over:
            self.site.fall_back(reason_of(error))
            self.close(failed=True)

    def close(self, failed: bool = False) -> None:
        replay, self.replay, self.is_over = self.replay, None, True
        if replay:
            replay.inputs.cache.layers = replay.sources
            replay.close(self.shows_cache or failed, failed)
