"""Keeps the two runs of a checkpoint alike.

Both must save the same tensors, but what is fused depends on hooks and modes, which may be there
for one run only. So the first run fuses a module's steps only if no hook is below it, and the
second does as the first did.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def has_foreign_mode() -> bool:
    """Whether a mode is watching that might tell ropekit's operators from the model's own."""
    if torch._C._len_torch_dispatch_stack() and not all(
        type(mode).__module__ == "torch.utils.checkpoint" or getattr(mode, "sees_ropekit", False)
        for mode in _get_current_dispatch_mode_stack()
    ):
        return True
    return torch._C._is_torch_function_mode_enabled() and any(
        type(x) is not DeviceContext for x in torch.overrides._get_current_function_mode_stack()
    )


class Run(NamedTuple):
    """The ids are those of the modules whose steps the first run fused, and of all below those."""

    was_watched: bool  # by a mode or a global hook, so that the model's own code ran
    fused: set[int]
    below: set[int]
    is_second: bool = False

    def fuses(self, owners: tuple[Any, ...]) -> bool:
        """Whether the code of the first module among `owners` may fuse its steps."""
        module = next((each for each in owners if isinstance(each, nn.Module)), None)
        if id(module) in self.fused or id(module) in self.below:
            return True
        if module is None or self.is_second:
            return False
        below = list(module.modules())[1:]
        if any(vars(each)[name] for each in below for name in _HOOKS):
            return False
        self.fused.add(id(module))
        self.below.update(map(id, below))
        return True


_runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()


def current() -> Run | None:
    """Of the checkpoint that is running."""
    hooks = _saved_tensors_hooks(True)
    if hooks is None or not torch.is_grad_enabled():
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        new = Run(bool(_has_any_global_hook()) or has_foreign_mode(), set(), set())
        return _runs.setdefault(cells["frame"].cell_contents, new)
    first = _runs.get(cells["target_frame_ref"].cell_contents())
    return first and first._replace(is_second=True)


def had_no_hooks(module: nn.Module | None) -> bool:
    """Whether this is a second run, and in the first the module had no hook. None is any module."""
    run = current()
    if run is None or not run.is_second or run.was_watched:
        return False
    return module is None or id(module) in run.below
