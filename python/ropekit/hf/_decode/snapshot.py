"""All that a model's step may depend on apart from its tensors' contents, to compare by value."""

from __future__ import annotations

import functools
import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers import GenerationConfig

from ropekit.hf import _modules
from ropekit.hf._decode.program import Eager
from ropekit.hf._modules import home

PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_BOOKKEEPING = {*vars(nn.Module()), _modules.MARK, "__deepcopy__"} - {"training"}
# transformers leaves these hooks in place. One collects outputs, and one asks for a gradient.
_IDLE_HOOKS = "transformers.utils.output_capturing", "transformers.modeling_utils"
_WRAPPERS = {"forward", "_hf_hook", "_compiled_call_impl"}
_REGISTRIES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_LIBRARIES = {"torch", "transformers", "peft", "numpy", "ropekit", *sys.stdlib_module_names}
_RECORDS = SimpleNamespace, Namespace, threading.local
_DEEPEST, _LONGEST = 5, 1024  # a model may hold a tokenizer or a trainer, which no step reads


@functools.cache
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if type(each) is CodeType for name in _names(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_foreign(value: Any, scope: dict[str, Any]) -> bool:
    """Whether this is another file's function in a library, whose inside is left unread."""
    if type(value) is not FunctionType or value.__globals__ is scope:
        return False
    return home(value).partition(".")[0] in _LIBRARIES


def _require_plain_call(module: nn.Module) -> None:
    state, kind = vars(module), type(module).__name__
    for hooks in state["_forward_hooks"], state["_forward_pre_hooks"]:
        if hooks and not all(home(hook) in _IDLE_HOOKS for hook in hooks.values()):
            raise Eager(f"a {kind} has a hook")
    if "_hf_hook" in state:
        raise Eager("accelerate moves the model's tensors between devices")
    if state.get("_compiled_call_impl") or not (
        _modules.installed(module)
        or _modules.has_own_forward(module)
        or home(state["forward"]) == "accelerate.utils.operations"  # autocast
    ):
        raise Eager(f"the forward of a {kind} is wrapped or compiled")


class Snapshot:
    """A program holds for any snapshot with equal `facts`, which keep no tensor or module alive."""

    def __init__(self, model: nn.Module) -> None:
        if any(_GLOBAL_HOOKS):
            raise Eager("all modules have a hook")
        matmul = torch.backends.cuda.matmul
        self.facts: list[Any] = [
            matmul.fp32_precision,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction,
        ]
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self._seen: dict[int, int] = {}  # by identity, which holds as long as the model does
        self._storages: dict[int, int] = {}
        self._states: list[dict[str, Any]] = []  # of modules
        self._containers: list[Any] = [*_GLOBAL_HOOKS]
        self._add(model, "", 0)

    def watch(self) -> Callable[[], bool]:
        """Gives a test that the model is as it is now, which is fast enough for every step."""
        live = [*self._states, *(state[name] for state in self._states for name in _REGISTRIES)]
        live += self._containers
        copies = [dict(dict.items(x)) if isinstance(x, dict) else x.copy() for x in live]
        tensors = [x for x in self.tensors if not x.is_inference()]  # which count no writes

        def marks() -> list[int]:
            return [x._version for x in tensors] + [x.data_ptr() for x in self.tensors]

        first = marks()

        def is_unchanged() -> bool:
            try:
                return live == copies and marks() == first
            except (RuntimeError, ValueError):  # an array was compared with its successor
                return False

        return is_unchanged

    def _is_new(self, value: Any) -> bool:
        count = len(self._seen)
        number = self._seen.setdefault(id(value), count)
        self.facts.append(number)
        return number == count

    def _items(self, items: Any, depth: int) -> None:
        for name, value in list(items):  # another thread may be running the model
            if type(value) in PLAIN:
                self.facts += name, value
            else:
                self.facts.append(name)
                self._add(value, name, depth)

    def _add(self, value: Any, name: Any, depth: int) -> None:
        kind = type(value)
        self.facts.append(kind)
        if kind in PLAIN or isinstance(value, type | Number | range) or kind is ModuleType:
            self.facts.append(value)
        elif kind is MethodType:
            self.facts.append(value.__func__)
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self.facts.append(len(value))
            if isinstance(value, dict | list | set | deque) and len(value) <= _LONGEST:
                self._containers.append(value)
            if value and len(value) <= _LONGEST and depth < _DEEPEST:
                parts = (*value, *value.values()) if isinstance(value, dict) else value
                self._items(enumerate(parts), depth + 1)
        elif isinstance(value, np.ndarray | np.generic):
            self.facts += value.dtype, value.shape, hash(value.tobytes())
        elif kind is slice:
            self._add((value.start, value.stop, value.step), name, depth)
        elif isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, Tensor):
            self._tensor(value, str(name))
        elif issubclass(kind, GenerationConfig) or not self._is_new(value):
            pass
        elif kind is FunctionType:
            self._function(value, None)
        elif kind is functools.partial:
            self._add((value.func, value.args, value.keywords), name, depth)
        elif kind is ContextVar:
            self._add(value.get(None), name, depth)
        elif (
            depth < _DEEPEST
            and hasattr(value, "__dict__")
            and (kind in _RECORDS or kind.__module__ not in sys.stdlib_module_names)
        ):
            self._containers.append(vars(value))
            self._items(vars(value).items(), depth + 1)
        else:
            self.facts.append(id(value))

    def _module(self, module: nn.Module) -> None:
        """Every call of `generate` comes here for every module, so it goes round `_add`."""
        if not self._is_new(module):
            return
        state, kind = vars(module), type(module)
        self._states.append(state)
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or not _WRAPPERS.isdisjoint(dict.keys(state))
        ):
            _require_plain_call(module)
        if self._is_new(kind):
            self._function(kind.forward, kind)
        self._items([each for each in dict.items(state) if each[0] not in _BOOKKEEPING], 0)
        for name, x in (*state["_parameters"].items(), *state["_buffers"].items()):
            self.facts += name, type(x)
            if x is not None:
                self._tensor(x, name)
        for name, child in state["_modules"].items():
            self.facts += name, type(child)
            if child is not None:
                self._module(child)

    def _tensor(self, x: Tensor, name: str) -> None:
        if not self._is_new(x):
            return
        self.facts += x.dtype, x.shape, x.device
        if x.__dict__:  # quantised weights keep their scales there
            self._items(vars(x).items(), 1)
        if x.layout is torch.strided and (
            type(x) is nn.Parameter or not is_traceable_wrapper_subclass(x)
        ):
            first = self._storages.setdefault(x.untyped_storage()._cdata, len(self.tensors))
            self.facts += x.stride(), x.storage_offset(), first
            self.tensors.append(x)
            self.names.append(name)

    def _function(self, function: Any, owner: type | None) -> None:
        """The function, and what it may read from its closure, its file and its class."""
        function = function.fget if type(function) is property else function
        if type(function) is not FunctionType or not self._is_new(function.__code__):
            self._closure(function, owner)
            return
        self._closure(function, owner)
        if home(function).startswith(("transformers.utils.", "torch.nn.modules.module")):
            return
        names, scope = _names(function.__code__), function.__globals__
        scopes = [scope]
        for each in scopes:
            for name in filter(each.__contains__, names):
                value = each[name]
                if isinstance(value, ModuleType):
                    if not any(vars(value) is known for known in scopes):
                        scopes.append(vars(value))
                elif _is_foreign(value, scope):
                    self.facts.append(value)
                else:
                    self._add(value, name, 2)
        for base in owner.__mro__[:-2] if owner else ():
            for name in filter(vars(base).__contains__, names):
                member = vars(base)[name]
                if type(member) not in (FunctionType, property):
                    self._add(member, name, 2)
                elif self._is_new(member):
                    self._function(member, owner)

    def _closure(self, function: Any, owner: type | None) -> None:
        self.facts.append(function if type(function) is FunctionType else id(function))
        for cell in getattr(function, "__closure__", None) or ():
            try:
                value = cell.cell_contents
            except ValueError:  # the variable is not set
                continue
            if type(value) is not FunctionType:
                self._add(value, "", 2)
            elif self._is_new(value):
                self._function(value, owner)
