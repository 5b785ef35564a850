"""Runs a model's code so that it can change nothing, and all that it reads is guarded.

The function's own bytecode runs, so no source is needed, but with stand-ins for its arguments,
globals and closure. A stand-in can be read, and called if it is Python code or a known operation.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NoReturn

import torch
from torch import nn

from ropekit._native import definition_of
from ropekit.hf import _lazy, _modules
from ropekit.hf._proof import symbols
from ropekit.hf._proof.guards import Mismatch, Size, Trace
from ropekit.hf._proof.symbols import Symbol

_MISSING = object()
_PURE_BUILTINS = (
    "abs all any bool divmod enumerate float int len list map max min range reversed slice sum "
    "tuple zip"
)
_PLAIN = [getattr(builtins, name) for name in _PURE_BUILTINS.split()]
_READERS = (dict.get, contextvars.ContextVar.get)
_SIMPLE_DESCRIPTORS = FunctionType, staticmethod, MethodDescriptorType, MemberDescriptorType
_TORCH: dict[str, Callable[..., Any]] = {
    "cat": symbols.cat,
    "concat": symbols.cat,
    "concatenate": symbols.cat,
    "stack": symbols.stack,
    "rms_norm": symbols.rms_norm,
    "promote_types": torch.promote_types,
    # Subclasses are refused, and modes never get this far.
    **{f"_has_torch_function{end}": lambda *_: False for end in ("", "_unary", "_variadic")},
}


def _side_effect(*_: Any) -> NoReturn:
    raise Mismatch("it has a side effect")


@functools.lru_cache(maxsize=512)
def _objection(code: CodeType) -> str | None:
    """What the code might do that stand-ins could not notice."""
    steps = list(dis.get_instructions(code))
    names = [step.opname for step in steps]
    if {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"} & set(names) or any(
        step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps
    ):
        return "it has a side effect"
    if "SETUP_FINALLY" in names or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START"):
        return "it catches exceptions"
    if any(b == "IS_OP" and a.startswith("LOAD_FAST") for a, b in itertools.pairwise(names)):
        return "it asks whether two values are one object"
    nested = (_objection(each) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, nested), None)


@functools.lru_cache(maxsize=512)
def _compares(code: CodeType) -> bool:
    names = (step.opname for step in dis.get_instructions(code))
    return any(b == "IS_OP" and a != "LOAD_CONST" for a, b in itertools.pairwise(names)) or any(
        _compares(each) for each in code.co_consts if isinstance(each, CodeType)
    )


class _List(list[Any]):
    append = extend = insert = pop = remove = clear = reverse = _side_effect
    sort: Any = _side_effect
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _side_effect


class _Object:
    """Stands for any other object. It has no attribute of its own that the code could reach."""

    def __init__(self, sandbox: _Sandbox, variable: str, value: Any) -> None:
        object.__setattr__(self, "parts", (sandbox, variable, value))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # which isinstance asks for
            return _Object
        return _parts(self)[0].attribute(self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _parts(self)[0].call(self, arguments, keywords)

    def __getitem__(self, key: Any) -> Any:
        sandbox, variable, value = _parts(self)
        if not isinstance(value, Mapping) or type(key) not in (str, int):
            raise Mismatch(f"it looks into a {type(value).__name__}")
        return sandbox.read(f"{variable}[{key!r}]", value[key])

    def _opaque(self, *_: Any) -> NoReturn:
        raise Mismatch(f"it depends on a {type(_parts(self)[2]).__name__}")

    __bool__ = __eq__ = __ne__ = __iter__ = __contains__ = __repr__ = _opaque
    __setitem__ = __delitem__ = _side_effect


def _parts(stand_in: Any) -> tuple[_Sandbox, str, Any]:
    return object.__getattribute__(stand_in, "parts")  # type: ignore[no-any-return]


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: _Sandbox, names: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": sandbox.imported})
        self.sandbox, self.names = sandbox, names

    def __missing__(self, name: str) -> Any:
        sandbox, names = self.sandbox, self.sandbox.trace.constant(self.names)
        if name in self.names:
            return sandbox.read(f"{names}[{name!r}]", self.names[name])
        sandbox.trace.require(f"{name!r} not in {names}")
        value = getattr(builtins, name)
        if value in _PLAIN or (isinstance(value, type) and issubclass(value, Exception)):
            return value
        if name not in ("isinstance", "getattr", "hasattr", "id"):
            raise Mismatch(f"it calls {name}")
        return getattr(sandbox, name)


class _Sandbox:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.objects: dict[int, _Object] = {}
        self.compares = False  # whether the code may ask if two objects are one
        self._known: dict[str, Any] = {}

    def read(self, expression: str, value: Any) -> Any:
        """The stand-in for `value`, which the guard finds by `expression`."""
        variable = self.trace.read(expression)
        if variable not in self._known:
            self._known[variable] = self._stand_in(variable, value)
        return self._known[variable]

    def _stand_in(self, variable: str, value: Any) -> Any:
        trace, kind = self.trace, type(value)
        if value is None or value is _MISSING or kind in (bool, torch.dtype):
            trace.require_same(variable, value)
            return value
        if kind in _lazy.TENSORS or (trace.trial and isinstance(value, torch.Tensor)):
            return Symbol.read(trace, variable, value)
        if kind in (ModuleType, type) or (kind is BuiltinFunctionType and value.__module__):
            trace.require_same(variable, value)
            return self._object(trace.constant(value), value)
        if isinstance(value, nn.Module):  # each use guards it, as some have a class to themselves
            trace.require(f"{variable} is not None")
            return self._object(variable, value)
        trace.require_same(f"type({variable})", kind)
        if kind in (int, float, str, torch.device):
            trace.require(f"{variable} == {trace.constant(value)}")
            return value
        if kind in (tuple, list, torch.Size):
            items = map(self.read, trace.unpack(variable, len(value)), value)
            return _List(items) if kind is list else tuple(items)
        if isinstance(value, torch.Tensor):
            raise Mismatch(f"it is given a {kind.__name__}")
        return self._object(variable, value)

    def _object(self, variable: str, value: Any) -> _Object:
        """One stand-in for each object, so that `is` tells the truth."""
        stand_in = self.objects.setdefault(id(value), _Object(self, variable, value))
        if (first := _parts(stand_in)[1]) != variable:
            self.trace.require(f"{variable} is {first}")
        return stand_in

    def attribute(self, owner: _Object, name: str, default: Any = _MISSING) -> Any:
        _, variable, value = _parts(owner)
        found = inspect.getattr_static(type(value), name, None)
        if isinstance(value, nn.Module):
            self.trace.require_same(f"type({variable})", type(value))
        if hasattr(found, "__get__") and not isinstance(found, _SIMPLE_DESCRIPTORS):
            raise Mismatch(f"its {name} is computed each time that it is read")
        result = getattr(value, name, _MISSING)
        if result is _MISSING:
            self.trace.require(f"not hasattr({variable}, {name!r})")
            if default is _MISSING:
                raise AttributeError(name)
            return default
        if name.isidentifier() and (not isinstance(value, nn.Module) or name in vars(value)):
            return self.read(f"{variable}.{name}", result)
        return self.read(f"{self.trace.constant(_modules.member)}({variable}, {name!r})", result)

    def call(self, callee: _Object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _, variable, value = _parts(callee)
        kind, name = type(value), getattr(value, "__name__", type(value).__name__)
        if value is torch.compiler.is_compiling:  # a compiler never gets this far
            self.trace.require_same(variable, value)
            return False
        if kind is FunctionType:
            return self._copy(variable, value)(*arguments, **keywords)
        if kind is MethodType:
            return callee.__func__(callee.__self__, *arguments, **keywords)
        if isinstance(value, nn.Module):
            direct = self.trace.constant(_modules.direct)
            forward = self.read(f"{direct}({variable})", _modules.direct(value))
            if forward is None:
                raise Mismatch("it has a hook, or something else has replaced its forward")
            return forward(callee, *arguments, **keywords)
        if kind is BuiltinFunctionType and str(value.__module__).partition(".")[0] == "torch":
            if name in _TORCH:
                return _TORCH[name](*arguments, **keywords)
            if name[0] != "_" and hasattr(Symbol, name) and arguments:
                return getattr(Symbol, name)(*arguments, **keywords)
        if value is torch.finfo:
            return value(*arguments)
        if value is torch.autocast and keywords.get("enabled") is False:
            return contextlib.nullcontext()
        reader = (
            kind is BuiltinFunctionType and getattr(type(value.__self__), name, None) in _READERS
        )
        if reader or (hasattr(kind, "cache_info") and not arguments and not keywords):
            sources = [each.source if type(each) is Size else repr(each) for each in arguments]
            values = [each.value if type(each) is Size else each for each in arguments]
            self.trace.require(f"{variable}.__name__ == {name!r}")
            return self.read(f"{variable}({', '.join(sources)})", value(*values))
        self.trace.require(f"getattr({variable}, '__name__', {name!r}) == {name!r}")
        raise Mismatch(f"it calls {name}")

    def _copy(self, variable: str, function: FunctionType) -> Any:
        """A function defined inside another is new on each call, so its code is what is guarded."""
        code = function.__code__
        parts = self.trace.unpack(f"{self.trace.constant(definition_of)}({variable})", 4)
        self.trace.require_same(parts[0], code)
        self.trace.require_same(parts[1], function.__globals__)
        if objection := _objection(code):
            raise Mismatch(objection)
        self.compares |= _compares(code)
        closure = tuple(
            CellType(
                self.read(f"{variable}.__closure__[{index}].cell_contents", cell.cell_contents)
            )
            for index, cell in enumerate(function.__closure__ or ())
        )
        defaults = function.__defaults__ and self.read(parts[2], function.__defaults__)
        copy = FunctionType(code, _Globals(self, function.__globals__), None, defaults, closure)
        copy.__kwdefaults__ = {
            name: self.read(f"{parts[3]}[{name!r}]", value)
            for name, value in (function.__kwdefaults__ or {}).items()
        }
        return copy

    # The builtins that must see through stand-ins.

    def imported(self, name: str, _: Any, __: Any, names: Any, level: int) -> _Object:
        if level or name not in sys.modules:
            raise Mismatch(f"it imports {name}")
        module = __import__(name, fromlist=names)
        return self._object(self.trace.constant(module), module)

    def isinstance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(self.isinstance(value, kind) for kind in kinds)
        if type(kinds) is _Object:
            self.trace.require_same(*_parts(kinds)[1:])
            kinds = _parts(kinds)[2]
        if type(value) is _Object:
            _, variable, value = _parts(value)
            self.trace.require_same(f"type({variable})", type(value))
        if type(value) is Symbol and kinds is nn.Parameter:
            raise Mismatch("it asks whether a tensor is a parameter")
        return issubclass({Symbol: torch.Tensor, Size: int}.get(type(value), type(value)), kinds)

    def getattr(self, owner: Any, name: str, default: Any = _MISSING) -> Any:
        return (
            self.attribute(owner, name, default) if type(owner) is _Object else getattr(owner, name)
        )

    def hasattr(self, owner: Any, name: str) -> bool:
        absent = object()
        return self.getattr(owner, name, absent) is not absent

    def id(self, stand_in: _Object) -> Size:
        _, variable, value = _parts(stand_in)
        return Size(self.trace, id(value), f"id({variable})")


def _require_torchs_methods(trace: Trace) -> None:
    """Nearly all of them are inherited, so replacing one adds to what `Tensor` itself holds."""
    own = vars(torch.Tensor)
    trace.require(f"len({trace.constant(own)}) == {len(own)}")
    trace.require_same(f"{trace.constant(own)}['__pow__']", own["__pow__"])
    for name in own.keys() & dir(Symbol):
        is_torchs = _modules.home(own[name]).startswith("torch.") or hasattr(
            own[name], "__objclass__"
        )
        if callable(own[name]) and not is_torchs:
            raise Mismatch(f"Tensor.{name} has been replaced")


def run(trace: Trace, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    sandbox = _Sandbox(trace)
    _require_torchs_methods(trace)
    function = sandbox.read("callee", callee)
    given = list(map(sandbox.read, trace.unpack("arguments", len(arguments)), arguments))
    trace.require(f"len(keywords) == {len(keywords)}" if keywords else "not keywords")
    named = {name: sandbox.read(f"keywords[{name!r}]", value) for name, value in keywords.items()}
    result = function(*given, **named)
    if sandbox.compares:
        variables = "".join(f"{_parts(each)[1]}, " for each in sandbox.objects.values())
        trace.require(f"len({{*map(id, ({variables}))}}) == {len(sandbox.objects)}")
    return result
