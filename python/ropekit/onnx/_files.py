"""Reads, checks and writes models, leaving external weights on disk."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

# Smaller tensors stay in the model: ONNX Runtime cannot infer shapes from external ones.
_EXTERNAL_BYTES = 1024


@dataclass
class Loaded:
    model: ir.Model
    files: set[Path]  # everything that it was read from

    def to_proto(self) -> onnx.ModelProto:
        return ir.serde.serialize_model(self.model)

    def self_contained(self) -> onnx.ModelProto:
        """With its external weights inside if they fit, so that it can be saved or run anywhere."""
        proto, external = self.to_proto(), list(_external_tensors(self.model))
        size = proto.ByteSize() + sum(tensor.nbytes for tensor in external)
        if not (external and self.files and size < onnx.checker.MAXIMUM_PROTOBUF):
            return proto
        _load_attributes(self.model)
        ir.external_data.load_to_model(self.model)
        return self.to_proto()

    def save(self, output: Path) -> onnx.ModelProto:
        """Writes `output`, and copies any external weights to `output`.data."""
        data = output.with_name(output.name + ".data")
        external = list(_external_tensors(self.model))
        targets = [data, output] if external else [output]
        if not output.parent.is_dir():
            raise ValueError(f"the output's folder {output.parent} does not exist")
        for target in targets:
            if target.is_dir():
                raise ValueError(f"the output must be a file, got the folder {target}")
            if target.exists() and any(target.samefile(file) for file in self.files):
                raise ValueError(f"the output must not be one of the input's files, got {target}")
        if any(not tensor.base_dir for tensor in external):
            raise ValueError("a model with external data must be given as a path to be written")

        with tempfile.TemporaryDirectory(prefix=".ropekit-", dir=output.parent) as staging:
            if external:
                _move_weights(self.model, staging, data.name)
            proto = self.to_proto()
            Path(staging, output.name).write_bytes(proto.SerializeToString())
            for target in targets:
                Path(staging, target.name).replace(target)
        return proto


def load(source: onnx.ModelProto | str | os.PathLike[str]) -> Loaded:
    """Raises ValueError, in one line, unless `source` is a well-formed model."""
    if isinstance(source, onnx.ModelProto):
        return Loaded(_deserialize(source, "the model"), set())
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"model must be a ModelProto or a path, got {type(source).__name__}")
    path = Path(source)
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(f"{path} is truncated or is not an ONNX model") from None
    loaded = Loaded(_deserialize(proto, str(path)), {path})
    for tensor in _external_tensors(loaded.model):
        tensor.base_dir = path.absolute().parent
        data = path.parent / tensor.location
        if not data.is_file():
            raise ValueError(f"{path} needs the data file {data}, which is missing")
        needed, size = (tensor.offset or 0) + tensor.nbytes, data.stat().st_size
        if size < needed:
            raise ValueError(f"{data} is truncated: it needs {needed} bytes, and has {size}")
        loaded.files.add(data)
    return loaded


def _deserialize(proto: onnx.ModelProto, name: str) -> ir.Model:
    try:
        if not (proto.HasField("graph") and proto.opset_import):
            raise ValueError("it has no graph or no opset, and may be truncated")
        context = onnx.checker.C.CheckerContext()
        context.ir_version = proto.ir_version
        context.opset_imports = {entry.domain: entry.version for entry in proto.opset_import}
        _check_graph(proto.graph, set(), context)
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ValueError, TypeError, onnx.checker.ValidationError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ValueError(f"{name} is not a valid ONNX model: {reason}") from None
    return model


def _check_graph(
    graph: onnx.GraphProto, outer: set[str], context: onnx.checker.C.CheckerContext
) -> None:
    """What the rewriter relies on. ONNX's own checker refuses ONNX Runtime's extra operators."""
    defined = {"", *outer, *(name for node in graph.node for name in node.output)}
    defined.update(value.name for value in [*graph.input, *graph.initializer])
    if graph.sparse_initializer:
        raise ValueError("it has sparse initializers, which the rewriter cannot keep")
    used = [name for node in graph.node for name in node.input] + [v.name for v in graph.output]
    if missing := [name for name in used if name not in defined]:
        raise ValueError(f"nothing produces the value {missing[0]!r}")
    for node in graph.node:
        subgraphs = [a.g for a in node.attribute if a.HasField("g")]
        for subgraph in subgraphs:
            _check_graph(subgraph, defined, context)
        standard = not node.domain and onnx.defs.has(node.op_type)
        if standard and not subgraphs and node.op_type not in ("Constant", "LayerNormalization"):
            onnx.checker.check_node(node, context)


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in ir.traversal.RecursiveGraphIterator(graph):
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR:
                    yield node, attribute


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += [attribute.value for _, attribute in _tensor_attributes(model)]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _load_attributes(model: ir.Model) -> None:
    for node, attribute in list(_tensor_attributes(model)):
        if isinstance(attribute.value, ir.ExternalTensor):
            (held,) = ir.external_data.convert_tensors_from_external([attribute.value])
            node.attributes.add(ir.AttrTensor(attribute.name, held))


def _move_weights(model: ir.Model, folder: str, name: str) -> None:
    _load_attributes(model)
    Path(folder, name).touch()
    ir.external_data.unload_from_model(model, folder, name, size_threshold_bytes=_EXTERNAL_BYTES)
