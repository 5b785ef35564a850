"""Tries a call on guessed arguments, so that the report can speak before the model has run.

Nothing that runs depends on a trial: each real call has a proof of its own.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ropekit.hf._proof import NormForm, Proof, RotationForm, prove

_WIDTH = 16
_TABLE = re.compile(r"freq|rope|rotary|emb|table|cache|^pe$|^pos$")
# The shape of x, and those of its table's rows. Batch is 2, tokens are 5 and heads are 3.
_LAYOUTS = (
    ((2, 3, 5), (2, 5)), ((2, 5, 3), (5,)), ((2, 5, 3), (2, 5)), ((2, 3, 5), (5,)),
    ((2, 5, 3), (1, 5, 1)), ((5, 3), (5,)), ((2, 3, 5), (2, 1, 5)), ((2, 5), (2, 5)),
)  # fmt: skip


def parameters(callee: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(
            callee.forward if isinstance(callee, nn.Module) else callee
        ).parameters
    except (TypeError, ValueError):
        return {}


def _tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _required(callee: Any, given: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, each in parameters(callee).items()
        if name not in given
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and (each.default is each.empty or name in ("cos", "sin"))
    ]


def try_norm(callee: Any, known: list[Proof]) -> NormForm | RotationForm | str:
    """`known` holds the trials of like modules, and gains this one."""
    module = getattr(callee, "__self__", None)
    width, dtype = getattr(module, "normalized_shape", None) or [64], torch.float32
    width = width if isinstance(width, int) else width[-1]
    for weight in module.parameters() if isinstance(module, nn.Module) else ():
        width, dtype = (weight.shape or [1])[-1], weight.dtype
    x = _tensor(3, 5, width, dtype=dtype)
    arguments = [x]
    for name in _required(callee, {})[1:]:
        arguments.append(1e-6 if "eps" in name else _tensor(width) if name[0] == "w" else x)  # type: ignore[arg-type]
    if "gate" in parameters(callee) and len(arguments) == 1:
        arguments.append(x)
    for proof in known:
        if proof.guard(callee, tuple(arguments), {}) is not None:
            return proof.form
    known.insert(0, prove("norm", callee, tuple(arguments), {}, trial=True))
    del known[8:]
    return known[0].form


def _guesses(names: list[str]) -> Iterator[dict[str, Any]]:
    packed = [name for name in names[1:] if _TABLE.search(name) and not re.search("cos|sin", name)]
    for width, (x_rows, rows) in itertools.product((_WIDTH, _WIDTH // 2), _LAYOUTS):
        table = _tensor(*rows, width)
        forms = [(table, table), _tensor(*rows, 2 * width)]
        if width < _WIDTH:
            forms = [
                _tensor(*rows, width, dtype=torch.complex64),
                _tensor(*rows, width, 2),
                (table, table),
            ]
        for form in forms if packed else [None]:
            yield {
                name: form if name in packed
                else table if re.search("cos|sin", name)
                else _tensor(*x_rows, _WIDTH)
                for name in names
            }  # fmt: skip


def try_rotation(callee: Any, constants: Mapping[str, Any]) -> NormForm | RotationForm | str:
    """`constants` are the arguments that the call spells out."""
    reasons = []
    for guess in _guesses(_required(callee, constants)):
        form = prove("rotation", callee, (), {**guess, **constants}, trial=True).form
        if not isinstance(form, str):
            return form
        reasons.append(form)
    # A wrong guess fails on its shapes, which says nothing about the code.
    return min(reasons, key=lambda reason: ("cannot follow" in reason, "(" in reason))
