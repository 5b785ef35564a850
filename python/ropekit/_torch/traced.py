"""Imported only under a compiler, because `allow_in_graph` loads Dynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ropekit import _native
from ropekit._torch import outline
from ropekit._torch.arguments import NormOptions, NormTensors, RopeOptions, RopeTensors

_CALLS: dict[str, tuple[Any, Any, Any]] = {
    "rope": (_native.flat_rope, RopeTensors, RopeOptions),
    "rms_norm": (_native.flat_rms_norm, NormTensors, NormOptions),
}


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def reject_overlap(name: str, tensors: list[Any], options: list[Any]) -> None:
    """Checks an in-place call on the example tensors, whose views share storage as real ones do."""
    given = [x for x in tensors if x is not None]
    examples = [x for x in given if isinstance(x, FakeTensor)]  # the rest are constants
    if not isinstance(given[0], FakeTensor) or free_unbacked_symbols(examples):
        return
    if len({x.untyped_storage() for x in examples}) < len(examples):
        native, tensors_kind, options_kind = _CALLS[name]
        outline.check(native, tensors_kind(*tensors), options_kind(*options), inplace=True)
