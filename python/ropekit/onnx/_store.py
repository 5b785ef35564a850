"""Rewrites a model into a file for ONNX Runtime to open, in this process or as another one."""

import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

import onnx

from ropekit.onnx import _embedded, _files, _protos, _rewrite


def write_fused(
    file: BinaryIO,
    model: onnx.ModelProto | str | os.PathLike[str],
    folder: str,
    claim: str,
    device: str,
) -> str | None:
    """Returns the folder of the external data, if any. Writes nothing if nothing was fused."""
    source = _files.load(model, Path(folder).absolute() if folder else None, skim=True)
    result = _rewrite.rewrite(source, claim, device)
    if result.model is None or not result.report.fused:
        return None
    weights = _embedded.take_weights(result.model, source.embedded)
    proto = result.to_proto()
    gathered = _gather_data(proto, source)
    file.write(proto.SerializeToString())
    for tensor in weights:
        _embedded.write_weight(tensor, file)
    return gathered


def main() -> None:
    """Reads a file descriptor and the other arguments of `write_fused`, and prints its result."""
    descriptor, *arguments = json.load(sys.stdin)
    with open(descriptor, "wb") as file:
        print(json.dumps(write_fused(file, *arguments)))


def _gather_data(proto: onnx.ModelProto, source: _files.Source) -> str | None:
    """A folder that really holds all of the external data, to which `proto` is made to refer."""
    if not source.data or source.folder is None:
        return None
    if all(file.is_relative_to(source.folder.resolve()) for file in source.data.values()):
        return str(source.folder)
    folder = os.path.commonpath([file.parent for file in source.data.values()])
    for tensor in _protos.external_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = os.path.relpath(source.data[entry.value], folder)
    return folder
