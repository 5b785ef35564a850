"""Gets a method's syntax tree, and makes a new method from a changed one."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from ropekit._torch import intercepted
from ropekit.hf._probe import Mismatch

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def watched() -> bool:
    """Whether a compiler or tracer is at work. It is then given the model's own code to fuse."""
    # The callback is still set in frames that torch.compile has given up on.
    return intercepted() or bool(_frame_callback())


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@functools.lru_cache(maxsize=4)
def _parse(text: str, filename: str) -> tuple[ast.Module, set[CodeType]]:
    tree = ast.parse(text, filename)
    return tree, set(_nested(compile(tree, filename, "exec", dont_inherit=True)))


def definition(function: FunctionType) -> ast.FunctionDef:
    """A private copy of the tree, provided that it compiles to the very code that is running."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree, codes = _parse(text, code.co_filename)
    except SyntaxError:
        codes = set()
    if code in codes:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = node.decorator_list[0] if node.decorator_list else node
                if first.lineno == code.co_firstlineno:
                    return copy.deepcopy(node)
    raise Mismatch("the source of its forward is missing, or has changed since it was imported")


def _remake(like: FunctionType, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(function, name, getattr(like, name))
    vars(function).update(vars(like))
    return function


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def build(like: FunctionType, tree: ast.FunctionDef, helpers: Mapping[str, Any]) -> FunctionType:
    """Compiles `tree`. Helpers arrive through its closure, so no module's globals change."""
    cells = _cells(like) | {name: CellType(value) for name, value in helpers.items()}
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    tree.decorator_list = []
    outer.body[0].body = [tree]
    ast.fix_missing_locations(outer)
    module = compile(outer, like.__code__.co_filename, "exec", dont_inherit=True)
    code = next(code for code in _nested(module) if code.co_name == tree.name)
    if not set(like.__code__.co_names) <= set(code.co_names):
        raise Mismatch("its forward uses names that are private to its class")
    return _remake(like, code, cells)


def redecorate(decorated: Any, inner: FunctionType) -> FunctionType:
    """`decorated`, with `inner` in place of the function that its decorators wrap."""
    wrapped = getattr(decorated, "__wrapped__", None)
    if wrapped is None:
        return inner
    cells = _cells(decorated) if inspect.isfunction(decorated) else {}
    holders = [name for name, cell in cells.items() if cell == CellType(wrapped)]
    if not holders:
        raise Mismatch("its forward has a decorator that cannot be copied")
    replacement = redecorate(wrapped, inner)
    cells |= dict.fromkeys(holders, CellType(replacement))
    function = _remake(decorated, decorated.__code__, cells)
    function.__wrapped__ = replacement  # type: ignore[attr-defined]
    return function
