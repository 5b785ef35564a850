"""Writes a model and its weights completely or not at all, and loses no other file."""

import contextlib
import copy
import mmap
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ropekit.onnx._files import Source
from ropekit.onnx._protos import external_tensors, location, relocate

# Smaller tensors go into the model: ONNX Runtime cannot infer shapes from external ones.
_EXTERNAL_BYTES = 1024
_PAGE = 4096  # ONNX Runtime maps weights into memory, and its kernels want them aligned
_FIRST_BYTE = b"\x08"  # of a model: the tag of ir_version


def save(proto: onnx.ModelProto, source: Source, output: Path) -> onnx.ModelProto:
    """Writes `proto` to `output`, and copies the weights that it has in `source` to `output`.data.

    A symlink stays, and the file that it names is replaced. Returns what was written.
    """
    if proto is source.proto:
        proto = copy.deepcopy(proto)
    tensors = []
    for tensor in external_tensors(proto):
        if not source.data:
            raise ValueError("a model with external data must be given as a path to be written")
        if source.open(tensor).nbytes < _EXTERNAL_BYTES:
            source.inline(tensor)
        else:
            tensors.append(tensor)
    target = Path(os.path.realpath(output))
    # A location counts from the name by which the model is opened, so both folders need one.
    data, alias = (folder / f"{output.name}.data" for folder in (target.parent, output.parent))
    if not target.parent.is_dir():
        raise ValueError(f"the output's folder {target.parent} does not exist")
    _require_replaceable(output, source)
    for file in (alias, data) if tensors else ():
        _require_replaceable(file, source)
        _require_own_data(file, data, target)

    with (
        _unwinding_on_termination(),
        tempfile.TemporaryDirectory(prefix=".ropekit-", dir=target.parent) as staging,
    ):
        new_model, new_data, old_data = (Path(staging, name) for name in ("model", "data", "old"))
        if tensors:
            with (
                _draft(new_data, data if data.exists() else target) as draft,
                draft.open("wb") as f,
            ):
                _copy_weights(tensors, source, f, data.name)
        with _draft(new_model, target) as draft:
            draft.write_bytes(proto.SerializeToString())
        if not tensors:
            new_model.replace(target)
            return proto
        # Should the process die here, a model may lack its weights, but never has another's.
        try:
            if data.exists():
                data.replace(old_data)
            new_model.replace(target)
        finally:
            weights = old_data if new_model.exists() else new_data
            if weights.exists():
                weights.replace(data)
        if not alias.exists():
            alias.symlink_to(os.path.relpath(data, alias.parent.resolve()))
    return proto


def _require_replaceable(file: Path, source: Source) -> None:
    try:
        file.stat()
    except FileNotFoundError:
        return
    if not file.is_file():
        raise ValueError(f"the output must be a file, got the folder, pipe or device {file}")
    if any(map(file.samefile, filter(None, [source.path, *source.data.values()]))):
        raise ValueError(f"the output must not be one of the input's files, got {file}")
    if not os.access(file, os.W_OK):
        raise ValueError(f"the output must not be read-only, got {file}")


def _require_own_data(file: Path, data: Path, target: Path) -> None:
    """`file` is absent, or is `data` and holds the weights of `target` and of no other model."""
    if not os.path.lexists(file):
        return
    advice = "remove it, or choose another output"
    if Path(os.path.realpath(file)) != data or not _refers_to(target, data):
        raise ValueError(f"{file} exists and does not belong to the output: {advice}")
    for other in file.parent.iterdir():
        if Path(os.path.realpath(other)) != target and _refers_to(other, data):
            raise ValueError(f"{file} holds the weights of {other} too: {advice}")


def _refers_to(model: Path, data: Path) -> bool:
    if not (os.access(model, os.R_OK) and model.is_file()):
        return False
    with model.open("rb") as file:
        if file.read(1) != _FIRST_BYTE or model.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if contents.find(os.fsencode(data.name)) < 0:
                return False
    try:
        proto = onnx.load(model, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    places = set(map(location, external_tensors(proto)))
    return any(Path(os.path.realpath(model.parent / place)) == data for place in places)


def _copy_weights(
    tensors: list[onnx.TensorProto], source: Source, file: BinaryIO, name: str
) -> None:
    offsets: dict[tuple[str, int, int], int] = {}  # tied weights stay tied
    for tensor in tensors:
        stored = source.open(tensor)
        key = stored.path, stored.offset or 0, stored.nbytes
        if key not in offsets:
            offsets[key] = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
            stored.tofile(file)
        relocate(tensor, location=name, offset=offsets[key], length=stored.nbytes)


@contextlib.contextmanager
def _draft(path: Path, like: Path) -> Iterator[Path]:
    """Where to write a file that ends up at `path`, with the permissions of `like` if it exists.

    Until then it has no name where the file system allows, so that nothing outlives a kill.
    """
    try:
        handle = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        handle = os.open(path, os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        draft = Path(f"/proc/self/fd/{handle}")
        yield draft
        os.fsync(handle)
        if not path.exists():
            os.link(draft, path, src_dir_fd=handle)  # only with a dir_fd is the link followed
    finally:
        os.close(handle)
    if like.exists():
        old = like.stat()
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # not everyone may give a file away
                os.chown(path, *owner)
        shutil.copystat(like, path)
        path.touch()


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Lets the body clean up before a signal that would end the process at once does so."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not interrupt the cleaning
            raise SystemExit(128 + number)

    numbers = []
    if threading.current_thread() is threading.main_thread():
        fatal = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        numbers = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
