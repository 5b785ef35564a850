"""Takes single nodes that ropekit.ops implements."""

import functools
from collections.abc import Container
from typing import Any

import onnx
import onnx_ir as ir

from ropekit import ops
from ropekit.onnx import _named_bodies, _policy
from ropekit.onnx._contrib import CONTRIB
from ropekit.onnx._editor import DOMAIN, Editor
from ropekit.onnx._facts import Facts, attribute, constant
from ropekit.onnx._graph import NearMiss, is_op, require, require_followed

# What ONNX Runtime 1.26 loads.
_PORTABLE_OPSET = 26
_PORTABLE_IR_VERSION = 13
# Version 2 of com.microsoft, which no release of ONNX Runtime loads, redefines these operators.
_REDEFINED = ("RotaryEmbedding", "BranchwiseRMSNorm")


@functools.cache
def _schemas() -> dict[tuple[str | None, str | None], ops.Schema]:
    return {(schema.onnx_domain, schema.onnx_name): schema for schema in ops.schemas().values()}


def schema_of(node: ir.Node) -> ops.Schema | None:
    return _schemas().get((node.domain, node.op_type))


def ask(node: ir.Node, facts: Facts, widened: Container[int] = ()) -> ops.Answer:
    """ropekit's own answer for a node, on both devices, if the inputs `widened` were fp32."""
    schema = schema_of(node)
    assert schema is not None
    version = facts.opsets.get(CONTRIB, 1)
    require(node.domain != CONTRIB or version <= 2, f"version {version} of {CONTRIB} is unknown")
    require(not any(node.inputs[len(schema.inputs) :]), f"it has {len(node.inputs)} inputs")
    require(len(node.outputs) <= len(schema.outputs), f"it has {len(node.outputs)} outputs")
    inputs: list[Any] = []
    for index, (name, value) in enumerate(zip(schema.inputs, node.inputs, strict=False)):
        fact, tensor = facts[value], constant(value)
        if value is None:
            inputs.append(None)
        elif fact.dtype is None:
            require_followed(value, facts)
            raise NearMiss(f"the type of its input {name} is unknown")
        elif name in schema.host_inputs and tensor is not None:
            inputs.append(tensor.numpy())
        else:
            sizes = (
                None
                if fact.dims is None
                else [d if isinstance(d, int) else None for d in fact.dims]
            )
            dtype = "float32" if index in widened else fact.dtype.numpy().name
            inputs.append(ops.Spec(dtype, sizes))
    wanted = [index for index, value in enumerate(node.outputs) if value.name]
    try:
        return ops.query(schema.name, *inputs, outputs=wanted, **_attributes(node))
    except (TypeError, ValueError) as error:
        raise NearMiss(str(error)) from None


def lower_opset(editor: Editor) -> bool:
    """Lowers an opset that only Range needs, so that older runtimes load the model."""
    model = editor.model
    opset = model.opset_imports[""]
    if opset <= _PORTABLE_OPSET or opset > onnx.defs.onnx_opset_version():
        return False
    ranges = [node for node in editor.nodes() if is_op(node, "Range")]
    others = {node.op_type for node in editor.nodes() if not node.domain} - {"Range"}
    for function in model.functions.values():
        others |= {n.op_type for n in ir.traversal.RecursiveGraphIterator(function) if not n.domain}
    needed = [onnx.defs.get_schema(op, opset).since_version for op in others if onnx.defs.has(op)]
    try:
        takeable = ranges and all(ask(node, editor.facts).supported for node in ranges)
    except NearMiss:
        return False
    if not takeable or max(needed, default=0) > _PORTABLE_OPSET:
        return False
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports[""] = _PORTABLE_OPSET
    model.ir_version = min(model.ir_version, _PORTABLE_IR_VERSION)
    return True


def stops_the_load(node: ir.Node, facts: Facts) -> bool:
    """Whether stock ONNX Runtime has no such operator on any device."""
    redefined = _is_redefined(node) and facts.opsets.get(CONTRIB) == 2
    return redefined or "use_fp32_arithmetic" in node.attributes


def has_odd_shapes(node: ir.Node, facts: Facts) -> bool:
    """Whether it has shapes that ropekit takes and stock ONNX Runtime does not.

    Those are a rotation's ids or tables with batch and tokens as one axis, and Range's inputs with
    several axes.
    """
    dims = [facts.dims(value) for value in node.inputs]
    if not is_op(node, "RotaryEmbedding"):
        return is_op(node, "Range") and any(len(sizes) > 1 for sizes in dims)
    return len(dims[3]) == 1 if any(node.inputs[3:]) else len(dims[1]) == 2


def lower_contrib_opset(editor: Editor) -> None:
    """Imports version 1 once the nodes that needed version 2 are gone."""
    model = editor.model
    functions = [function for function in model.functions.values() if function.domain != DOMAIN]
    nodes = editor.nodes() + [n for f in functions for n in ir.traversal.RecursiveGraphIterator(f)]
    if not any(map(_is_redefined, nodes)):
        for imports in (model.opset_imports, *(function.opset_imports for function in functions)):
            if imports.get(CONTRIB) == 2:
                imports[CONTRIB] = 1


def _is_redefined(node: ir.Node) -> bool:
    return node.domain == CONTRIB and node.op_type in _REDEFINED


def take_named(editor: Editor, lowered: bool) -> None:
    for node in editor.nodes():
        if node.op_type == "GroupQueryAttention" and attribute(node, "do_rotary"):
            editor.leave("rotation inside GroupQueryAttention", node, "it is already fused there")
        schema = schema_of(node)
        if schema is None or node.graph is None or node in editor.kept:
            continue
        try:
            _take(node, schema, editor, lowered)
        except NearMiss as reason:
            editor.leave(node.op_type, node, reason)


def _attributes(node: ir.Node) -> dict[str, Any]:
    """Without what _in_ropekit_types has dealt with."""
    done = "output_fp16" if node.op_type == "RMSNormRotary" else None
    return {name: given.value for name, given in node.attributes.items() if name != done}


def _take(node: ir.Node, schema: ops.Schema, editor: Editor, lowered: bool) -> None:
    facts = editor.facts
    if schema.name == "rms_norm_rotary":
        node = _in_ropekit_types(node, editor)
    answer = ask(node, facts)
    require(answer.supported, answer.reason)
    for value, output in zip(node.outputs, answer.outputs, strict=False):
        declared = facts[value].dtype
        agrees = output is None or declared is None or declared.numpy().name == output.dtype
        require(agrees, f"the model declares its result as {declared}, which ropekit's is not")

    dtypes = [facts[value].dtype for value in node.inputs]
    odd = has_odd_shapes(node, facts)
    lacking = (
        odd
        or schema.name in ("m_rotary_embedding", "rms_norm_rotary", "branchwise_rms_norm")
        or ir.DataType.BFLOAT16 in dtypes
        or (schema.name == "rms_normalization" and dtypes[0] != dtypes[1])
        or (schema.name == "range" and (lowered or ir.DataType.FLOAT16 in dtypes))
        or stops_the_load(node, facts)
    )
    if schema.name == "contrib_rotary_embedding" and not stops_the_load(node, facts):
        columns = facts.dims(node.inputs[2])[-1:]
        require(
            not attribute(node, "rotary_embedding_dim") or any(isinstance(c, int) for c in columns),
            "its tables may be wider than the rotation, which only ONNX Runtime accepts",
        )
    faster = _policy.is_faster(schema.name, facts[node.inputs[0]], editor.device)
    require(lacking or faster or editor.claim == "all", _policy.NOT_FASTER)

    wanted = [bool(value.name) for value in node.outputs]
    while not wanted[-1]:
        wanted.pop()
    body = _named_bodies.body(schema, wanted, lacking, odd)
    new = editor.call(node, schema.name, node.inputs, _attributes(node), body, wanted, odd)
    results = {old: value for old, value in zip(node.outputs, new, strict=False) if old.name}
    reason = ", which not every ONNX Runtime can run" if lacking else ""
    editor.fused(node.op_type + reason, node, f"ropekit.{schema.name}")
    editor.replace(results, [node])


def _in_ropekit_types(node: ir.Node, editor: Editor) -> ir.Node:
    """ONNX Runtime's RMSNormRotary has forms that stay in fp32 until the end: makes that explicit.

    They are those with fp16 input or output, or fp32 tables, where the types are not all one.
    """
    facts = editor.facts
    half = attribute(node, "output_fp16", 0)
    require(len(node.inputs) >= 5 and all(node.inputs[:5]), "it lacks an input")
    x, table = facts[node.inputs[0]].dtype, facts[node.inputs[3]].dtype
    result = ir.DataType.FLOAT16 if half else ir.DataType.BFLOAT16
    if x is None or table is None or (x == table and (not half or x == result)):
        return node
    widened = (0, 3, 4)
    answer = ask(node, facts, widened)  # first, so that a node that is left stays as it was
    require(answer.supported, answer.reason)
    inputs = [
        editor.add(node, "Cast", value, to=ir.DataType.FLOAT) if value and i in widened else value
        for i, value in enumerate(node.inputs[:5])
    ]
    wanted = [bool(value.name) for value in node.outputs]
    wide = editor.insert(node, node.domain, node.op_type, inputs, _attributes(node), wanted)
    new = [editor.add(node, "Cast", wide.outputs[0], to=result), *wide.outputs[1:]]
    editor.replace(
        {old: value for old, value in zip(node.outputs, new, strict=True) if old.name}, [node]
    )
    return wide
