"""Reads and checks models, leaving external weights on disk."""

import copy
import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ropekit.onnx import _embedded
from ropekit.onnx._protos import external_tensors, location, relocate


@dataclass
class Source:
    """A model as the caller gave it."""

    proto: onnx.ModelProto  # never changed
    path: Path | None = None
    folder: Path | None = None  # of the external data, if that is known
    data: dict[str, Path] = field(default_factory=dict)  # each location's file, free of symlinks
    # If weights were left in the model's own file, the location by which `proto` refers to them.
    embedded: str | None = None

    def open(self, tensor: onnx.TensorProto) -> ir.ExternalTensor:
        """An external tensor of this model, or of one made from it."""
        stored = ir.serde.deserialize_tensor(tensor)
        assert isinstance(stored, ir.ExternalTensor)
        return readable(stored, self.data[location(tensor)])

    def inline(self, tensor: onnx.TensorProto) -> None:
        tensor.raw_data = self.open(tensor).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")

    def self_contained(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """Puts the external weights into `proto` if they fit, so that it runs anywhere."""
        if proto is self.proto:
            proto = copy.deepcopy(proto)
        external = external_tensors(proto) if self.data else []
        size = sum(self.open(tensor).nbytes for tensor in external)
        if external and proto.ByteSize() + size < onnx.checker.MAXIMUM_PROTOBUF:
            for tensor in external:
                self.inline(tensor)
        return proto


def readable(tensor: ir.ExternalTensor, file: Path | str) -> ir.ExternalTensor:
    """The same tensor in a file that `load` has allowed.

    Without a base_dir, onnx-ir leaves out its own rules, which refuse links that ONNX Runtime
    accepts. Reading keeps the file open for as long as the result lives.
    """
    shape, name = tensor.shape, tensor.name or ""
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=shape, name=name
    )


def load(
    model: onnx.ModelProto | str | os.PathLike[str],
    folder: Path | None = None,
    *,
    skim: bool = False,
) -> Source:
    """Raises ValueError in one line. External data is in `folder`, by default the model's.

    With `skim`, the weights that a file embeds stay there, as if they were external.
    """
    spans: _embedded.Spans = {}
    if isinstance(model, onnx.ModelProto):
        source = Source(model, None, folder)
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        try:
            if skim and path.is_file():
                proto, spans = _embedded.skim(path)
            else:
                proto = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            raise ValueError(f"{path} is truncated or is not an ONNX model") from None
        source = Source(proto, path, folder or path.absolute().parent)
    else:
        raise TypeError(f"model must be a ModelProto or a path, got {type(model).__name__}")
    if source.folder is not None:
        _find_data(source, source.folder)
    for index, (offset, length) in spans.items():
        source.embedded = source.embedded or os.path.realpath(path)
        tensor = source.proto.graph.initializer[index]
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            relocate(tensor, location=source.embedded, offset=offset, length=length)
    return source


def _find_data(source: Source, folder: Path) -> None:
    name = source.path or "the model"
    # ONNX Runtime's rule. In a model hub's cache, the model and its data link to one other folder.
    allowed = [folder.resolve(), *([source.path.resolve().parent] if source.path else [])]
    for tensor in external_tensors(source.proto):
        place = location(tensor)
        if place not in source.data:
            file = Path(os.path.realpath(folder / place))
            if os.path.isabs(place) or not any(map(file.is_relative_to, allowed)):
                raise ValueError(f"{name} refers to {place!r}, which is outside its folder")
            if not file.is_file():
                raise ValueError(f"{name} needs the data file {folder / place}, which is missing")
            source.data[place] = file
        try:
            stored = source.open(tensor)
            if stored.length not in (None, 0, stored.nbytes):
                raise ValueError("its length does not fit its shape")
        except (TypeError, ValueError, ir.serde.SerdeError):
            raise ValueError(
                f"{name} describes its external tensor {tensor.name!r} wrongly"
            ) from None
        needed, size = (stored.offset or 0) + stored.nbytes, source.data[place].stat().st_size
        if size < needed:
            raise ValueError(
                f"{folder / place} is truncated: it needs {needed} bytes, and has {size}"
            )
