"""Gets a method's syntax tree, and makes a new method from a changed one."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from ropekit.hf._modules import home
from ropekit.hf._proof import Mismatch

# These pass on their arguments and their result without looking at them.
_TRANSPARENT = "transformers.utils.deprecation", "transformers.modeling_layers"
_FUTURE = __future__.annotations.compiler_flag


def nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _without_positions(code: CodeType) -> CodeType:
    """Lines and columns differ between Python's patch releases, which share their .pyc files."""
    constants = (_without_positions(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_linetable=b"", co_consts=tuple(constants))


def _compiles_to(statements: list[ast.stmt], code: CodeType) -> bool:
    flags = code.co_flags & _FUTURE
    module = compile(ast.Module(statements, []), "", "exec", flags, dont_inherit=True)
    namesakes = (each for each in nested(module) if each.co_name == code.co_name)
    return _without_positions(code) in map(_without_positions, namesakes)


def definition(function: FunctionType) -> ast.FunctionDef:
    """A private copy of the tree, provided that it compiles to the code that is running."""
    code = function.__code__
    with contextlib.suppress(SyntaxError):
        body = _parse("".join(linecache.getlines(code.co_filename, function.__globals__))).body
        imports: list[ast.stmt] = [x for x in body if isinstance(x, ast.Import | ast.ImportFrom)]
        for top in (x for x in body if (x.end_lineno or 0) >= code.co_firstlineno):
            for node in ast.walk(top):
                if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                    # Calls on an imported name compile differently, and a notebook compiles each
                    # statement by itself. The whole file is slowest, so it comes last.
                    first = node.decorator_list[0] if node.decorator_list else node
                    if first.lineno == code.co_firstlineno and any(
                        _compiles_to(each, code) for each in ([*imports, top], [top], body)
                    ):
                        return copy.deepcopy(node)
            break
    raise Mismatch("its source is missing, or does not compile to the code that is running")


def remake(like: FunctionType, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
    """A function of `code`, with the globals, the defaults and any other cells of `like`."""
    cells = cells_of(like) | dict(cells)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    return function


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def build(like: CodeType, tree: ast.FunctionDef, helpers: Iterable[str]) -> CodeType:
    """Compiles `tree`. Helpers arrive through its closure, so no module's globals change."""
    outer: Any = ast.parse(f"def outer({', '.join([*like.co_freevars, *helpers])}): pass")
    tree.decorator_list = []
    outer.body[0].body = [tree]
    if tree.name not in like.co_freevars:
        outer.body[0].body.insert(0, ast.Global([tree.name]))
    ast.fix_missing_locations(outer)
    module = compile(outer, like.co_filename, "exec", like.co_flags & _FUTURE, dont_inherit=True)
    return next(code for code in nested(module) if code.co_name == tree.name)


def chain(decorated: Any) -> list[FunctionType]:
    """A function, the one that it wraps, and so on, as far as each holds the next in a cell."""
    functions = [decorated]
    while inspect.isfunction(wrapped := getattr(functions[-1], "__wrapped__", None)):
        outer = functions[-1]
        if not inspect.isfunction(outer) or CellType(wrapped) not in (outer.__closure__ or ()):
            break
        if home(outer).startswith("torch._dynamo") and not hasattr(outer, "_torchdynamo_disable"):
            raise Mismatch("it is compiled")
        functions.append(wrapped)
    return functions


def is_transparent(wrapper: FunctionType) -> bool:
    return home(wrapper) in _TRANSPARENT or home(wrapper).startswith("torch._dynamo")


def redecorate(functions: list[FunctionType], inner: FunctionType) -> FunctionType:
    """The first of a `chain`, with `inner` in place of the last."""
    for wrapped, wrapper in itertools.pairwise(functions[::-1]):
        holders = [name for name, cell in cells_of(wrapper).items() if cell == CellType(wrapped)]
        functools.update_wrapper(inner, wrapped)
        inner = remake(wrapper, wrapper.__code__, dict.fromkeys(holders, CellType(inner)))
    return inner
