"""Keeps the two runs of a checkpoint alike.

Both must save the same tensors, but what is fused depends on hooks, which may be there for one run
only. So the first run fuses a module's steps only if no hook is below it, and the second does as
the first did.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Record(NamedTuple):
    """The ids of the modules whose steps the first run fused, and of all modules below those."""

    fused: set[int]
    below: set[int]


_records: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()


def current() -> tuple[Record | None, bool]:
    """The record of the checkpoint that is running, and whether this is its second run."""
    hooks = saved_tensors_hooks(True)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return _records.setdefault(cells["frame"].cell_contents, Record(set(), set())), False
    reference = cells.get("target_frame_ref")
    return reference and _records.get(reference.cell_contents()), True


def had_no_hooks(module: nn.Module | None) -> bool:
    """Whether this is a second run, and in the first the module had no hook. None is any module."""
    record, again = current()
    return (
        again
        and record is not None
        and (id(module) in record.below if module is not None else bool(record.fused))
    )
