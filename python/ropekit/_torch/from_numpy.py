"""NumPy arrays beside CPU tensors. A direct call takes them, so the dispatcher's road must too."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ropekit._torch.arguments import AppendTensors, Maybe, NormTensors, RopeTensors
from ropekit._torch.registry import define

_Tensors = TypeVar("_Tensors", RopeTensors, AppendTensors, NormTensors)

# These are written, or give their kind to a result.
_TENSORS_ONLY = ("q", "k", "x", "residual", "k_cache", "v_cache", "out")


def as_tensor(name: str, value: Any) -> Maybe:
    """Shares the array's memory if torch can."""
    if value is None or isinstance(value, Tensor):
        return value
    if name in _TENSORS_ONLY or not isinstance(value, (np.ndarray, np.generic)):
        raise TypeError(
            f"{name} must be a torch tensor where gradients or tracing are involved, "
            f"got {type(value).__name__}"
        )
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value)
    array = np.asarray(value)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def convert(values: _Tensors, gradient: bool = False) -> _Tensors:
    """With `gradient` the arrays are copied, as autograd cannot tell if one changes afterwards."""
    kind, names = type(values), values._fields
    shared = kind(*[as_tensor(name, value) for name, value in zip(names, values, strict=True)])
    if not gradient:
        return shared
    rows = _rows_in_reach(shared) if isinstance(shared, RopeTensors) else None
    copies = [
        tensor
        if value is None or isinstance(value, Tensor)
        else torch.ops.ropekit.snapshot.default(tensor, rows if name in ("cos", "sin") else None)
        for name, value, tensor in zip(names, values, shared, strict=True)
    ]
    return kind(*copies)


def _rows_in_reach(tensors: RopeTensors) -> Maybe:
    """A bound on the table rows that the call reads. A table can be far larger than q."""
    given = [x for x in (tensors.ids, tensors.starts, tensors.cu_seqlens) if x is not None]
    if not given or type(given[0]) is not Tensor or given[0].numel() == 0 or tensors.q.ndim < 3:
        return None
    rows: Tensor = given[0].max().long().clamp(0, 1 << 62) + tensors.q.shape[-3] + 1
    return rows


def _snapshot(arguments: Any, *, inplace: bool, guard: bool) -> Any:
    if guard:
        return NotImplemented
    x, rows = arguments
    if rows is None or x.ndim == 0:
        return x.clone()
    copy, count = torch.empty_like(x), int(rows)
    copy[:count] = x[:count]
    return copy


# An operator, because the compiler would drop a plain clone. Rows from `rows` on are left unset.
define("snapshot(Tensor x, Tensor? rows) -> Tensor", _snapshot, lambda a: torch.empty_like(a.x))
