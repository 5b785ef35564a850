"""Questions about a ModelProto as it is stored, before the rewriter reads it."""

from collections import ChainMap
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

_DEFAULT_DOMAIN = ("", "ai.onnx")


class NotRewritable(Exception):
    """The model may be valid, but rewriting would lose part of it. The message says which."""


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    roots = [model.graph]
    roots += [g for step in model.training_info for g in (step.initialization, step.algorithm)]
    tensors = [tensor for graph in roots for tensor in _in_graph(graph)]
    for function in model.functions:
        tensors += _in_attributes(function.attribute_proto)
        tensors += _in_attributes(a for node in function.node for a in node.attribute)
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def location(tensor: onnx.TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def relocate(tensor: onnx.TensorProto, **entries: object) -> None:
    """Replaces all that an external tensor says about its place."""
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def deserialize(proto: onnx.ModelProto, name: str) -> ir.Model:
    """Raises NotRewritable, or ValueError in one line if the model is not well formed."""
    try:
        if not (proto.HasField("graph") and proto.opset_import):
            raise ValueError("it has no graph or no opset, and may be truncated")
        if proto.training_info:
            raise NotRewritable("it has training graphs")
        context = onnx.checker.C.CheckerContext()
        context.ir_version = proto.ir_version
        context.opset_imports = _default_opset(proto)
        _check_graph(proto.graph, ChainMap(), context)
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ValueError, TypeError, onnx.checker.ValidationError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise NotRewritable("it has maps or sparse tensors") from None
        reason = str(cause).strip().partition("\n")[0]
        raise ValueError(f"{name} is not a valid ONNX model: {reason}") from None
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return model


def _default_opset(proto: onnx.ModelProto) -> dict[str, int]:
    versions = {entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAIN}
    if len(versions) > 1:
        raise NotRewritable("it states several opsets for the standard operators")
    if max(versions, default=0) > onnx.defs.onnx_opset_version():
        raise NotRewritable(f"its opset {max(versions)} is newer than the onnx package; upgrade it")
    return {"": versions.pop()} if versions else {}


def _check_graph(
    graph: onnx.GraphProto, outer: ChainMap[str, None], context: onnx.checker.C.CheckerContext
) -> None:
    """What the rewriter relies on. ONNX's own checker refuses ONNX Runtime's extra operators."""
    if graph.sparse_initializer:
        raise NotRewritable("it has sparse initializers")
    sources = {value.name for value in [*graph.input, *graph.initializer]}
    # A fused node in the subgraph could need the value that is hidden.
    if hidden := [name for name in sources if name in outer]:
        raise NotRewritable(f"a subgraph hides the outer value {min(hidden)!r}")
    defined = outer.new_child(
        dict.fromkeys(["", *sources, *(name for node in graph.node for name in node.output)])
    )
    used = [name for node in graph.node for name in node.input] + [v.name for v in graph.output]
    if missing := [name for name in used if name not in defined]:
        raise ValueError(f"nothing produces the value {missing[0]!r}")
    opset = context.opset_imports.get("")
    for node in graph.node:
        if node.domain in _DEFAULT_DOMAIN and opset is None:
            raise NotRewritable("it states no opset for the standard operators")
        for subgraph in [a.g for a in node.attribute if a.HasField("g")]:
            _check_graph(subgraph, defined, context)
        # The checker would look for a tensor's file, and for a subgraph's outer values.
        plain = not any(a.HasField("g") or a.HasField("t") for a in node.attribute)
        if plain and not node.domain and opset and _is_standard(node.op_type, opset):
            onnx.checker.check_node(node, context)


def _is_standard(op_type: str, opset: int) -> bool:
    """ONNX Runtime also runs some operators before their first opset, and after their last."""
    return onnx.defs.has(op_type, opset) and not onnx.defs.get_schema(op_type, opset).deprecated


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_attributes(a for node in graph.node for a in node.attribute)


def _in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices)
        for graph in (attribute.g, *attribute.graphs):
            yield from _in_graph(graph)
