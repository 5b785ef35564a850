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
    from ropekit.onnx import _files, _output, _rewrite

    source = _files.load(model)
    proto = _rewrite.rewrite(source, claim, device).to_proto()
    if output is None:
        return source.self_contained(proto)
    return _output.save(proto, source, Path(output))


def explain(model: Source, claim: Claim = "faster", *, device: str | None = None) -> Report:
    """What `optimize` would fuse, what it would leave and why. Print it."""
    from ropekit.onnx import _files, _rewrite

    return _rewrite.rewrite(_files.load(model, skim=True), claim, device).report


def session(
    model: Source,
    device: str = "cpu",
    claim: Claim = "faster",
    *,
    options: onnxruntime.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
) -> onnxruntime.InferenceSession:
    """Optimizes `model` and opens it with the library loaded.

    Args:
        device: "cpu", "cuda" or "cuda:N". A GPU that cannot be used is an error.
        options: gets the library registered in it, and is otherwise left as it was.
        provider_options: for the device's provider, such as {"enable_cuda_graph": "1"}.
    """
    from ropekit.onnx import _session

    return _session.open_session(model, device, claim, options, provider_options)
