"""The native module's checks, for tensors that have no memory: meta tensors and a compiler's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropekit import _native
from ropekit._table import dtype_spelling


def _example(value: Any) -> Any:
    """A symbolic number's value in the call being traced, or None. Asking adds no guard."""
    return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def check(native: Callable[..., Any], *arguments: Any, inplace: bool) -> None:
    """Raises what `native` would for these named tuples, but for the tensors' values."""
    storages: dict[torch.UntypedStorage, int] = {}

    def outline(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return _example(x)
        storage = storages.setdefault(x.untyped_storage(), len(storages))
        offset, dtype = _example(x.storage_offset()), dtype_spelling(x.dtype)
        shape, strides = ([_example(n) for n in each] for each in (x.shape, x.stride()))
        return _native.Outline(storage, offset * x.itemsize, dtype, shape, strides)

    native(*[each._make(map(outline, each)) for each in arguments], inplace=inplace, guard=False)
