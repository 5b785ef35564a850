"""Changes a function's tree so that it calls its sites, and may hold lazy values.

    q = self.q_norm(x).transpose(1, 2)       q = site0(held, self.q_norm, x).transpose(1, 2)
    k = self.k_proj(h)                       k = quiet(held, self.k_proj)(h)
    q, k = rotate(q, k, cos, sin)        ->  q, k = site1(held, rotate, q, k, cos, sin)
    h = residual + attend(q, k)              h = add(held, site2, residual,
                                                     quiet(held, attend)(force(q), force(k)))

A lazy value may go into a local variable, a site or one of its own views. Anywhere else it is
forced, and whatever might change a tensor settles first.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from typing import Any

from ropekit.hf._lazy import HELD
from ropekit.hf._survey import COMPREHENSIONS, METADATA, OPAQUE, VIEWS, exposed, walk

PREFIX = "_ropekit_"
_ABSORBING = "norm", "rotation", "table module", "layer", "join"  # roles that take a value in


def name(helper: str) -> ast.Name:
    return ast.Name(PREFIX + helper, ast.Load())


def call(helper: str, place: ast.AST, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(name(helper), list(arguments), []), place)


def unroll(tree: ast.FunctionDef) -> None:
    """Writes `a, b = (f(x) for x in (c, d))` as `a, b = f(c), f(d)`."""
    for node in walk(tree):
        match node:
            case ast.Assign(
                [ast.Tuple()],
                ast.GeneratorExp(
                    item,
                    [ast.comprehension(ast.Name(id=x), ast.Tuple(values) | ast.List(values), [])],
                ),
            ) if all(isinstance(each, ast.Name) for each in values) and not any(
                isinstance(each, OPAQUE + COMPREHENSIONS) for each in ast.walk(item)
            ):
                items = [copy.deepcopy(item) for _ in values]
                for each, value in zip(items, values, strict=True):
                    for use in ast.walk(each):
                        if isinstance(use, ast.Name) and use.id == x:
                            use.id = value.id  # type: ignore[attr-defined]
                node.value = ast.copy_location(ast.Tuple(items, ast.Load()), item)


def slice_layers(loop: ast.For) -> None:
    """Spares `for ... in layers[:n]` a new ModuleList, which torch is slow to fill."""
    holder: Any = loop
    match loop.iter:
        case ast.Call(ast.Name(id="enumerate"), [_], []):
            holder = loop.iter
    match loop.iter if holder is loop else holder.args[0]:
        case ast.Subscript(layers, ast.Slice(None, ast.expr() as end, None)) as place:
            new = call("sliced", place, layers, end)
            if holder is loop:
                loop.iter = new
            else:
                holder.args = [new]


def start_empty(tree: ast.FunctionDef) -> None:
    """Spares a cache's `torch.tensor([], ...)` its detour through the CPU."""
    for node in walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="tensor") as maker, [ast.List([])]):
                node.func, node.args = ast.copy_location(name("nothing"), maker), [maker]


def _store(statement: ast.stmt) -> tuple[str, ast.expr, ast.expr, list[ast.expr]] | None:
    """For a statement that stores k or v: its helper, the storage, the value and the place."""
    match statement:
        case ast.Assign(
            [_],
            ast.Call(
                ast.Attribute(attr="cat") as cat,
                [ast.List([old, ast.Name() as new])],
                [ast.keyword("dim", dim)],
            ),
        ) if ast.unparse(dim) == "-2":
            return "grow", old, new, [cat]
        case ast.Expr(
            ast.Call(
                ast.Attribute(old, "index_copy_"),
                [ast.Constant() as dim, ast.Name() as slots, ast.Name() as new],
                [],
            )
        ):
            return "index_copy", old, new, [dim, slots]
        case ast.Assign(
            [ast.Subscript(old, ast.Tuple([_, _, ast.Name() as slots]) as key)], ast.Name() as new
        ) if ast.unparse(key).strip("()").startswith(":, :, "):
            return "index_put", old, new, [slots]
    return None


def pair_stores(tree: ast.FunctionDef) -> list[ast.Call]:
    """Turns each two statements that store k and then v into one call, and returns those calls."""
    calls = []
    blocks = [getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse")]
    for block in (each for each in blocks if isinstance(each, list)):
        for index in reversed(range(1, len(block))):
            first, second = block[index - 1 : index + 1]
            a, b = _store(first), _store(second)
            if a and b and a[0] == b[0] and list(map(ast.dump, a[3])) == list(map(ast.dump, b[3])):
                operands = *a[1:3], *b[1:3]
                if a[0] == "grow":
                    calls.append(call("grow", first, *a[3], *operands))
                    targets = ast.Tuple([*first.targets, *second.targets], ast.Store())
                    new: ast.stmt = ast.Assign([targets], calls[-1])
                else:
                    calls.append(call(a[0], first, *operands, *a[3]))
                    new = ast.Expr(calls[-1])
                block[index - 1 : index + 1] = [ast.copy_location(new, first)]
    return calls


class Transform:
    """`roles` says what a node is, and `sites` names the helpers that stand for it.

    `fixed` are the variables that other code can see. Without `barriers`, nothing settles.
    """

    def __init__(
        self,
        roles: Mapping[ast.AST, str],
        sites: Mapping[ast.AST, list[str]],
        fixed: set[str],
        barriers: bool,
    ) -> None:
        self.roles, self.sites, self.fixed, self.barriers = roles, sites, fixed, barriers
        self.lazy: set[str] = set()
        self.owners: list[str] = []
        self.exposed: set[ast.AST] = set()

    def run(self, tree: ast.FunctionDef, parameters: list[str]) -> None:
        deleted = {
            x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del)
        }
        self.owners = [each.arg for each in tree.args.args[:2] if each.arg not in deleted]
        self.lazy, count = set(parameters), -1
        while count != len(self.lazy):
            count = len(self.lazy)
            for node in walk(tree):
                for names, value in self._bindings(node):
                    self.lazy |= set(names) if self._may_be_lazy(value) else set()
        steps = [x for x, role in self.roles.items() if role.startswith(_ABSORBING)]
        self.exposed = exposed(tree, steps)
        tree.body = [self._begin(tree, "start"), *self._block(tree.body)]

    def _begin(self, place: ast.AST, helper: str) -> ast.stmt:
        held = call(helper, place, *(ast.Name(each, ast.Load()) for each in self.owners))
        return ast.copy_location(ast.Assign([ast.Name(HELD, ast.Store())], held), place)

    def _bindings(self, node: ast.AST) -> list[tuple[list[str], ast.expr]]:
        """The values that an assignment gives to variables of this function alone."""
        if not isinstance(node, ast.Assign) or len(node.targets) != 1:
            return []
        target, value = node.targets[0], node.value
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [x.id for x in targets if isinstance(x, ast.Name) and x.id not in self.fixed]
        if len(names) != len(targets):
            return []
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            plain = len(value.elts) == len(names) and ast.Starred not in map(type, value.elts)
            return [([x], each) for x, each in zip(names, value.elts, strict=True)] if plain else []
        return [(names, value)]

    def _may_be_lazy(self, node: ast.expr) -> bool:
        if node in self.roles:
            return self.roles[node] not in ("follow", "update", "store", "enter")
        match node:
            case ast.Name(id=variable):
                return variable in self.lazy
            case ast.IfExp(_, first, second):
                return self._may_be_lazy(first) or self._may_be_lazy(second)
            case ast.Call(ast.Attribute(inner, method)) if method in VIEWS:
                return self._may_be_lazy(inner)
        return False

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in body for new in self._statement(statement)]

    def _settled(self, node: ast.expr) -> ast.expr:
        return call("settled", node, name("held"), node) if self.barriers else node

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            self._force_names(
                [*node.decorator_list, getattr(node, "args", None), *getattr(node, "bases", ())]
            )
        elif bindings := self._bindings(node):
            values = [self._lazy(value) for _, value in bindings]
            if bindings[0][1] is node.value:
                node.value = values[0]
            else:
                node.value.elts = values
        elif isinstance(node, ast.Return) and node.value and self._may_be_lazy(node.value):
            node.value = call("finish", node, self._lazy(node.value))
        else:
            self._children(node)
        if isinstance(node, ast.AugAssign):
            node.value = self._settled(node.value)
            if isinstance(node.target, ast.Name) and node.target.id in self.lazy:
                forced = call("force", node, ast.Name(node.target.id, ast.Load()))
                return [ast.copy_location(ast.Assign([node.target], forced), node), node]
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(
                isinstance(x, ast.Subscript | ast.Attribute)
                for each in targets
                for x in ast.walk(each)
            ):
                node.value = self._settled(node.value)
        elif isinstance(node, ast.With) and self.barriers:
            # It may change the grad mode, the stream or the modes that are watching.
            node.items[0].context_expr = self._settled(node.items[0].context_expr)
            leave = ast.Expr(call("settle", node, name("held")))
            node.body = [self._begin(node, "begin"), ast.Try(node.body, [], [], [leave])]
            return [ast.copy_location(ast.Try([node], [], [], [self._begin(node, "begin")]), node)]
        return [node]

    def _force_names(self, nodes: list[Any]) -> None:
        outer = self

        class Forcer(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return outer._strict(node)

            def visit_Call(self, node: ast.Call) -> ast.AST:
                return outer._strict(node) if node in outer.roles else self.generic_visit(node)

        for node in filter(None, nodes):
            Forcer().generic_visit(node)

    def _children(self, node: Any) -> Any:
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, field, self._block(value))
            elif isinstance(value, list):
                setattr(node, field, list(map(self._child, value)))
            else:
                setattr(node, field, self._child(value))
        return node

    def _child(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return self._strict(node)
        return (
            self._children(node)
            if isinstance(node, ast.AST) and not isinstance(node, ast.pattern)
            else node
        )

    def _strict(self, node: ast.expr) -> ast.expr:
        """An expression that gives what the original gave."""
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self._children(node)  # type: ignore[no-any-return]
        may_be_lazy = self._may_be_lazy(node)
        return call("force", node, self._lazy(node)) if may_be_lazy else self._lazy(node)

    def _lazy(self, node: Any) -> Any:
        """Likewise, but the value may be lazy."""
        if node in self.roles:
            return self._site(node, self.roles[node], [name(x) for x in self.sites.get(node, ())])
        match node:
            case ast.Name(id=variable):
                is_exposed = node in self.exposed and variable in self.lazy
                return call("exposed", node, node) if is_exposed else node
            case ast.Call(ast.Name(id=helper)) if helper.startswith(PREFIX):
                self._arguments(node, 0)
            case ast.IfExp():
                node.test = self._strict(node.test)
                node.body, node.orelse = self._lazy(node.body), self._lazy(node.orelse)
            case ast.Attribute(attr=attribute) if attribute in METADATA:
                node.value = self._lazy(node.value)
            case ast.Call(ast.Attribute(attr=method) as view) if method in VIEWS:
                view.value = self._lazy(view.value)
                self._arguments(node, 0)
            case ast.Call():
                self._other_call(node)
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                self._force_names([node])
                if self.barriers and any(isinstance(each, ast.Call) for each in ast.walk(node)):
                    return ast.BoolOp(ast.Or(), [call("settle", node, name("held")), node])
            case _:
                self._children(node)
        return node

    def _arguments(self, node: ast.Call, lazy: int) -> None:
        """The first `lazy` arguments may be lazy."""
        node.args = [
            (self._lazy if index < lazy else self._strict)(x) for index, x in enumerate(node.args)
        ]
        node.keywords = list(map(self._children, node.keywords))

    def _other_call(self, node: ast.Call) -> None:
        # Settling before the arguments are computed would keep an add from a norm among them.
        late = any(self.roles.get(x, "enter") != "enter" for x in walk(node)) or any(
            keyword.arg in ("out", "inplace", None) for keyword in node.keywords
        )
        node.func = self._strict(node.func)
        self._arguments(node, 0)
        if self.barriers and late:
            node.keywords.append(ast.keyword(None, call("settle", node, name("held"))))
        elif self.barriers:
            node.func = call("quiet", node, name("held"), node.func)

    def _site(self, node: Any, role: str, helpers: list[ast.Name]) -> ast.expr:
        held = name("held")
        if role == "add":
            return call("add", node, held, *helpers, self._lazy(node.left), self._lazy(node.right))
        if role == "swap":
            return call("swap", node, held, self._lazy(node.func.value))
        if role == "join":
            parts = ast.List(list(map(self._lazy, node.args[0].elts)), ast.Load())
            return call("join", node, held, self._strict(node.func), parts, ast.Constant(1))
        if isinstance(node, ast.BinOp):  # the helpers are the site, a function and its arguments
            uses = {PREFIX + x.id: x for x in walk(node) if isinstance(x, ast.Name)}
            variables = [self._lazy(uses[x.id]) for x in helpers[2:]]
            return ast.copy_location(ast.Call(helpers[0], [held, helpers[1], *variables], []), node)
        callee = self._strict(node.func)
        match role, callee:
            case "enter" | "norm module", ast.Attribute(owner, part) if not part.startswith("__"):
                callee = call("member", callee, owner, ast.Constant(part))
        self._arguments(
            node, {"follow": 0, "enter": 0, "layer": 1, "update": 2}.get(role, len(node.args))
        )
        if role == "follow":
            replace = ast.Attribute(helpers[0], "replace", ast.Load())
            node.func = ast.copy_location(ast.Call(replace, [held, callee], []), node)
        elif role != "store":
            node.func, node.args = helpers[0], [held, callee, *node.args]
        return node  # type: ignore[no-any-return]
