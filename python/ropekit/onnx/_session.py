"""Opens a rewritten model, so that the caller's options lead no other session astray."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from ropekit import _native
from ropekit.onnx import _files, _protos, _rewrite, library_path

# Where a model that is opened from memory has its external data. It also overrides the folder of
# a model that is opened by its path.
_FOLDER = "session.model_external_initializers_file_folder_path"
_REGISTERED = "ropekit.registered"  # src/onnxruntime/library.cc

# SessionOptions cannot be copied with its custom operators, so the caller's own are borrowed.
_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Has `folder` in the options only while ONNX Runtime reads them."""

    def __init__(
        self, model: bytes | Path, options: Any, folder: str | None, providers: list[Any]
    ) -> None:
        self._borrowed, self._folder = options, folder
        if options is None:
            options = onnxruntime.SessionOptions()
            _set(options, _FOLDER, folder or "")
        options.register_custom_ops_library(library_path())
        with self._folder_set():
            super().__init__(model, options, providers=providers)

    def set_providers(self, *arguments: Any, **keywords: Any) -> None:
        with self._folder_set():  # the model is opened again
            super().set_providers(*arguments, **keywords)

    def get_session_options(self) -> Any:
        """ONNX Runtime's copy has the entries, but not the library that one of them promises."""
        options = super().get_session_options()
        _set(options, _REGISTERED, "")
        if self._folder is not None:
            _set(options, _FOLDER, _get(self._borrowed, _FOLDER))
        return options

    @contextlib.contextmanager
    def _folder_set(self) -> Iterator[None]:
        if self._borrowed is None:
            yield
            return
        with _borrowing(self._borrowed):
            before = _get(self._borrowed, _FOLDER)
            try:
                _set(self._borrowed, _FOLDER, self._folder or before)
                yield
            finally:
                _set(self._borrowed, _FOLDER, before)


def open_session(
    model: onnx.ModelProto | str | os.PathLike[str],
    device: str,
    claim: str,
    options: Any,
    provider_options: Mapping[str, Any] | None,
) -> Session:
    kind, index = _rewrite.parse_device(device)
    _rewrite.check_claim(claim)
    provider = f"{kind.upper()}ExecutionProvider"
    settings = dict(provider_options or {})
    if kind == "cuda":
        if not _native.built_with_cuda():
            raise ValueError(f"device {device!r} needs a CUDA build; this ropekit is CPU-only")
        if provider not in onnxruntime.get_available_providers():
            raise ValueError(f"device {device!r} needs the package onnxruntime-gpu")
        if index is not None:
            settings["device_id"] = index

    def start(stored: bytes | Path, folder: str | None = None) -> Session:
        opened = Session(stored, options, folder, [(provider, settings)])
        if provider not in opened.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start {provider}; its log says why")
        return opened

    def start_original() -> Session:
        return start(
            model.SerializeToString() if isinstance(model, onnx.ModelProto) else Path(model)
        )

    try:
        with _borrowing(options):
            given = _get(options, _FOLDER)
        source = _files.load(model, Path(given).absolute() if given else None)
        result = _rewrite.rewrite(source, claim, kind)
        if result.report.fused:
            proto = result.to_proto()
            folder = _gather_data(proto, source)
            return start(proto.SerializeToString(), folder)
    except (OSError, TypeError, MemoryError):
        raise
    except Exception as error:
        # ONNX Runtime may know better: the options can hold the weights, for one.
        try:
            opened = start_original()
        except Exception:
            raise error from None
        warnings.warn(f"ropekit left the model unfused: {error}", RuntimeWarning, stacklevel=3)
        return opened
    return start_original()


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


def _borrowing(options: Any) -> contextlib.AbstractContextManager[Any]:
    if options is None:
        return contextlib.nullcontext()
    return _locks.setdefault(options, threading.Lock())


def _get(options: Any, key: str) -> str:
    """An entry cannot be removed, but an empty one counts as absent."""
    if options is not None:
        with contextlib.suppress(RuntimeError):
            return str(options.get_session_config_entry(key))
    return ""


def _set(options: Any, key: str, value: str) -> None:
    if _get(options, key) != value:  # ONNX Runtime logs each entry that is overwritten
        options.add_session_config_entry(key, value)
