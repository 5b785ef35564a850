"""Joins a program's norms, rotations and appends with the products, gates and adds around them.

Each rule gives a node's replacement, which makes the same storage from earlier values. What is then
no longer read drops out of the program. Only values that nothing changes in place take part.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ropekit import _native
from ropekit._torch.arguments import NO_NORM, Serving
from ropekit.hf._decode.program import CACHE, Leaf, Node, Program, Ref
from ropekit.hf._decode.store import append

aten, ops = torch.ops.aten, torch.ops.ropekit
PROJECTIONS = _PROJECT, _PROJECT_APPEND = ops.project.default, ops.project_append.default
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_NO_NORM = {"x_weight": None, "x_eps": 0.0, "x_form": NO_NORM}
_NO_GATE = {"gate": None, "gate_bias": None, "activation": "silu"}
_PLAIN_CACHE = {"v_weight": None, "v_eps": 0.0, "v_form": NO_NORM, "layout": "dense"}
_PLAIN_CACHE |= {"k_scale": None, "v_scale": None}


def _rows(ref: Ref | None, first: int, count: int) -> Ref | None:
    if ref is None:
        return None
    offset = ref.offset + first * ref.stride[0]
    return dataclasses.replace(ref, shape=(count, *ref.shape[1:]), offset=offset)


def outer(a: Tensor, b: Tensor) -> Tensor:
    """Spares the step cuBLAS, which would keep a workspace of up to 32 MiB for its stream."""
    return torch.mul(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))


class _Fuser:
    def __init__(self, program: Program, batch: int) -> None:
        self.program, self.batch = program, batch
        self.changed = {storage for node in program.nodes for storage in node.writes}
        self.makers: dict[Hashable, Node] = {}

    def apply(self, rule: Callable[[Node], list[Node] | None]) -> None:
        self.makers = {storage: node for node in self.program.nodes for storage in node.makes()}
        nodes = []
        for node in self.program.nodes:
            nodes += (self.changed.isdisjoint(node.reads()) and rule(node)) or [node]
        self.program = Program(nodes, self.program.outputs)

    def matrix(self, ref: Any) -> Ref | None:
        """`ref` as `[batch, 1, columns]`, if each token's elements lie side by side."""
        if type(ref) is not Ref or ref.storage in self.changed or 0 in ref.shape:
            return None
        axes, columns = ref.layout()[2], math.prod(ref.shape) // self.batch
        size, row = axes.pop(0) if self.batch > 1 and axes else (1, columns)
        steps = [math.prod(size for size, _ in axes[i + 1 :]) for i in range(len(axes))]
        if size != self.batch or steps != [step for _, step in axes]:
            return None
        return Ref(ref.storage, ref.dtype, (size, 1, columns), (row, columns, 1), ref.offset)

    def maker(self, ref: Any, *kinds: Any, place: int = 0) -> Node | None:
        """The node of one of these kinds, if `ref` is all of its result at this place."""
        node = self.makers.get(getattr(ref, "storage", None))
        if node is None or node.op not in kinds or not self.changed.isdisjoint(node.reads()):
            return None
        matrix = self.matrix(ref)
        return node if matrix and matrix == self.matrix(node.results[place]) else None

    def linear(self, ref: Any) -> dict[str, Any] | None:
        """The arguments of a bare projection that gives `ref`, which may be a slice of one."""
        part = self.matrix(ref)
        node = part and self.makers.get(part.storage)
        if not part or not node or node.op is not _PROJECT:
            return None
        a, count = node.args, part.shape[2]
        outputs = a["weight"].shape[0]
        if a["gate"] or a["residual"] or part.dtype is not a["x"].dtype:
            return None
        if part.offset + count > outputs or (self.batch > 1 and part.stride[0] != outputs):
            return None
        return a | {name: _rows(a[name], part.offset, count) for name in ("weight", "bias")}

    def is_dense(self, ref: Ref | None) -> bool:
        matrix = self.matrix(ref)
        return matrix is not None and matrix.stride[0] == matrix.shape[2]

    def unit(self, node: Node) -> list[Node] | None:
        """Most rotary tables are scaled by 1, and some get their angles from a product over 1."""
        a = node.args
        if node.op is aten.bmm.default and a["self"].shape[2] == 1:
            return [Node(outer, {"a": a["self"], "b": a["mat2"]}, node.results)]
        if node.op is aten.mul.Tensor and a["other"] == 1 and not node.makes() & self.changed:
            made: Any = node.results[0]
            if made.layout() == a["self"].layout():
                return [Node(aten.alias.default, {"self": a["self"]}, node.results)]
        return None

    def product(self, node: Node) -> list[Node] | None:
        a = node.args
        if node.op is aten.mm.default:
            x, bias = a["self"], None
        elif node.op is aten.addmm.default and a.get("alpha", 1) == a.get("beta", 1) == 1:
            x, bias = a["mat1"], a["self"]
        else:
            return None
        w = a["mat2"]
        w = dataclasses.replace(w, shape=w.shape[::-1], stride=w.stride[::-1])
        if not (
            isinstance(w.storage, Leaf)
            and x.shape[0] == self.batch
            and self.matrix(x)
            and x.dtype in _FLOATS
            and (w.stride[1], w.shape[1] % 8) == (1, 0)  # the kernel's fast path
            and (bias is None or bias.shape == w.shape[:1])
        ):
            return None
        args = {"x": self.matrix(x), "weight": w, "bias": bias, "residual": None}
        return [Node(_PROJECT, args | _NO_NORM | _NO_GATE, node.results)]

    def gate(self, node: Node) -> list[Node] | None:
        if node.op is not aten.mul.Tensor or not self.is_dense(node.results[0]):
            return None
        factors = node.args["self"], node.args["other"]
        for activated, other in factors, factors[::-1]:
            function = self.maker(activated, aten.silu.default, aten.gelu.default)
            gate, up = function and self.linear(function.args["self"]), self.linear(other)
            if function and gate and up and gate["x"] == up["x"] and activated.shape == other.shape:
                name = "gelu_tanh" if function.args.get("approximate") == "tanh" else "gelu"
                name = "silu" if function.op is aten.silu.default else name
                args = {"gate": gate["weight"], "gate_bias": gate["bias"], "activation": name}
                return [Node(_PROJECT, up | args, node.results)]
        return None

    def residual(self, node: Node) -> list[Node] | None:
        a, rest = dict(node.args), []
        if node.op is ops.add_rms_norm.default:
            terms, total = (a["x"], a.pop("residual")), node.results[1]
            rest = [Node(ops.rms_norm.default, a | {"x": total}, node.results[:1])]
        elif node.op is aten.add.Tensor and a.get("alpha", 1) == 1:
            terms, total = (a["self"], a["other"]), node.results[0]
        else:
            return None
        for update, stream in terms, terms[::-1]:
            project = self.maker(update, _PROJECT)
            if (
                project
                and project.args["residual"] is None
                and self.matrix(stream)
                and (stream.shape, stream.dtype) == (update.shape, update.dtype)
                and self.is_dense(total)
            ):
                args = project.args | {"residual": self.matrix(stream)}
                return [Node(_PROJECT, args, [total]), *rest]
        return None

    def norm(self, node: Node) -> list[Node] | None:
        norm = node.op in PROJECTIONS and self.maker(node.args["x"], ops.rms_norm.default)
        if not norm or not self.matrix(norm.args["x"]):
            return None
        a = norm.args
        if a["x"].shape[-1] != node.args["x"].shape[-1]:
            return None
        form = sum(bit for name, bit in _native.NORM_FLAGS.items() if a.get(name))
        args = {"x": self.matrix(a["x"]), "x_weight": a["weight"], "x_eps": a["eps"]}
        return [Node(node.op, node.args | args | {"x_form": form}, node.results)]

    def appends(self) -> None:
        """A rotation moves to the append of its keys, if nothing needs its results before."""
        nodes = list(self.program.nodes)
        self.makers = {storage: node for node in nodes for storage in node.makes()}
        places = {id(node): place for place, node in enumerate(nodes)}
        readers: dict[Hashable, list[int]] = {}
        for place, node in enumerate(nodes):
            for storage in node.reads():
                readers.setdefault(storage, []).append(place)
        moved = set()
        for place, node in enumerate(self.program.nodes):
            if node.op is not append:
                continue
            a = dict(node.args)
            k, v = a.pop("k"), _tokens_first(a.pop("v"))
            rope = self.maker(k, ops.rope.default) or self.maker(k, ops.rope.default, place=1)
            if not rope or rope.args["k"] is None or readers[k.storage] != [place]:
                continue
            args, (q, other) = dict(rope.args), rope.results
            if q and q.storage == k.storage:  # the patcher passes first whichever is needed first
                q = other
                for name in "", "_weight", "_eps", "_form":
                    args[f"q{name}"], args[f"k{name}"] = args[f"k{name}"], args[f"q{name}"]
            is_needed_before = q and min(readers.get(q.storage, [place])) < place
            if args["k"].shape == _tokens_first(k).shape and not is_needed_before:
                args |= a | {"v": v} | _PLAIN_CACHE
                nodes[place] = Node(ops.rope_append.default, args, [q], (CACHE,))
                moved.add(places[id(rope)])
        kept = [node for place, node in enumerate(nodes) if place not in moved]
        self.program = Program(kept, self.program.outputs)

    def heads(self, node: Node) -> list[Node] | None:
        if node.op is not ops.rope_append.default or not self.is_dense(node.results[0]):
            return None
        a = dict(node.args)
        linears: list[Any] = [self.linear(a.pop(name)) for name in "qkv"]
        if not all(linears) or len({each["x"] for each in linears}) > 1:
            return None
        if node.args["q"].shape[-1] != node.args["k"].shape[-1]:
            return None
        for name, each in zip("qkv", linears, strict=True):
            a |= {f"w{name}": each["weight"], f"b{name}": each["bias"], "x": each["x"]}
        return [
            Node(_PROJECT_APPEND, a | _NO_NORM | Serving()._asdict(), node.results, node.writes)
        ]


def _tokens_first(ref: Ref) -> Ref:
    shape, stride = ((x[0], x[2], x[1], x[3]) for x in (ref.shape, ref.stride))
    return dataclasses.replace(ref, shape=shape, stride=stride)


def fuse(program: Program, batch: int) -> Program:
    fuser = _Fuser(program, batch)
    fuser.apply(fuser.unit)
    fuser.appends()
    if batch <= _native.MAX_PROJECTED_TOKENS:
        for rule in fuser.product, fuser.gate, fuser.heads, fuser.residual, fuser.norm:
            fuser.apply(rule)
    return fuser.program
