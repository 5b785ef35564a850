"""Questions that the matchers ask of a graph."""

from collections.abc import Collection

import onnx_ir as ir

from ropekit.onnx._facts import Facts, constant

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# While a graph is edited, a node of this type reads each of its outputs in the graph's place.
OUTPUT = "ropekit.graph_output"


class NearMiss(Exception):
    """Something that resembles a pattern is left as it is. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NearMiss(reason)


def require_followed(value: ir.Value | None, facts: Facts) -> None:
    """Blames the operator that hid a shape, which would otherwise pass for a wrong one."""
    if (node := facts.lost_at(value)) is not None:
        name = full_name(node)
        raise NearMiss(f"its input's shape is unknown after {name}; declare it in value_info")


def full_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Operators that are not ONNX's own are written with their domain."""
    return node is not None and full_name(node) in op_types


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read its data. Shape nodes can be pointed at something else."""
    return [node for node in value.consumers() if not is_op(node, "Shape")]


def is_output(value: ir.Value) -> bool:
    return any_reader(value, OUTPUT) is not None


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that alone reads `value`, if it is one of `op_types` in the same graph."""
    found = readers(value)
    private = len(found) == 1 and found[0].graph is value.graph
    return found[0] if private and is_op(found[0], *op_types) else None


def any_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    return next((node for node in readers(value) if is_op(node, *op_types)), None)


def is_private(value: ir.Value, nodes: Collection[ir.Node]) -> bool:
    """Whether only `nodes` read `value`, so that it can go with them."""
    return all(node in nodes and node.graph is value.graph for node in readers(value))


def require_private(nodes: Collection[ir.Node], result: ir.Value) -> None:
    for node in nodes:
        for value in node.outputs:
            require(
                value is result or is_private(value, nodes),
                f"the result of its {node.op_type} is also used elsewhere",
            )


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index] if index < len(node.inputs) else None
    if value is None:
        raise NearMiss(f"its {node.op_type} lacks input {index}")
    return value


def other_operand(node: ir.Node, known: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is known else 0)


def scalar(value: ir.Value | None) -> float | None:
    """A constant of one element that does not add to a rank above 1."""
    tensor = constant(value)
    if tensor is None or tensor.size != 1 or len(tensor.shape) > 1:
        return None
    return float(tensor.numpy().item())


def is_last_axis(axis: int, facts: Facts, value: ir.Value) -> bool:
    return axis == -1 or axis == len(facts.dims(value)) - 1
