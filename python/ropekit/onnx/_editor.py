"""Changes a model, keeps its facts current, and records what was done."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

from ropekit.onnx._dims import Dim
from ropekit.onnx._facts import Facts, attribute
from ropekit.onnx._graph import OUTPUT, NearMiss, is_op, is_output, operand
from ropekit.onnx._order import Order, subgraphs
from ropekit.onnx._report import Finding, Report

# Stored models and src/onnxruntime/library.cc depend on these three.
DOMAIN = "ropekit"
DOMAIN_VERSION = 1
ALIASES = 16

_IR_VERSION_WITH_FUNCTIONS = 10  # before it, onnx-ir warns of a body's omitted outputs

Body = Callable[..., Any]  # (op, *inputs, **attributes) -> outputs


def label(node: ir.Node) -> str:
    return node.name or f"the {node.op_type} that produces {node.outputs[0].name}"


class Editor:
    def __init__(self, model: ir.Model, claim: str, device: str | None) -> None:
        self.model = model
        self.claim = claim
        self.device = device
        self.facts = Facts(model)
        self.order = Order(self.nodes())
        self.report = Report()
        self.kept: set[ir.Node] = set()  # already reported as left
        self._successors: dict[ir.Value, ir.Value] = {}
        self._last_uses: dict[ir.Value, tuple[ir.Node, int]] = {}
        self._aliases: dict[str, str] = {}
        values = [value for node in self.nodes() for value in node.outputs]
        for graph in model.graphs():
            values += [*graph.inputs, *graph.initializers.values()]
        taken = {value.name for value in values} | {node.name for node in self.nodes()}
        names = (f"ropekit_{number}" for number in itertools.count())
        self._names = (name for name in names if name not in taken)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Takes away the graphs' lists of outputs, which onnx-ir would scan at every change."""
        domain, op_type = OUTPUT.split(".")
        stand_ins = {
            graph: [
                ir.Node(domain, op_type, [v], name=op_type, num_outputs=0) for v in graph.outputs
            ]
            for graph in self.model.graphs()
        }
        for graph, nodes in stand_ins.items():
            graph.extend(nodes)
            graph.outputs.clear()
        yield
        for graph, nodes in stand_ins.items():
            outputs = [operand(node) for node in nodes]
            graph.remove(nodes, safe=True)
            graph.outputs.extend(outputs)
        self.model.graph.sort()

    def nodes(self) -> list[ir.Node]:
        return list(ir.traversal.RecursiveGraphIterator(self.model.graph))

    def current(self, value: ir.Value | None) -> ir.Value | None:
        """What stands for a value that was matched before other replacements."""
        while value in self._successors:
            value = self._successors[value]
        return value

    def fused(self, what: str, node: ir.Node, detail: str) -> None:
        self.report.fused.append(Finding(what, label(node), detail))

    def leave(self, what: str, node: ir.Node, reason: object) -> None:
        if node not in self.kept:
            self.kept.add(node)
            self.report.left.append(Finding(what, label(node), str(reason)))

    def add(
        self,
        near: ir.Node,
        op_type: str,
        *inputs: ir.Value | Sequence[int],
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """A node of ONNX or ONNX Runtime with one output. Integer lists become constants."""
        values = [v if isinstance(v, ir.Value) else self.constant(near, v) for v in inputs]
        node = self.insert(near, domain, op_type, values, attributes, [True])
        self.facts.infer(node)
        return node.outputs[0]

    def constant(self, near: ir.Node, numbers: Any) -> ir.Value:
        return self.add(near, "Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def call(
        self,
        near: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        body: Body,
        outputs: Sequence[bool] = (True,),
        variant: object = None,
    ) -> Sequence[ir.Value]:
        """A ropekit node, with a function of its name for sessions without the library.

        Nodes share a function if they agree in types, attributes, outputs and `variant`.
        """
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        dtypes = [self.facts[value].dtype for value in given]
        key = repr((op_type, dtypes, attributes, outputs, variant))
        if key not in self._aliases:
            self._aliases[key] = self._define(op_type, dtypes, attributes, body)
        return self.insert(near, DOMAIN, self._aliases[key], given, attributes, outputs).outputs

    def replace(self, results: Mapping[ir.Value, ir.Value], nodes: Collection[ir.Node]) -> None:
        """Gives the old results' names and readers to the new, and removes what is then unused."""
        for old, new in results.items():
            fact = self.facts[new] = self.facts[old]
            new.name, old.name = old.name, next(self._names)
            new.type, new.shape = old.type, old.shape
            if new.type is None and fact.dtype is not None:
                new.type = ir.TensorType(fact.dtype)
            if new.shape is None and fact.dims is not None and not is_output(old):
                new.shape = ir.Shape([d if isinstance(d, int) else None for d in fact.dims])
            self._redirect(old, new)
        self.discard(nodes)
        self.remove_unused(*results)

    def discard(self, nodes: Collection[ir.Node]) -> None:
        """Removes nodes whose data nothing else reads any more."""
        self.detach_shapes(nodes)
        self.remove_unused(*(value for node in nodes for value in node.outputs))

    def detach_shapes(self, nodes: Collection[ir.Node]) -> None:
        """Makes what asks for the shapes of their results ask their inputs."""
        asking = [
            reader for node in nodes for value in node.outputs for reader in value.consumers()
        ]
        for shape in asking:
            if is_op(shape, "Shape") and shape.graph is not None:
                self._detach(shape, nodes)

    def bypass(self, node: ir.Node) -> None:
        """Removes a node that returns its input."""
        self._redirect(node.outputs[0], operand(node))
        self.remove_unused(node.outputs[0])

    def remove_unused(self, *values: ir.Value | None) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or value.graph is None or self._is_used(value):
                continue
            node = value.producer()
            if node is None:
                if not value.is_graph_input():
                    del value.graph.initializers[value.name or ""]
            elif not any(map(self._is_used, node.outputs)) and not subgraphs(node):
                pending.extend(node.inputs)
                value.graph.remove(node, safe=True)

    def _is_used(self, value: ir.Value) -> bool:
        """Listing the uses of what all layers share, once for each layer, would be quadratic."""
        last = self._last_uses.get(value)
        if last is not None and last[0].inputs[last[1]] is value:
            return True
        if uses := list(value.uses()):
            self._last_uses[value] = uses[-1]
        return bool(uses)

    def _redirect(self, old: ir.Value, new: ir.Value) -> None:
        self._successors[old] = new
        self.order.redirect(old, new)
        old.replace_all_uses_with(new)

    def insert(
        self,
        near: ir.Node,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        outputs: Sequence[bool],
    ) -> ir.Node:
        node = ir.node(
            op_type,
            [self.current(value) for value in inputs],
            attributes,
            domain=domain,
            outputs=[ir.Value(name=next(self._names) if wanted else "") for wanted in outputs],
            name=next(self._names),
        )
        near.prepend(node)  # the graph is sorted at the end
        self.order.add(node)
        return node

    def _define(
        self,
        op_type: str,
        dtypes: Sequence[ir.DataType | None],
        attributes: Mapping[str, Any],
        body: Body,
    ) -> str:
        # ONNX Runtime 1.26 ignores a function's overload, so each body takes a name of its own.
        names = [op_type, *(f"{op_type}_{number}" for number in range(2, ALIASES + 1))]
        name = next((n for n in names if (DOMAIN, n, "") not in self.model.functions), None)
        if name is None:
            raise NearMiss(f"a model can hold {ALIASES} variants of {op_type}; this is one more")
        function = onnxscript.build_function(
            functools.partial(body, **attributes),
            [ir.val(f"input_{i}", t) if t else None for i, t in enumerate(dtypes)],
            domain=DOMAIN,
            name=name,
            attributes=[ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes],
            opset_imports={"": self.model.opset_imports[""]},
        )
        for value in function.inputs:
            value.type = None
        for node in function:
            node.metadata_props.clear()
            for value in node.outputs:
                value.type = value.shape = None
        self.model.functions[function.identifier()] = function
        self.model.opset_imports[DOMAIN] = DOMAIN_VERSION
        self.model.ir_version = max(self.model.ir_version, _IR_VERSION_WITH_FUNCTIONS)
        return name

    def _detach(self, shape: ir.Node, nodes: Collection[ir.Node]) -> None:
        """Computes the Shape of something inside `nodes` from what flows into them.

        Where that cannot be done, the old nodes stay, and the model is merely slower.
        """
        result = shape.outputs[0]
        for reader in [node for node in result.consumers() if is_op(node, "Gather", "Slice")]:
            value = reader.outputs[0]
            if self.facts.integers(value) is not None and not is_output(value):
                self._redirect(value, self.constant(reader, self.facts[value].contents))
                self.remove_unused(value)
        dims = self.facts.dims(shape.inputs[0])[attribute(shape, "start") : attribute(shape, "end")]
        if shape.graph is None or not dims:
            return
        origins: dict[Dim, dict[ir.Value, int]] = {}
        pending, seen = [operand(shape)], set()
        while pending:
            value = pending.pop(0)
            node = value.producer()
            if node is None or node not in nodes:
                for axis, dim in enumerate(self.facts.dims(value)):
                    origins.setdefault(dim, {}).setdefault(value, axis)
            elif node not in seen:
                seen.add(node)
                pending.extend(filter(None, node.inputs))
        if not all(isinstance(dim, int) or dim in origins for dim in dims):
            return

        def size(dim: Dim) -> ir.Value:
            if isinstance(dim, int):
                return self.constant(shape, [dim])
            found, *others = (
                self.add(shape, "Gather", self.add(shape, "Shape", origin), [axis])
                for origin, axis in origins[dim].items()
            )
            for other in others:  # axes that share a name may still broadcast
                is_one = self.add(shape, "Equal", found, [1])
                found = self.add(shape, "Where", is_one, other, found)
            return found

        self.replace({result: self.add(shape, "Concat", *map(size, dims), axis=0)}, ())
