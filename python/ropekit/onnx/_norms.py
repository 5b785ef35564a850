"""Finds RMS norms, decomposed or as one node, and fuses those that no rotation took."""

import math
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ropekit.onnx import _bodies, _policy
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute
from ropekit.onnx._graph import (
    FLOATS,
    NearMiss,
    any_reader,
    is_last_axis,
    is_op,
    only_reader,
    operand,
    other_operand,
    producer,
    require,
    require_followed,
    require_private,
    scalar,
)


@dataclass(frozen=True)
class Norm:
    anchor: ir.Node
    nodes: tuple[ir.Node, ...]
    x: ir.Value
    result: ir.Value
    epsilon: float
    weight: ir.Value | None = None
    divide: bool = False
    round_before_weight: bool = False
    width: int = 0  # if not 0, each run of this many values of the last axis is normalised

    def attributes(self) -> dict[str, Any]:
        return {
            "epsilon": self.epsilon,
            "divide": int(self.divide),
            "round_before_weight": int(self.round_before_weight),
        }

    def followed_by(self, node: ir.Node, **changes: Any) -> "Norm":
        return replace(self, nodes=(*self.nodes, node), result=node.outputs[0], **changes)


def find_norms(editor: Editor) -> dict[ir.Value, Norm]:
    """By their results, in the graph's order."""
    norms = {}
    for node in editor.nodes():
        try:
            if is_op(node, "ReduceMean"):
                norm = _decomposed(node, editor.facts)
            elif is_op(node, "RMSNormalization", "SimplifiedLayerNormalization"):
                norm = _single(node, editor.facts)
            else:
                continue
            if norm is not None:
                _require_supported(norm, editor.facts)
                norm = _with_reshapes(norm, editor.facts)
                norms[norm.result] = norm
        except NearMiss as reason:
            if is_op(node, "ReduceMean"):  # a single node may still be taken as a named operator
                editor.leave("decomposed norm", node, reason)
    return norms


def fuse_norm(norm: Norm, editor: Editor) -> None:
    what = "decomposed norm" if is_op(norm.anchor, "ReduceMean") else norm.anchor.op_type
    x = editor.current(norm.x)
    assert x is not None
    add = None if norm.width else _residual_add(x, norm, editor)
    if norm.width and _policy.attention_absorbs(norm.result, editor.device):
        return editor.leave(what, norm.anchor, _policy.ATTENTION_ABSORBS)
    if add is None and len(norm.nodes) == 1:
        return None
    attributes = norm.attributes() | {"width": norm.width}
    inputs = [x, norm.weight] if add is None else [add.inputs[0], norm.weight, add.inputs[1]]
    old = [norm.result] if add is None else [norm.result, x]
    try:
        new = editor.call(
            norm.anchor, "rms_norm", inputs, attributes, _bodies.rms_norm, [True] * len(old)
        )
    except NearMiss as reason:
        return editor.leave(what, norm.anchor, reason)
    extra = " with the residual Add" if add else " with its Reshapes" if norm.width else ""
    editor.fused(what + extra, norm.anchor, "ropekit.rms_norm")
    return editor.replace(dict(zip(old, new, strict=True)), norm.nodes)


def _decomposed(mean: ir.Node, facts: Facts) -> Norm | None:
    square = producer(mean.inputs[0], "Pow", "Mul")
    add = any_reader(mean.outputs[0], "Add")
    root = add and any_reader(add.outputs[0], "Sqrt", "Pow")
    if square is None or add is None or root is None:
        return None
    x = operand(square)
    if square.op_type == "Mul" and square.inputs[1] is not x:
        return None
    require(square.op_type == "Mul" or scalar(square.inputs[1]) == 2, "its power is not 2")
    require(not _is_centred(x), "it is part of a layer norm, which ONNX Runtime fuses itself")
    if not facts.dims(x):
        require_followed(x, facts)
    axes = facts.argument(mean, 1, "axes") or []
    require(
        len(axes) == 1 and is_last_axis(axes[0], facts, x), "its mean is not over the last axis"
    )
    require(attribute(mean, "keepdims", 1), "its mean drops the axis")
    epsilon = scalar(other_operand(add, mean.outputs[0]))
    if epsilon is None:
        raise NearMiss("its epsilon is not a constant")

    nodes = [square, mean, add, root]
    factor = root.outputs[0]
    if root.op_type == "Pow":
        require(scalar(root.inputs[1]) == -0.5, "its root is not the inverse square root")
    elif (inverse := any_reader(factor, "Reciprocal", "Div")) and (
        inverse.op_type == "Reciprocal" or scalar(inverse.inputs[0]) == 1
    ):
        nodes.append(inverse)
        factor = inverse.outputs[0]
    divide = nodes[-1].op_type == "Sqrt"
    scale = any_reader(factor, "Div" if divide else "Mul")
    if scale is None or not (scale.inputs[0] is x or (scale.inputs[1] is x and not divide)):
        raise NearMiss("it does not scale the values that it squares")
    norm = Norm(mean, (*nodes, scale), x, scale.outputs[0], epsilon, divide=divide)

    norm = _with_casts(norm, facts)
    weigh = any_reader(norm.result, "Mul")
    weight = other_operand(weigh, norm.result) if weigh else None
    if weigh is not None and _is_weight(weight, x, facts):
        rounded = facts[norm.result].dtype != ir.DataType.FLOAT
        norm = _with_casts(
            norm.followed_by(weigh, weight=weight, round_before_weight=rounded), facts
        )
    require_private(norm.nodes, norm.result)
    return norm


def _single(node: ir.Node, facts: Facts) -> Norm:
    x, weight = operand(node), operand(node, 1)
    require(is_last_axis(attribute(node, "axis", -1), facts, x), "several axes")
    require(_is_weight(weight, x, facts), "a broadcast weight")
    require(attribute(node, "stash_type", 1) == 1, "another stash type")
    norm = Norm(node, (node,), x, node.outputs[0], attribute(node, "epsilon", 1e-5), weight)
    require_private(norm.nodes, norm.result)
    return _with_casts(norm, facts)


def _is_centred(x: ir.Value) -> bool:
    cast = producer(x, "Cast")
    difference = producer(x if cast is None else cast.inputs[0], "Sub")
    return difference is not None and producer(difference.inputs[1], "ReduceMean") is not None


def _is_weight(weight: ir.Value | None, x: ir.Value, facts: Facts) -> bool:
    """Sizes that only share a name could still broadcast."""
    width = facts.dims(x)[-1:]
    return facts.dims(weight) == width and any(isinstance(size, int) for size in width)


def _with_casts(norm: Norm, facts: Facts) -> Norm:
    """Takes in a Cast from fp32 down to the input's type, and the Cast that widened the input."""
    down = only_reader(norm.result, "Cast")
    if down is None or facts[norm.result].dtype != ir.DataType.FLOAT:
        return norm
    up = producer(norm.x, "Cast") if facts[norm.x].dtype == ir.DataType.FLOAT else None
    x = norm.x if up is None else operand(up)
    narrow = facts[x].dtype in FLOATS and facts[x].dtype == attribute(down, "to")
    return norm.followed_by(down, x=x) if narrow else norm


def _require_supported(norm: Norm, facts: Facts) -> None:
    dtype = facts[norm.x].dtype
    require(dtype in FLOATS, f"its type is {dtype or 'unknown'}, not fp32, fp16 or bf16")
    require(facts[norm.result].dtype == dtype, "it changes the type")
    require(norm.weight is None or facts[norm.weight].dtype in FLOATS, "its weight's type")
    require(facts.dims(norm.x), "its input's rank is unknown")
    require(0 <= norm.epsilon < math.inf, "its epsilon is negative or not finite")


def _with_reshapes(norm: Norm, facts: Facts) -> Norm:
    """Takes in Reshapes that split the last axis into heads before it, and join them after."""
    split, join = producer(norm.x, "Reshape"), only_reader(norm.result, "Reshape")
    if split is None or join is None:
        return norm
    outer, width = facts.dims(split.inputs[0]), facts.dims(norm.x)[-1]
    if not outer or facts.dims(join.outputs[0]) != outer:
        return norm
    if not (
        isinstance(outer[-1], int) and isinstance(width, int) and width and outer[-1] % width == 0
    ):
        return norm
    return replace(norm.followed_by(join), x=operand(split), width=width)


def _residual_add(x: ir.Value, norm: Norm, editor: Editor) -> ir.Node | None:
    facts = editor.facts
    add = producer(x, "Add")
    if add is None or add.graph is not norm.anchor.graph:
        return None
    same = all(facts.dims(term) == facts.dims(x) for term in add.inputs)
    return add if same and not editor.order.depends_on([editor.current(norm.weight)], {x}) else None
