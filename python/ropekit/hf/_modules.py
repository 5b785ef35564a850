"""Gives one module another forward, and says when calling a module only runs its forward."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ropekit import _native
from ropekit.hf._checkpoint import had_no_hooks

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_MODULE_CALL, _TORCH = nn.Module._wrapped_call_impl, vars(nn.modules.module)
_PROJECTION = re.compile(r"\w*Linear\w*|Conv1D|Identity|Dropout|(Module|Parameter)Dict")
_LIBRARIES = "torch.", "transformers.", "peft.", "bitsandbytes.", "torchao."
PRODUCT = torch._C._nn.linear
GENERATE = "generate", "_get_stopping_criteria", "__call__"  # the methods that replay decode steps
_HELPERS = {"__deepcopy__", "_call_impl", *GENERATE}
MARK = "_ropekit_forward"  # the attribute that holds the forward which was installed


def home(function: Any) -> str:
    """Where a function was written. `__module__` would name the one that it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _slot(module: nn.Module) -> str:
    """Where the module keeps its forward. accelerate's hooks move it aside."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def installed(module: nn.Module) -> Any:
    """What runs the forward that `install` gave the module, if that is still in place."""
    method: Any = vars(module).get(MARK)
    is_in_place = vars(module).get(_slot(module), False) is method
    return vars(module)[MARK].runner if is_in_place else None


def has_own_forward(module: nn.Module) -> bool:
    method = vars(module).get(_slot(module))
    if method is None:
        return True
    # FSDP2 puts a module in a subclass after accelerate may have stored its forward.
    function = getattr(method, "__func__", None)
    stored = any(vars(base).get("forward", 0) is function for base in type(module).__mro__)
    kind = type(module)
    own = stored and function in (kind.forward, getattr(kind.forward, "__wrapped__", None))
    return own and method.__self__ is module


def _excuse(module: nn.Module, obstacle: str) -> bool:
    """Whether a hook or a replaced method of this name would make no difference to a call."""
    if obstacle == "__call__":
        is_layer = home(type(module).__call__) == "transformers.modeling_layers"
        return is_layer and nn.Module.__call__ is _MODULE_CALL and not checkpoints(module)
    if obstacle.endswith("_hooks"):
        return had_no_hooks(None if obstacle.startswith("_global") else module)
    method = vars(module)[obstacle]
    if obstacle == "forward":
        return bool(method == MethodType(type(module).forward, module))
    return _is_helper(obstacle, method)


# `member` is `getattr`, without the Python that torch runs for a module's parts. `direct` gives the
# class's forward, if calling the module would do nothing but run that, and otherwise None.
member, direct = _native.module_checks(_TORCH, MARK, _excuse)


def sliced(layers: Any, end: Any) -> Any:
    """What a loop over `layers[:end]` meets."""
    is_plain = type(layers) is nn.ModuleList and home(nn.ModuleList.__getitem__).startswith("torch")
    return list(layers)[:end] if is_plain else layers[:end]


def checkpoints(module: nn.Module) -> bool:
    return module.training and bool(getattr(module, "gradient_checkpointing", False))


@functools.cache
def _named_like_projection(name: str) -> bool:
    return bool(_PROJECTION.fullmatch(name))


def only_projects(module: nn.Module) -> bool:
    """Whether this is a library's linear layer, which changes no tensor, with nothing added."""
    return (
        _named_like_projection(type(module).__name__)
        and nn.functional.linear is PRODUCT
        and (type(module) is nn.ParameterDict or home(direct(module)).startswith(_LIBRARIES))
        and not getattr(module, "inplace", False)
        and all(map(only_projects, module.children()))
    )


def _called(module: nn.Module) -> Any:
    """The module that torch is calling: this one, or another that shares its `__dict__`."""
    caller = sys._getframe(2)
    called = caller.f_locals.get("self") if caller.f_globals is _TORCH else None
    return called if getattr(called, "__dict__", None) is module.__dict__ else module


def make_forward(kind: type[nn.Module], runner: Any) -> Callable[..., Any]:
    """A forward that gives `runner.run` whatever forward the module's class has at the time."""

    def forward(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        # The callback is still set in frames that torch.compile has given up on.
        if is_compiling() or _frame_callback():
            return type(module).forward(module, *arguments, **keywords)
        module = _called(module)
        return runner.run(type(module).forward, module, arguments, keywords)

    forward.__code__ = forward.__code__.replace()  # torch.compile limits the variants of one code
    functools.update_wrapper(forward, kind.forward)
    forward.runner = runner  # type: ignore[attr-defined]
    return forward


class _Attributes(dict[str, Any]):
    """A patched module's `__dict__`, which leaves the patch out of every copy and listing.

    The patch's methods are bound to this module, so a copy that had them would run this module.
    """

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if not _is_patch(self, name, value)}

    def __iter__(self) -> Any:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _is_patch(state: dict[str, Any], name: str, value: Any) -> bool:
    return (name in ("forward", MARK) and value is state.get(MARK)) or _is_helper(name, value)


def _is_helper(name: str, value: Any) -> bool:
    return name in _HELPERS and home(value).startswith("ropekit.hf.")


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> Any:
    if own := getattr(type(module), "__deepcopy__", None):
        twin = own(module, memo)
    else:
        twin = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
    if MARK in vars(module) and not displaced(module):
        install(twin, vars(module)[MARK].__func__)
    ours = (name for name in GENERATE if _is_helper(name, vars(module).get(name)))
    add_helpers(twin, {name: vars(module)[name].__func__ for name in ours})
    return twin


def _call_restored(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """The `kernels` package takes its layers' forward away at each train() and eval()."""
    if not is_compiling():
        if has_own_forward(module):
            vars(module)[_slot(module)] = vars(module)[MARK]
        module = _called(module)
    return type(module)._call_impl(module, *arguments, **keywords)


def add_helpers(module: nn.Module, functions: dict[str, Any]) -> None:
    """Gives the module these methods, which only its deep copies inherit."""
    if functions and type(vars(module)) is not _Attributes:
        module.__dict__ = _Attributes(vars(module))
    for name, function in (functions and functions | {"__deepcopy__": _deepcopy}).items():
        vars(module)[name] = MethodType(function, module)


def install(module: nn.Module, forward: Callable[..., Any]) -> None:
    state = module.__dict__ = _Attributes(vars(module))
    state[_slot(module)] = state[MARK] = MethodType(forward, module)
    state["__deepcopy__"] = MethodType(_deepcopy, module)
    if hasattr(type(module), "kernel_layer_name"):
        state["_call_impl"] = MethodType(_call_restored, module)


def uninstall(module: nn.Module) -> None:
    if MARK in vars(module) or type(vars(module)) is _Attributes:
        if _slot(module) != "forward" and installed(module):
            vars(module)[_slot(module)] = MethodType(type(module).forward, module)
        module.__dict__ = vars(module).copy()


def displaced(module: nn.Module) -> bool:
    """Whether something else has set the forward of a module that is still patched."""
    state = vars(module)
    restores = "_call_impl" in state and has_own_forward(module)
    return MARK in state and not installed(module) and not restores
