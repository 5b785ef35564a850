"""Finds the places in a function that are worth a site, and how values flow between them.

All of this is a guess from names and from the objects at hand. A wrong guess costs time or a
fusion, never a result: each site checks what it is given.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ropekit.hf import _source
from ropekit.hf._modules import home
from ropekit.hf._trial import parameters

_ROTATION = re.compile(
    r"_?(\w+_)?apply_(\w+_)?(rot|rotary|rope)(_\w+|\d\w*)?|rotate_queries_or_keys"
)
_HALF_TURN = re.compile(r"\w*rotate_\w+|_?rot")
_NORM = re.compile(r"_?(\w*rms_?|l2_?|qk_)?norm")
_TABLE_MODULE = re.compile(r"rope|rotary|FluxPosEmbed|Flux2PosEmbed", re.IGNORECASE)
_LIBRARIES = re.compile(
    r"(torch|ropekit|numpy|logging|typing|accelerate|transformers\.(?!models))\b"
)
VIEWS = {"transpose", "view", "reshape", "unflatten", "squeeze", "to", "size"}
METADATA = {"shape", "dtype", "device", "ndim"}
OPAQUE = ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.AsyncFunctionDef
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below this one that run as part of its own body."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, OPAQUE + COMPREHENSIONS):
            yield from walk(child)


def last_name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _attribute(owner: Any, name: str) -> Any:
    """Like getattr, but runs no property. None stands for what is not known."""
    if isinstance(owner, ModuleType | super):
        return (
            vars(owner).get(name) if isinstance(owner, ModuleType) else getattr(owner, name, None)
        )
    if isinstance(owner, nn.Module) and name in owner._modules:
        return owner._modules[name]
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, staticmethod):
        return value.__func__
    bound = inspect.isfunction(value) and name not in getattr(owner, "__dict__", ())
    return MethodType(value, owner) if bound else value


def _outside(function: FunctionType, name: str) -> Any:
    with contextlib.suppress(KeyError, ValueError):
        return _source.cells_of(function)[name].cell_contents
    return function.__globals__.get(name)


def unbind(callee: Any) -> tuple[Any, Any]:
    """The Python function that a call runs, if it is a model's, and its `self`."""
    if isinstance(callee, MethodType):
        function, owner = callee.__func__, callee.__self__
    elif inspect.isfunction(callee) or isinstance(callee, type | nn.Module):
        function, owner = callee, None
    else:
        function, owner = inspect.getattr_static(type(callee), "__call__", None), callee
    inner = inspect.unwrap(function) if inspect.isfunction(function) else None
    ours = inspect.isfunction(inner) and not _LIBRARIES.match(home(inner))
    return (function, owner) if ours else (None, None)


def rotates(name: str, callee: Any) -> bool:
    """Whether a callee looks like a rotation. A layer that only passes a table on does not."""
    if isinstance(callee, nn.Module) and (callee._modules or callee._parameters):
        return False
    if _ROTATION.fullmatch(name):
        return callee is None or callable(callee)
    names = (
        list(parameters(callee))
        if isinstance(callee, FunctionType | MethodType | nn.Module)
        else []
    )
    has_table = {"cos", "sin"} <= {*names[1:]} or bool({"freqs_cis", "freqs_ci"} & {*names[1:]})
    return has_table and not isinstance(callee, MethodType)


def clues(callee: Any, norms: frozenset[str], depth: int = 4) -> set[str]:
    """The names in a callee's code, and in what it calls, that suggest a rotation or a norm."""
    function, owner = unbind(callee)
    if function is None or depth == 0:
        return set()
    function = inspect.unwrap(function)
    found = set()
    for code in function.__code__, *_source.nested(function.__code__):
        names = {*code.co_names, *code.co_freevars}
        names |= set(filter(_ROTATION.fullmatch, code.co_varnames + code.co_cellvars))
        found |= names & {"rsqrt", "view_as_complex", *norms}
        found |= {"cos"} if {"cos", "sin"} <= {*code.co_varnames} else set()
        for name in names:
            value = _outside(function, name)
            if not callable(value) and owner is not None:
                value = _attribute(owner, name)
            if rotates(name, value) or _HALF_TURN.fullmatch(name):
                found.add(name if rotates(name, value) else "cos")
            elif name == "super" or (callable(value) and name != "forward"):
                if (
                    name == "super"
                    and (kind := _outside(function, "__class__"))
                    and owner is not None
                ):
                    value = getattr(super(kind, owner), function.__name__, None)
                found |= clues(value, norms, depth - 1)
                is_norm = _NORM.fullmatch(name) and not isinstance(value, nn.Module)
                found |= {"rsqrt"} if is_norm else set()
            elif name == "rms_norm":
                found.add("rsqrt")
    return found


def rotations_in(found: set[str], norms: frozenset[str]) -> list[str]:
    return sorted(found - norms - {"rsqrt", "view_as_complex", "cos"})


def table_modules(module: nn.Module) -> set[str]:
    return {
        name
        for name, child in module.named_children()
        if _TABLE_MODULE.search(type(child).__name__) and not list(child.parameters())[1:]
    }


class Survey:
    """Says what each call or expression of a function is."""

    def __init__(
        self, function: FunctionType, tree: ast.FunctionDef, owner: Any, norms: frozenset[str]
    ) -> None:
        self.function, self.owner, self.norms = function, owner, norms
        code = function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self.known: dict[str, Any] = (
            {} if owner is None else dict.fromkeys(code.co_varnames[:1], owner)
        )
        for node in walk(tree):
            if isinstance(node, ast.FunctionDef):
                inner = next(each for each in _source.nested(code) if each.co_name == node.name)
                if not inner.co_freevars:
                    self.known[node.name] = FunctionType(inner, function.__globals__)
            elif isinstance(node, ast.ImportFrom):
                for alias in (each for each in node.names if _ROTATION.fullmatch(each.name)):
                    with contextlib.suppress(ImportError, TypeError):
                        path, package = (
                            "." * node.level + (node.module or ""),
                            function.__globals__.get("__package__"),
                        )
                        module = importlib.import_module(path, package)
                        self.known[alias.asname or alias.name] = _attribute(module, alias.name)

    def resolve(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(id=name):
                return (
                    self.known.get(name) if name in self.locals else _outside(self.function, name)
                )
            case ast.Attribute(value, name) if (owner := self.resolve(value)) is not None:
                return _attribute(owner, name)
            case ast.Call(ast.Name(id="super"), []) if self.owner is not None:
                return super(_outside(self.function, "__class__"), self.owner)
        return None

    def role(self, call: ast.Call) -> str | None:
        name, callee = last_name(call.func), self.resolve(call.func)
        if isinstance(call.func, ast.Attribute) and name in self.norms:
            return "norm module"
        if (
            isinstance(self.owner, nn.Module)
            and isinstance(callee, nn.Module)
            and name in table_modules(self.owner)
        ):
            return "table module"
        if rotates(name, callee) or rotates(getattr(callee, "__name__", ""), callee):
            return "rotation"
        function, owner = unbind(callee)
        if name == "rms_norm" or (function is not None and _NORM.fullmatch(name)):
            return "norm"
        # A processor may be exchanged for another, so it is followed whatever it holds now.
        if function is not None and (owner is callee or clues(callee, self.norms)):
            return "follow"
        return None

    def constants(self, call: ast.Call, callee: Any) -> dict[str, Any]:
        written = [
            *zip(parameters(callee), call.args, strict=False),
            *((k.arg, k.value) for k in call.keywords),
        ]
        found = {}
        for name, node in written:
            with contextlib.suppress(ValueError):
                found[str(name)] = ast.literal_eval(node)
        return found


def inline_rotation(node: ast.AST) -> str | None:
    """For `x * cos + turn(x) * sin`, "whole". For `a * cos - b * sin`, which is half, "part"."""
    match node:
        case ast.BinOp(
            ast.BinOp(op=ast.Mult()) as a, ast.Add() | ast.Sub(), ast.BinOp(op=ast.Mult()) as b
        ):
            text = ast.unparse(node)
            if ("cos" in text and "sin" in text) or "rotate_" in text:
                simple = not any(
                    isinstance(x, (ast.IfExp, ast.BoolOp, ast.NamedExpr, *OPAQUE, *COMPREHENSIONS))
                    for x in walk(node)
                )
                turned = any(
                    isinstance(x, ast.Call) for each in (a, b) for x in (each.left, each.right)
                )
                return "whole" if simple and turned else "part"
    return None


def exposed(tree: ast.FunctionDef, steps: list[Any]) -> set[ast.AST]:
    """The operands of `steps` whose tensor is used later, by any name, in more than arithmetic."""
    events: dict[Any, Any] = {x: _end(x) for x in ast.walk(tree) if isinstance(x, ast.Name)}
    aliases = []
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(left, _, right):
                events.pop(left, None), events.pop(right, None)
            case ast.Attribute(value, name) if name in {*METADATA, "size"}:
                events.pop(value, None)
            case ast.Assign(targets, value):
                stored: Any = [x for each in targets for x in ast.walk(each) if x in events]
                events |= dict.fromkeys(stored, (*_end(node), 1))
                while isinstance(value, ast.Call) and last_name(value.func) in VIEWS:
                    value = getattr(value.func, "value", value.func)
                if isinstance(value, ast.Name):
                    aliases += [({value.id, x.id}, _end(node)) for x in stored]

    def is_used(name: str, start: Any) -> bool:
        later = [x for x, at in events.items() if x.id == name and at > start]
        return bool(later) and isinstance(min(later, key=events.__getitem__).ctx, ast.Load)

    def names(name: str, end: Any) -> set[str]:
        return {name}.union(*(pair for pair, at in aliases if name in pair and at < end))

    return {
        operand
        for step in steps
        for operand in walk(step)
        if isinstance(operand, ast.Name)
        and any(is_used(name, _end(step)) for name in names(operand.id, _end(step)))
    }


def _end(node: Any) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


class Flow:
    """Which adds reach a norm or are returned, and which norms meet a rotation."""

    def __init__(self, tree: ast.FunctionDef, roles: dict[ast.AST, str]) -> None:
        self.roles = {
            node: role.replace("table module", "rotation") for node, role in roles.items()
        }
        self.adds: dict[ast.AST, str | None] = {}  # with the name of the norm
        self.held_back: set[ast.AST] = set()
        self.norms: dict[ast.AST, list[str]] = {}  # of each rotation
        self._origins: dict[str, list[Any]] = {}
        self._block(tree.body)

    def _block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                    found = list(map(self._visit, values))
                    self._origins |= dict(zip(map(ast.unparse, names), found, strict=True))
                case ast.Assign([target], value):
                    targets = target.elts if isinstance(target, ast.Tuple) else [target]
                    origins = self._visit(value)
                    self._origins |= dict.fromkeys(map(ast.unparse, targets), origins)
                case ast.Return(ast.expr() as value):
                    for origin in self._visit(value):
                        if origin not in self.roles:
                            self.adds.setdefault(origin, None)
                case ast.If(test, first, second):
                    self._visit(test)
                    before = dict(self._origins)
                    self._block(first)
                    after, self._origins = self._origins, before
                    self._block(second)
                    for name, origins in after.items():
                        self._origins[name] = list(
                            dict.fromkeys(origins + self._origins.get(name, []))
                        )
                case ast.For() | ast.While() | ast.With() | ast.Try():
                    self._block(statement.body)
                case _:
                    self._visit(statement)
                    self._forget_adds()

    def _forget_adds(self) -> None:
        for name, origins in self._origins.items():
            self._origins[name] = [each for each in origins if each in self.roles]

    def _visit(self, node: Any) -> list[Any]:
        """The adds, norms and rotations whose result `node` may still be."""
        role = self.roles.get(node, "")
        if role.startswith("norm") or role == "rotation":
            given = (
                [x for each in node.args for x in self._visit(each)]
                if isinstance(node, ast.Call)
                else [
                    x
                    for each in walk(node)
                    if isinstance(each, ast.Name)
                    for x in self._visit(each)
                ]
            )
            for origin in given:
                source = self.roles.get(origin)
                if source is None and role != "rotation":
                    self.adds[origin] = last_name(node.func)
                elif source == "rotation" and role != "rotation":
                    self.held_back.add(node)
                    self.norms.setdefault(origin, []).append(last_name(node.func))
                elif source not in (None, "rotation") and role == "rotation":
                    self.held_back.add(origin)
                    self.norms.setdefault(node, []).append(last_name(origin.func))
            return [node]
        match node:
            case ast.Name(id=name):
                return self._origins.get(name, [])
            case ast.IfExp(_, first, second):
                return self._visit(first) + self._visit(second)
            case ast.Attribute(attr=name) if name in METADATA:
                return []
            case ast.Call(ast.Attribute(inner, name)) if name in VIEWS:
                return [each for each in self._visit(inner) if each in self.roles]
            case ast.Call(args=[ast.List(parts) | ast.Tuple(parts), *_]) if role == "join":
                return [x for each in parts for x in self._visit(each) if x in self.roles]
            case ast.BinOp(left, ast.Add(), right):
                self._visit(left), self._visit(right)
                return [node]
        used = (
            []
            if isinstance(node, OPAQUE)
            else [x for each in ast.iter_child_nodes(node) for x in self._visit(each)]
        )
        if isinstance(node, ast.Call) or any(each not in self.roles for each in used):
            self._forget_adds()
        return []
