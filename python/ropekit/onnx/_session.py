"""Opens a rewritten model, so that the caller's options lead no other session astray."""

import contextlib
import ctypes
import gc
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import onnxruntime

from ropekit import _native
from ropekit.onnx import _arguments, library_path

if TYPE_CHECKING:
    from ropekit.onnx import Source

# Where a model that is opened from memory has its external data. It also overrides the folder of
# a model that is opened by its path.
_FOLDER = "session.model_external_initializers_file_folder_path"
_REGISTERED = "ropekit.registered"  # src/onnxruntime/library.cc

# A session keeps the bytes that it was opened from, so a larger model is opened from a file.
_KEPT_BYTES = 1 << 22
_TRIM_SECONDS = 0.05
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from ropekit.onnx._store import main; main()"

# SessionOptions cannot be copied with its custom operators, so the caller's own are borrowed.
_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


Stored = tuple[bytes | Path, str | None]  # a model, and the folder of its external data
Store = Callable[[contextlib.ExitStack], Stored]  # which lasts until the stack is closed


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Has a folder in the options, and a temporary file, only while ONNX Runtime reads them."""

    def __init__(self, store: Store, options: Any, providers: list[Any]) -> None:
        self._borrowed = options
        with contextlib.ExitStack() as stack:
            model, self._folder = store(stack)
            self._store = store if isinstance(model, Path) else None
            if options is None:
                options = onnxruntime.SessionOptions()
                _set(options, _FOLDER, self._folder or "")
            options.register_custom_ops_library(library_path())
            with self._folder_set(), _returning_freed_memory():
                super().__init__(model, options, providers=providers)

    def set_providers(self, *arguments: Any, **keywords: Any) -> None:
        with contextlib.ExitStack() as stack:  # the model is opened again
            if self._store is not None:
                model, self._folder = self._store(stack)
                self._model_path = str(model) if isinstance(model, Path) else None
                self._model_bytes = None if isinstance(model, Path) else model
            with self._folder_set(), _returning_freed_memory():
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
    model: "Source",
    device: str,
    claim: str,
    options: Any,
    provider_options: Mapping[str, Any] | None,
) -> Session:
    kind, index = _arguments.parse_device(device)
    _arguments.check_claim(claim)
    provider = f"{kind.upper()}ExecutionProvider"
    settings = dict(provider_options or {})
    if kind == "cuda":
        if not _native.built_with_cuda():
            raise ValueError(f"device {device!r} needs a CUDA build; this ropekit is CPU-only")
        if provider not in onnxruntime.get_available_providers():
            raise ValueError(f"device {device!r} needs the package onnxruntime-gpu")
        if index is not None:
            settings["device_id"] = index

    def start(store: Store) -> Session:
        opened = Session(store, options, [(provider, settings)])
        if provider not in opened.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start {provider}; its log says why")
        return opened

    def original(_: contextlib.ExitStack) -> Stored:
        if isinstance(model, str | os.PathLike):
            return Path(model), None
        return model.SerializeToString(), None

    def rewritten(stack: contextlib.ExitStack) -> Stored:
        with _borrowing(options):
            given = _get(options, _FOLDER)
        stored, folder = _store_fused(stack, model, given, claim, kind)
        return (stored, folder) if stored else original(stack)

    try:
        return start(rewritten)
    except (OSError, TypeError, MemoryError):
        raise
    except Exception as error:
        # ONNX Runtime may know better: the options can hold the weights, for one.
        try:
            opened = start(original)
        except Exception:
            raise error from None
        warnings.warn(f"ropekit left the model unfused: {error}", RuntimeWarning, stacklevel=3)
        return opened


@contextlib.contextmanager
def _returning_freed_memory() -> Iterator[None]:
    """Packing the weights leaves holes, up to half of their size, which glibc would keep."""
    trim, opened = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0), threading.Event()

    def repeat() -> None:
        while not opened.wait(_TRIM_SECONDS):
            trim(0)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        opened.set()
        trim(0)


def _store_fused(stack: contextlib.ExitStack, model: "Source", *arguments: str) -> Stored:
    """Empty if nothing was fused. The arguments are those of `write_fused`."""
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:  # no room, for one
            file = attempt.enter_context(tempfile.TemporaryFile())
            try:
                folder = _write_in_child(file, os.fspath(model), *arguments)
            except (OSError, ValueError, subprocess.CalledProcessError):
                folder = _write_here(file, model, *arguments)  # which raises the real error
            # Given a path, ONNX Runtime 1.26 wants external data beside it, whatever _FOLDER is.
            if folder or file.seek(0, os.SEEK_END) <= _KEPT_BYTES:
                file.seek(0)
                return file.read(), folder
            stack.push(attempt.pop_all())
            return Path(f"/proc/self/fd/{file.fileno()}"), folder
    folder = _write_here(memory := io.BytesIO(), model, *arguments)
    return memory.getvalue(), folder


def _write_in_child(file: BinaryIO, *arguments: str) -> str | None:
    """Keeps the rewriter's modules, which take 100 MB for good, out of a process that serves."""
    if "onnx_ir" in sys.modules or not Path(sys.executable or "").name.startswith("python"):
        raise ValueError("they are here already, or this program embeds its interpreter")
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, *map(str, sys.path)],
        input=json.dumps([file.fileno(), *arguments]).encode(),
        capture_output=True,
        pass_fds=[file.fileno()],
        check=True,
    )
    folder: str | None = json.loads(child.stdout)
    return folder


def _write_here(file: BinaryIO, model: "Source", *arguments: str) -> str | None:
    from ropekit.onnx import _store

    file.truncate(file.seek(0))
    folder = _store.write_fused(file, model, *arguments)
    file.flush()
    gc.collect()  # a graph is full of cycles, and ONNX Runtime is about to need the memory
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
