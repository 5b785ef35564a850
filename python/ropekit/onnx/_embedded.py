"""Reads and writes a model around the weights that it embeds, without holding them in memory.

Protobuf can only parse and serialise a whole message, so this walks the wire format of the three
messages that lead to an initializer's bytes.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_LARGE = 1 << 14  # bytes

Spans = dict[int, tuple[int, int]]  # the offset and length of an initializer's data, by its index


def skim(path: Path) -> tuple[onnx.ModelProto, Spans]:
    """The model without the data of its large initializers. Raises DecodeError."""
    model, spans = onnx.ModelProto(), {}
    with path.open("rb") as file:

        def inside(end: int, wanted: int, message: Message, least: int = 0) -> Iterator[int]:
            """Merges fields into `message`, but stops in each `wanted` one and gives its end."""
            for start, number, size in _fields(file, end):
                stop = file.tell() + size
                if number == wanted and size >= max(least, 1):
                    yield stop
                else:
                    file.seek(start)
                    message.MergeFromString(file.read(stop - start))
                file.seek(stop)

        for graph_end in inside(os.fstat(file.fileno()).st_size, _GRAPH, model):
            for tensor_end in inside(graph_end, _INITIALIZER, model.graph):
                tensor = model.graph.initializer.add()
                for data_end in inside(tensor_end, _RAW_DATA, tensor, _LARGE):
                    spans[len(model.graph.initializer) - 1] = file.tell(), data_end - file.tell()
    return model, spans


def take_weights(model: ir.Model, location: str | None) -> list[ir.TensorProtocol]:
    """Removes the large initializers that are in memory, and those that lie in `location`."""
    taken = []
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            wanted = tensor.location == location
        else:
            wanted = isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.nbytes >= _LARGE
        if tensor is not None and wanted:
            taken.append(tensor)
            del model.graph.initializers[name]
    return taken


def write_weight(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    """Adds an initializer to the model in `file`: a message that comes twice is merged."""
    size = 0
    if isinstance(tensor, ir.ExternalTensor):
        size = tensor.length or 0
        proto = onnx.TensorProto(
            name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy()
        )
        head = proto.SerializeToString() + _header(_RAW_DATA, size)
    else:
        head = tensor.raw.SerializeToString()
    inner = _header(_INITIALIZER, len(head) + size)
    file.writelines([_header(_GRAPH, len(inner) + len(head) + size), inner, head])
    if isinstance(tensor, ir.ExternalTensor):
        ir.ExternalTensor(
            tensor.location, tensor.offset, size, ir.DataType.UINT8, shape=ir.Shape([size]), name=""
        ).tofile(file)


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's start, its number if it has a length, and how many of its bytes are unread."""
    while (start := file.tell()) < end:
        number, kind = divmod(_read_varint(file), 8)
        size = _read_varint(file) if kind in (_VARINT, _DELIMITED) else _FIXED_BYTES.get(kind, end)
        size = 0 if kind == _VARINT else size
        if file.tell() + size > end:
            raise DecodeError
        yield start, number if kind == _DELIMITED else 0, size


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError


def _header(number: int, size: int) -> bytes:
    digits = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number << 3 | _DELIMITED, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])
