"""Edits a module's own forward, so that no attention or layer code is copied per family.

    q = self.q_norm(x).transpose(1, 2)       q = swap(defer(self.q_norm, x))
    q, k = rotate(q, k, cos, sin)        ->  q, k = site(rotate, q, k, cos, sin)

    h = residual + h                         normed, h = add_norm(self.norm, residual, h)
    h = self.mlp(self.norm(h))           ->  h = self.mlp(normed)

Each helper checks its arguments on every call, and does what the original did if it cannot fuse.
"""

from __future__ import annotations

import ast
import copy
import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ropekit.hf import _pending, _source
from ropekit.hf._norm import add_norm
from ropekit.hf._probe import Mismatch
from ropekit.hf._rotation import Site

_PREFIX = "_ropekit_"
_HELPERS = {
    "watched": _source.watched,
    "add_norm": add_norm,
    "defer": _pending.defer,
    "force": _pending.force,
    "reshape": _pending.reshape,
    "swap": _pending.swap,
}


def _signature(function: object) -> inspect.Signature:
    if isinstance(function, nn.Module):  # the `kernels` package wraps functions in modules
        return inspect.signature(function.forward)
    return inspect.signature(function) if inspect.isfunction(function) else inspect.Signature()


def table_parameters(function: object) -> list[str]:
    """The parameters that would hold a table. Only functions with some are run on a probe."""
    names = list(_signature(function).parameters)
    if "cos" in names and "sin" in names:
        return ["cos", "sin"]
    return [name for name in names if re.fullmatch("freqs_cis?", name)][:1]


def _helper(name: str, *arguments: ast.expr) -> ast.Call:
    call = ast.Call(ast.Name(_PREFIX + name, ast.Load()), list(arguments), [])
    return ast.copy_location(call, arguments[0])


def _target(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _changes_state(node: ast.AST) -> bool:
    """Whether work that is moved past `node` might see other values, or another grad mode."""
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.With() | ast.Try():
            return True
        case ast.Attribute(attr=name):
            return name.endswith("_") or name == "set_grad_enabled"
        case ast.keyword(arg="out" | "inplace") | ast.Name(id="locals" | "vars"):
            return True
    return False


def _steps(block: list[ast.stmt], index: int) -> Iterator[tuple[list[ast.stmt], ast.stmt, bool]]:
    """A statement or, for an `if`, those inside: each one's block, and whether it changes state."""
    node = block[index]
    if isinstance(node, ast.If) and not any(map(_changes_state, ast.walk(node.test))):
        for branch in node.body, node.orelse:
            for inner in range(len(branch)):
                yield from _steps(branch, inner)
    else:
        yield block, node, any(map(_changes_state, ast.walk(node)))


def _force_all(names: set[str], place: ast.stmt) -> list[ast.stmt]:
    template = "try: {0} = {1}force({0})\nexcept NameError: pass\n"
    tree = ast.parse("".join(template.format(name, _PREFIX) for name in sorted(names)))
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree.body


def _make_site(function: Callable[..., Any], call: ast.Call) -> tuple[Site, list[ast.expr]]:
    """The site, and the expressions for its q, k, cos and sin."""
    signature, tables = _signature(function), table_parameters(function)
    written = [*call.args, *(keyword.value for keyword in call.keywords)]
    try:
        bound = signature.bind(*call.args, **{str(k.arg): k.value for k in call.keywords}).arguments
        names = list(signature.parameters)
        operands = [name for name in names[: min(map(names.index, tables))] if name in bound]
        slots = [bound[name] if name else None for name in [*operands, ""][:2] + [*tables, ""][:2]]
        constants = [None if node in slots else ast.literal_eval(node) for node in written]
    except (TypeError, ValueError, KeyError):
        raise Mismatch("it is given more than tensors, tables and constants") from None
    if len(operands) not in (1, 2) or any(isinstance(node, ast.Starred) for node in written):
        raise Mismatch("it does not take one or two tensors")
    sources = [slots.index(node) if node in slots else None for node in written]
    count, keywords = len(call.args), [str(keyword.arg) for keyword in call.keywords]

    def invoke(function: Callable[..., Any], *given: Any) -> Any:
        values = [c if s is None else given[s] for s, c in zip(sources, constants, strict=True)]
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    name = ast.unparse(call.func)
    site = Site(name, function, invoke, paired=len(operands) == 2, complex_=len(tables) == 1)
    return site, [ast.Constant(None) if node is None else node for node in slots]


class Rewrite:
    """A class's forward, changed for an instance whose recognised norms are named `norms`."""

    def __init__(self, decorated: Any, norms: frozenset[str]) -> None:
        self.original = inspect.unwrap(decorated)
        self.norms = norms
        self.sites: list[Site] = []
        self.refused: dict[str, str] = {}  # why each rotation function was left
        self.deferred: list[str] = []  # norms that the rotation takes in
        self.added: list[str] = []  # norms that take in a residual add

        tree = _source.definition(self.original)
        self._self = self.original.__code__.co_varnames[0]
        stock = copy.deepcopy(tree.body)
        self._fuse_rotations(tree.body)
        for node in list(ast.walk(tree)):
            for field in ("body", "orelse"):
                if isinstance(getattr(node, field, None), list):
                    self._fuse_adds(getattr(node, field))

        self.forward: FunctionType | None = None
        if self.sites or self.added:
            watched = ast.Call(ast.Name(_PREFIX + "watched", ast.Load()), [], [])
            tree.body = [ast.copy_location(ast.If(watched, stock, tree.body), tree)]
            helpers = _HELPERS | {f"site{i}": site.__call__ for i, site in enumerate(self.sites)}
            helpers = {_PREFIX + name: helper for name, helper in helpers.items()}
            self.forward = _source.redecorate(
                decorated, _source.build(self.original, tree, helpers)
            )
            self.forward.ropekit = self.forward, self  # type: ignore[attr-defined]

    def _norm_name(self, node: ast.AST) -> str | None:
        """For `self.name(one argument)`, where that is a recognised norm."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(id=owner), name), [argument], []):
                if owner == self._self and name in self.norms:
                    return None if isinstance(argument, ast.Starred) else name
        return None

    def _replace_calls(self, statement: ast.stmt) -> Iterator[ast.Call]:
        code = self.original.__code__
        for call in [node for node in ast.walk(statement) if isinstance(node, ast.Call)]:
            if not isinstance(call.func, ast.Name) or call.func.id in code.co_varnames:
                continue
            function: Any = self.original.__globals__.get(call.func.id)
            if not table_parameters(function):
                continue
            try:
                site, arguments = _make_site(function, call)
            except Mismatch as mismatch:
                self.refused[call.func.id] = str(mismatch)
                continue
            new = _helper(f"site{len(self.sites)}", call.func, *arguments)
            call.func, call.args, call.keywords = new.func, new.args, []
            self.sites.append(site)
            yield call

    def _fuse_rotations(self, body: list[ast.stmt]) -> None:
        found = [(i, call) for i, node in enumerate(body) for call in self._replace_calls(node)]
        last_use = {
            operand.id: call.lineno
            for _, call in found
            for operand in call.args[1:3]
            if isinstance(operand, ast.Name)
        }
        end = found[-1][0] + 1 if found else 0
        steps = [(index, *step) for index in range(end) for step in _steps(body, index)]
        assignments: list[tuple[int, Any]] = [
            (index, node)
            for index, _, node, barrier in steps
            if not barrier and node.lineno < last_use.get(_target(node) or "", 0)
        ]
        useful = [(index, node) for index, node in assignments if self._holds_back(node.value)]
        if not useful:
            return

        start, names = useful[0][0], {node.targets[0].id for _, node in useful}
        unforced = {operand for _, call in found for operand in call.args[1:3]}
        for index, node in assignments:
            if index >= start and _target(node) in names:
                node.value = self._lazy(node.value, unforced)
        for statement in body[start:end]:
            _Forcer(names, unforced).visit(statement)
        body[end:end] = _force_all(names, body[end - 1])  # a branch may skip the rotation
        for index, block, node, barrier in steps:
            if barrier and index >= start:
                position = block.index(node)
                block[position:position] = _force_all(names, node)

    def _holds_back(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Attribute(attr="transpose"), [ast.Constant(1), ast.Constant(2)], []):
                return True
            case ast.Call(ast.Attribute(inner, "view" | "reshape"), _, []):
                return self._holds_back(inner)
            case ast.IfExp(body=first, orelse=second):
                return self._holds_back(first) or self._holds_back(second)
        return self._norm_name(node) is not None

    def _lazy(self, node: ast.expr, unforced: set[ast.expr]) -> ast.expr:
        """`node`, changed so that it may give a Pending, and may be given one."""
        match node:
            case ast.Name():
                unforced.add(node)
            case ast.Call(norm, [argument]) if (name := self._norm_name(node)) is not None:
                self.deferred.append(name)
                return _helper("defer", norm, self._lazy(argument, unforced))
            case ast.Call(
                ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []
            ):
                return _helper("swap", self._lazy(inner, unforced))
            case ast.Call(ast.Attribute(inner, "view" | "reshape" as method), shape, []):
                if isinstance(inner, ast.Name) or self._holds_back(inner):
                    inner = self._lazy(inner, unforced)
                    return _helper("reshape", inner, ast.Constant(method), *shape)
            case ast.IfExp():
                node.body = self._lazy(node.body, unforced)
                node.orelse = self._lazy(node.orelse, unforced)
        return node

    def _first_norm(self, holder: Any, field: str | int, names: set[str]) -> ast.expr | None:
        """If a norm of one of `names` is the first work done here, cuts it out and returns it."""
        node = holder[field] if isinstance(field, int) else getattr(holder, field)
        name = self._norm_name(node)
        if name is not None and isinstance(node.args[0], ast.Name) and node.args[0].id in names:
            normed = ast.copy_location(ast.Name(_PREFIX + "normed", ast.Load()), node)
            if isinstance(field, int):
                holder[field] = normed
            else:
                setattr(holder, field, normed)
            self.added.append(name)
            norm: ast.expr = node.func
            return norm
        match node:
            case ast.Call(ast.Attribute(ast.Name()), [_, *_]):
                return self._first_norm(node.args, 0, names)
            case ast.BinOp(left=ast.Name()):
                return self._first_norm(node, "right", names)
        return None

    def _fuse_adds(self, body: list[ast.stmt]) -> None:
        for index, statement in enumerate(body):
            match statement:
                case ast.Assign([ast.Name(id=total)], ast.BinOp(left, ast.Add(), right)):
                    names = {total}
                case _:
                    continue
            for later in body[index + 1 :]:
                if not isinstance(later, ast.Assign):
                    break
                alias = _target(later)
                if alias and isinstance(later.value, ast.Name) and later.value.id in names:
                    names.add(alias)
                    continue
                norm = self._first_norm(later, "value", names)
                if norm is not None:
                    normed = ast.Name(_PREFIX + "normed", ast.Store())
                    statement.targets = [ast.Tuple([normed, *statement.targets], ast.Store())]
                    statement.value = _helper("add_norm", norm, left, right)
                    release = ast.Delete([ast.Name(_PREFIX + "normed", ast.Del())])
                    body.insert(body.index(later) + 1, ast.copy_location(release, later))
                break


class _Forcer(ast.NodeTransformer):
    """Makes every other use of a name that may hold a Pending see a tensor."""

    def __init__(self, names: set[str], unforced: set[ast.expr]) -> None:
        self.names, self.unforced = names, unforced

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.names and isinstance(node.ctx, ast.Load) and node not in self.unforced:
            return _helper("force", node)
        return node
