"""Gives one module another forward, and says when calling a module only runs its forward."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ropekit.hf._checkpoint import current, had_no_hooks

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_MODULE_CALL, _CALL_IMPL = nn.Module._wrapped_call_impl, nn.Module._call_impl
_PROJECTION = re.compile(r"\w*Linear\w*|Conv1D|Identity|Dropout|(Module|Parameter)Dict")
_LIBRARIES = "torch.", "transformers.", "peft.", "bitsandbytes.", "torchao."
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_FORWARD, _FORWARD_PRE, _BACKWARD, _BACKWARD_PRE = _GLOBAL_HOOKS
MARK = "_ropekit_forward"  # the attribute that holds the forward which was installed
_thread = threading.local()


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


def direct(module: nn.Module) -> Any:
    """The class's forward, if calling the module would do nothing but run that. Otherwise None."""
    state, kind = module.__dict__, type(module)
    if kind._call_impl is not _CALL_IMPL or "_compiled_call_impl" in state:
        return None
    # Spelled out, because a decoding step asks this a dozen times a layer.
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ) and not had_no_hooks(module):
        return None
    if (_FORWARD or _FORWARD_PRE or _BACKWARD or _BACKWARD_PRE) and not (
        getattr(_thread, "hooks_ran", False) or had_no_hooks(None)
    ):
        return None
    if kind.__call__ is not _MODULE_CALL and (
        home(kind.__call__) != "transformers.modeling_layers" or checkpoints(module)
    ):
        return None
    method: Any = state.get("forward")
    if method is None or (method is state.get(MARK) and state[MARK].__self__ is module):
        return getattr(kind, "forward", None)  # a scripted module's class has none
    if method is state.get(MARK):  # its attributes were copied by hand from another module
        install(module, state[MARK].__func__)
        return kind.forward
    is_own = type(method) is MethodType and method.__self__ is module
    return method.__func__ if is_own and method.__func__ is getattr(kind, "forward", None) else None


class _Attributes:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)


def children(module: Any, kind: type, names: tuple[str, ...]) -> Any:
    """Maps each name to `getattr(module, name)`, for which nn.Module takes several times as long.

    No base of the class `kind` has one of the names, or a `__getattr__` of its own.
    """
    if type(module) is not kind:
        return _Attributes(module)
    state, shared = module.__dict__, kind.__dict__
    members = state["_modules"]
    for name in names:
        if name in state or name in shared or name not in members:
            return _Attributes(module)
    return members


def fuses_in_checkpoint(owners: tuple[Any, ...]) -> bool:
    """Whether the code of the first module among `owners` may fuse its steps."""
    record, again = current()
    module = next((each for each in owners if isinstance(each, nn.Module)), None)
    if record is None or module is None:
        return False
    if not again and id(module) not in record.fused and id(module) not in record.below:
        below = list(module.modules())[1:]
        if not any(_GLOBAL_HOOKS) and not any(vars(x)[name] for x in below for name in _HOOKS):
            record.fused.add(id(module))
            record.below.update(map(id, below))
    return id(module) in record.fused or id(module) in record.below


def checkpoints(module: nn.Module) -> bool:
    return module.training and bool(getattr(module, "gradient_checkpointing", False))


def call_with_hooks(module: nn.Module, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Calls a module that other models share, with `forward` between its hooks."""

    @contextlib.contextmanager
    def hooks_ran() -> Iterator[None]:
        _thread.hooks_ran = True
        try:
            yield
        finally:
            _thread.hooks_ran = False

    twin = copy.copy(module)
    vars(twin)["forward"] = hooks_ran()(forward)
    return twin(*args, **kw)


@functools.cache
def _named_like_projection(name: str) -> bool:
    return bool(_PROJECTION.fullmatch(name))


def only_projects(module: nn.Module) -> bool:
    """Whether this is a library's linear layer, which changes no tensor, with nothing added."""
    return (
        _named_like_projection(type(module).__name__)
        and (type(module) is nn.ParameterDict or home(direct(module)).startswith(_LIBRARIES))
        and not getattr(module, "inplace", False)
        and all(map(only_projects, module.children()))
    )


def make_forward(kind: type[nn.Module], runner: Any) -> Callable[..., Any]:
    """A forward that gives `runner.run` whatever forward the module's class has at the time."""

    def forward(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        # The callback is still set in frames that torch.compile has given up on.
        if is_compiling() or _frame_callback():
            return type(module).forward(module, *arguments, **keywords)
        return runner.run(type(module).forward, module, arguments, keywords)

    forward.__code__ = forward.__code__.replace()  # torch.compile limits the variants of one code
    functools.update_wrapper(forward, kind.forward)
    forward.runner = runner  # type: ignore[attr-defined]
    return forward


class _State(dict[str, Any]):
    """A module's state without the patch, whose methods are bound to the original module.

    That is what pickle and copy.copy take. A deep copy binds methods anew, so it keeps them.
    """

    whole: dict[str, Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self.whole, memo)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _remove(state: dict[str, Any], module: nn.Module) -> None:
    for name in "__getstate__", "_replicate_for_data_parallel", "_call_impl":
        if home(getattr(state.get(name), "__func__", None)) == __name__:
            del state[name]
    ours = state.pop(MARK, False)
    if state.get("forward") is ours:
        del state["forward"]
    if state.get("_old_forward") is ours:
        state["_old_forward"] = MethodType(type(module).forward, module)


def _getstate(module: nn.Module) -> Any:
    whole = type(module).__getstate__(module)
    if type(whole) is not dict:
        return whole
    state = _State(whole)
    state.whole = whole
    _remove(state, module)
    return state


def install(module: nn.Module, forward: Callable[..., Any]) -> None:
    def replicate(module: nn.Module) -> nn.Module:
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        ours = installed(module)
        uninstall(replica)
        if ours:
            install(replica, forward)
        return replica

    def call(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if not is_compiling() and has_own_forward(module):
            vars(module)[_slot(module)] = vars(module)[MARK]
        return type(module)._call_impl(module, *arguments, **keywords)

    methods: dict[str, Any] = {MARK: forward, "__getstate__": _getstate}
    methods["_replicate_for_data_parallel"] = replicate
    if hasattr(type(module), "kernel_layer_name"):
        # The `kernels` package takes these modules' forward away at each train() and eval().
        methods["_call_impl"] = call
    vars(module).update({name: MethodType(each, module) for name, each in methods.items()})
    vars(module)[_slot(module)] = vars(module)[MARK]


def uninstall(module: nn.Module) -> None:
    _remove(vars(module), module)


def displaced(module: nn.Module) -> bool:
    """Whether something else has set the forward of a module that is still patched."""
    state = vars(module)
    restores = "_call_impl" in state and has_own_forward(module)
    return MARK in state and not installed(module) and not restores
