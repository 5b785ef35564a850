"""Recompiles a model's own functions with sites in them, so that no code is copied per family."""

from __future__ import annotations

import ast
import copy
import inspect
import threading
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from ropekit._native import definition_of
from ropekit.hf import _append, _lazy, _source, _steps, _survey, _transform, _trial
from ropekit.hf._modules import home, member, sliced
from ropekit.hf._operation import Operation
from ropekit.hf._proof import Mismatch
from ropekit.hf._report import Finding, Journal, Site
from ropekit.hf._sites import Add, Follow, Update, call_layer, call_module
from ropekit.hf._survey import Flow, Survey, last_name, walk
from ropekit.hf._transform import PREFIX, Transform

_HELPERS: dict[str, Any] = {
    **{
        name: getattr(_lazy, name)
        for name in ("begin", "exposed", "force", "quiet", "settle", "settled", "swap")
    },
    **{name: getattr(_append, name) for name in ("grow", "index_copy", "index_put", "nothing")},
    "add": _steps.add,
    "join": _steps.join,
    "layer": call_layer,
    "member": member,
    "sliced": sliced,
}
_CACHE_CODE = "transformers.cache_utils", "transformers.generation.continuous_batching"
_lock = threading.RLock()
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scope:
    """The code that one kind of module runs. `norms` are the names of its norm modules."""

    def __init__(
        self, journal: Journal, norms: frozenset[str], has_layers: bool, caches: Scope | None
    ) -> None:
        self.journal, self.norms, self.has_layers = journal, norms, has_layers
        self.caches = caches or self  # the scope of the caches' code
        self._rewrites: dict[tuple[CodeType, int], Rewrite] = {}

    def version(self, decorated: Any, owner: Any) -> Version:
        functions = _source.chain(decorated)
        function = functions[-1]
        if not inspect.isfunction(function):
            raise Mismatch("it is not a Python function")
        if self.caches is self and not home(function).startswith(_CACHE_CODE):
            raise Mismatch("ropekit does not know it")
        key = function.__code__, id(function.__globals__)
        with _lock:
            if key not in self._rewrites:
                self._rewrites[key] = Rewrite(self)  # first, as a function may call itself
                self._rewrites[key].fill(function, owner)
            return Version(self._rewrites[key], functions)


class Version:
    """A rewritten function under the original's decorators.

    `lazy` is the same for a caller that is rewritten too: it takes and returns lazy values.
    """

    def __init__(self, rewrite: Rewrite, functions: list[FunctionType]) -> None:
        self.rewrite = rewrite
        self.made_from = tuple((x, definition_of(x)) for x in functions)
        self.function, self.lazy = functions[0], None
        if rewrite.code is not None:
            self.function = self._bind(functions, _lazy.begin, _steps.finish)
            if all(map(_source.is_transparent, functions[:-1])):
                self.lazy = self._bind(functions, lambda *_: _lazy.current(), lambda value: value)

    def _bind(self, functions: list[FunctionType], start: Any, finish: Any) -> FunctionType:
        assert self.rewrite.code is not None
        helpers = self.rewrite.helpers | {"start": start, "finish": finish}
        cells = {PREFIX + name: CellType(helper) for name, helper in helpers.items()}
        return _source.redecorate(
            functions, _source.remake(functions[-1], self.rewrite.code, cells)
        )


class Rewrite:
    """One function's sites, and its code with them. `code` is None if the original serves."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.code: CodeType | None = None
        self.helpers = dict(_HELPERS)
        self.takes = 0  # how many parameters after `self` may be lazy
        self._sites: list[Site] = []
        self._left: list[Finding] = []
        self._roles: dict[ast.AST, str] = {}
        self._names: dict[ast.AST, list[str]] = {}

    def findings(self) -> list[Finding]:
        return [each for site in self._sites for each in site.findings()] + self._left

    def fill(self, function: FunctionType, owner: Any) -> None:
        code, is_cache = function.__code__, self.scope.caches is self.scope
        try:
            if code.co_flags & _SUSPENDS or {"locals", "vars", "eval", "exec"} & {*code.co_names}:
                raise Mismatch("it is a generator, or looks at its own variables")
            tree = _source.definition(function)
            _transform.unroll(tree)
            fixed = {*code.co_cellvars, *code.co_freevars}
            fixed |= {x for node in walk(tree) if isinstance(node, ast.Global) for x in node.names}
            if is_cache:
                self._plan_cache(tree, code)
            else:
                self._plan(tree, Survey(function, tree, owner, self.scope.norms))
            takes = 2 if is_cache else int(any(x.startswith("norm") for x in self._roles.values()))
            parameters = list(code.co_varnames[1 : min(1 + takes, code.co_argcount)])
            parameters = [] if fixed & {*parameters} else parameters
            if is_cache or len(self._roles) > 2 or {*self._roles.values()} - {"enter"}:
                Transform(self._roles, self._names, fixed, not is_cache).run(tree, parameters)
                self.code = self._build(code, tree)
                self.takes = len(parameters)
        except Mismatch as mismatch:
            self._sites, callee = [], function if owner is None else function.__get__(owner)
            names = _survey.rotations_in(_survey.clues(callee, self.scope.norms), self.scope.norms)
            reason = f"{function.__name__} calls it, and {mismatch}"
            self._left = [Finding(False, "rotation", f"{name}: {reason}") for name in names]
        self._roles, self._names = {}, {}

    def _build(self, like: CodeType, tree: ast.FunctionDef) -> CodeType:
        names = [PREFIX + name for name in (*self.helpers, "start", "finish")]
        code = _source.build(like, tree, names)
        used = {
            x for each in (code, *_source.nested(code)) for x in each.co_names + each.co_varnames
        }
        if any(name.startswith("__") and not name.endswith("__") for name in used):
            raise Mismatch("it uses names that are private to its class")
        return code

    def _place(self, node: ast.AST, role: str, *helpers: Any) -> None:
        self._roles[node], self._names[node] = role, []
        for helper in helpers:
            self._names[node].append(f"site{len(self.helpers)}")
            is_called = isinstance(helper, Operation | Update)  # a bound method is quicker to call
            self.helpers[self._names[node][-1]] = helper.__call__ if is_called else helper
            self._sites += [helper] if isinstance(helper, Site) else []

    def _plan_cache(self, tree: ast.FunctionDef, code: CodeType) -> None:
        _transform.start_empty(tree)
        for node in _transform.pair_stores(tree):
            self._place(node, "store")
        for call in walk(tree):
            match call:
                case ast.Call(ast.Attribute(), [ast.Name(id=k), ast.Name(id=v), *_]):
                    if (k, v) == code.co_varnames[1:3]:
                        self._place(call, "update", Update(self.scope, outermost=False))

    def _plan(self, tree: ast.FunctionDef, survey: Survey) -> None:
        operations: dict[ast.AST, Operation] = {}
        inline: set[ast.AST] = set()
        for node in walk(tree):
            if node in inline:
                continue
            if (shape := _survey.inline_rotation(node)) == "whole":
                inline.update(walk(node))
                operations[node] = self._plan_expression(node, survey)
            elif shape or getattr(node, "attr", "") == "view_as_complex":
                self._left.append(
                    Finding(False, "rotation", f"{tree.name}: it is spread over several statements")
                )
            elif getattr(node, "attr", "") == "rsqrt":
                self._left.append(Finding(False, "norm", f"{tree.name}: an rsqrt among other work"))
            elif isinstance(node, ast.Call) and (role := survey.role(node)) == "follow":
                self._plan_follow(node, survey)
            elif isinstance(node, ast.Call) and role:
                kind: Any = "norm" if role.startswith("norm") else "rotation"
                site = operations[node] = Operation(kind, last_name(node.func), self.scope.journal)
                site.is_module = site.fused = role == "norm module"
                site.makes_table = role == "table module"
                self._place(node, role, site)
        for node in (
            x for each in walk(tree) if isinstance(each, ast.ListComp) for x in walk(each)
        ):
            if isinstance(node, ast.Call) and survey.role(node) == "rotation":
                operations[node] = Operation("rotation", last_name(node.func), self.scope.journal)
                self._place(node, "rotation", operations[node])
        self._plan_neighbours(tree)
        flow = Flow(tree, self._roles)
        for node, norm in flow.adds.items():
            if norm or any(site.kind == "norm" for site in operations.values()):
                self._place(node, "add", Add(norm, self.scope.journal))
        for node, site in operations.items():
            site.holds_back = node in flow.held_back
            site.norms = list(dict.fromkeys(flow.norms.get(node, ())))
            if not site.is_module and not site.makes_table:
                self._try(node, site, survey)
        for node in walk(tree):
            if not isinstance(node, ast.Call) or node in self._roles:
                continue
            if isinstance(module := survey.resolve(node.func), nn.Module):
                is_mlp = sum(type(each) is nn.Linear for each in module.children()) > 1
                enter = Follow(last_name(node.func), self.scope).enter
                is_unary = [type(x) is ast.Starred for x in node.args] == [False]
                is_linear = isinstance(module, nn.Linear) and is_unary and not node.keywords
                other = self.scope.journal.call_linear if is_linear else call_module
                self._place(node, "enter", enter if is_mlp else other)
        called = {site.name for site in operations.values()}
        for node in ast.walk(tree):
            is_other = isinstance(node, ast.Name) and node.id not in called | survey.locals
            if is_other and _survey.rotates(name := ast.unparse(node), survey.resolve(node)):
                self._left.append(Finding(False, "rotation", f"{name}: it is not called directly"))

    def _plan_follow(self, call: ast.Call, survey: Survey) -> None:
        site, callee = Follow(last_name(call.func), self.scope), survey.resolve(call.func)
        function, owner = _survey.unbind(callee)
        version = site.version(function, owner)
        if owner is callee or (version and (version.rewrite.code or site.findings())):
            self._place(call, "follow", site)

    def _plan_expression(self, node: Any, survey: Survey) -> Operation:
        """Makes a function of a rotation that is written in line."""
        function = survey.function
        variables = {*survey.locals, *function.__code__.co_freevars}
        used = list(
            dict.fromkeys(x.id for x in walk(node) if isinstance(x, ast.Name) and x.id in variables)
        )
        tree: Any = ast.parse(f"def rotation({', '.join(used)}): return").body[0]
        tree.body[0].value = copy.deepcopy(node)
        code = _source.build(function.__code__, tree, ())
        if code.co_freevars:
            raise Mismatch("it calls super() inside a rotation")
        made = FunctionType(code, function.__globals__)
        site = Operation("rotation", f"an expression in {function.__name__}", self.scope.journal)
        self._place(node, "rotation", site, made)
        self._names[node] += used
        return site

    def _plan_neighbours(self, tree: ast.FunctionDef) -> None:
        """What may come before and after the norms and rotations."""
        last = max(
            (
                getattr(x, "lineno", 0)
                for x, role in self._roles.items()
                if role in ("rotation", "table module")
            ),
            default=0,
        )
        for node in walk(tree):
            match node:
                case ast.Call(
                    ast.Attribute(attr="transpose"), [ast.Constant(1), ast.Constant(2)], []
                ) if node.lineno < last:
                    self._place(node, "swap")
                case ast.Call(
                    ast.Attribute(attr="cat"),
                    [ast.List(parts) | ast.Tuple(parts)],
                    [ast.keyword("dim", ast.Constant(1))],
                ) | ast.Call(
                    ast.Attribute(attr="cat"),
                    [ast.List(parts) | ast.Tuple(parts), ast.Constant(1)],
                    [],
                ) if node.lineno < last and parts and all(isinstance(x, ast.Name) for x in parts):
                    self._place(node, "join")
                case ast.Call(ast.Attribute(attr="update"), [ast.Name(), ast.Name(), *_]) if last:
                    self._place(node, "update", Update(self.scope.caches, outermost=True))
                case ast.For() if self.scope.has_layers:
                    _transform.slice_layers(node)
                    for inner in walk(node):
                        match inner:
                            case ast.Assign(
                                [ast.Name(id=x)],
                                ast.Call(
                                    ast.Name() | ast.Subscript(), [ast.Name(id=y), *_]
                                ) as call,
                            ) if x == y and call not in self._roles:
                                self._roles[call], self._names[call] = "layer", ["layer"]

    def _try(self, node: Any, site: Operation, survey: Survey) -> None:
        is_call = isinstance(node, ast.Call)
        callee = survey.resolve(node.func) if is_call else self.helpers[self._names[node][1]]
        if callee is None:
            site.conclude("it is not known until the model runs")
        elif site.kind == "norm":
            site.conclude(_trial.try_norm(callee, []))
        else:
            site.conclude(
                _trial.try_rotation(callee, survey.constants(node, callee) if is_call else {})
            )
        if is_call and site.kind == "rotation":
            site.inside = Follow(site.name, self.scope)
            function, owner = _survey.unbind(callee)
            if function is not None and not site.fused:
                site.inside.version(function, owner)
