"""Runs ropekit inside stock ONNX Runtime. docs/onnxruntime.md is the manual."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ropekit import _native
from ropekit.onnx._report import Finding, Report

# The rest is imported on use: a stored model needs library_path(), and no onnx package.
if TYPE_CHECKING:
    import onnx
    import onnxruntime

    Source = onnx.ModelProto | str | os.PathLike[str]

Claim = Literal["faster", "all"]

__all__ = ["Finding", "Report", "explain", "library_path", "optimize", "session"]


def library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`."""
    return str(Path(_native.__file__).with_name("libropekit_onnxruntime.so"))


def optimize(
    model: Source,
    claim: Claim = "faster",
    *,
    device: str | None = None,
    output: str | os.PathLike[str] | None = None,
) -> onnx.ModelProto:
    """Returns a copy of `model` whose norms and rotations are ropekit nodes.

    With `output`, external weights are streamed to a file beside it, to which the result refers.
    Without, the result holds them if they fit in its 2 GB, and else refers to the input's files.

    Args:
        claim: "faster" takes what ropekit speeds up or stock cannot run; "all", all it supports.
        device: "cpu" or "cuda" if the result will run only there. None suits both.
        output: a file to write too, completely or not at all.
    """
    from ropekit.onnx import _files, _rewrite

    loaded = _files.load(model)
    _rewrite.rewrite(loaded.model, claim, device)
    return loaded.self_contained() if output is None else loaded.save(Path(output))


def explain(model: Source, claim: Claim = "faster", *, device: str | None = None) -> Report:
    """What `optimize` would fuse, what it would leave and why. Print it."""
    from ropekit.onnx import _files, _rewrite

    return _rewrite.rewrite(_files.load(model).model, claim, device)


def session(
    model: Source,
    device: str = "cpu",
    claim: Claim = "faster",
    *,
    options: onnxruntime.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
) -> onnxruntime.InferenceSession:
    """Optimizes `model` in memory and opens it with the library loaded.

    Args:
        device: "cpu", "cuda" or "cuda:N". A GPU that cannot be used is an error.
        options: gets the library registered in it.
        provider_options: for the device's provider, such as {"enable_cuda_graph": "1"}.
    """
    import onnxruntime

    from ropekit.onnx import _files, _rewrite

    kind, index = _rewrite.parse_device(device)
    provider = f"{kind.upper()}ExecutionProvider"
    settings = dict(provider_options or {})
    if kind == "cuda":
        if not _native.built_with_cuda():
            raise ValueError(f"device {device!r} needs a CUDA build; this ropekit is CPU-only")
        if provider not in onnxruntime.get_available_providers():
            raise ValueError(f"device {device!r} needs the package onnxruntime-gpu")
        if index is not None:
            settings["device_id"] = index

    loaded = _files.load(model)
    _rewrite.rewrite(loaded.model, claim, kind)
    rewritten = loaded.to_proto().SerializeToString()
    options = options or onnxruntime.SessionOptions()
    options.register_custom_ops_library(library_path())
    if isinstance(model, str | os.PathLike):
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            str(Path(model).absolute().parent),
        )
    opened = onnxruntime.InferenceSession(rewritten, options, providers=[(provider, settings)])
    if provider not in opened.get_providers():
        raise RuntimeError(f"ONNX Runtime could not start {provider}; its log says why")
    return opened
