"""Proves that a call of a model's code is an RMS norm or a rotation.

The code runs on stand-ins that hold no data and allow no side effect (`sandbox`, `symbols`). That
gives a formula for each channel of its result (`terms`), which is compared with ropekit's
(`norms`, `rotations`). All that the code read on the way becomes a guard (`guards`): a later call
that passes it has the same formula.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ropekit.hf._proof import sandbox
from ropekit.hf._proof.guards import Mismatch, Trace
from ropekit.hf._proof.norms import NormForm, match_norm
from ropekit.hf._proof.rotations import RotationForm, match_rotation

__all__ = ["Mismatch", "NormForm", "Proof", "RotationForm", "prove"]


class Proof(NamedTuple):
    """What a kind of call computes, or why ropekit cannot."""

    # Takes the callee, its arguments and its keywords. Gives the tensors that `form` refers to by
    # index, or None for a call of another kind.
    guard: Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
    form: NormForm | RotationForm | str


def prove(
    kind: str,
    callee: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    trial: bool = False,
) -> Proof:
    """Examines one call. In a `trial` the tensors are guesses, so their devices do not count."""
    trace = Trace(trial)
    form: NormForm | RotationForm | str
    try:
        result = sandbox.run(trace, callee, arguments, keywords)
        form = match_norm(trace, result) if kind == "norm" else match_rotation(trace, result)
    except Mismatch as mismatch:
        form = str(mismatch)
    except Exception as error:  # the model's code, on stand-ins that do not have all of torch
        form = f"it does something that ropekit cannot follow ({type(error).__name__})"
    return Proof(trace.guard(), form)
