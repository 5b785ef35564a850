"""RMS norm, rotary position embedding and the KV-cache append in one exact pass."""

import importlib
import sys
from types import ModuleType

from ropekit._arguments import Cache, Norm, Positions
from ropekit._functions import check, rms_norm, rope, rope_append
from ropekit._native import (
    __version__,
    built_with_cuda,
    cpu_targets,
    set_cpu_target,
    set_num_threads,
)
from ropekit._projection import project, project_append
from ropekit._table import Table, axis_map, grid_ids

__all__ = [
    "Cache",
    "Norm",
    "Positions",
    "Table",
    "__version__",
    "axis_map",
    "built_with_cuda",
    "check",
    "cpu_targets",
    "grid_ids",
    "project",
    "project_append",
    "rms_norm",
    "rope",
    "rope_append",
    "set_cpu_target",
    "set_num_threads",
]

# An older torch, which lacks this, may be imported for other work. Only its tensors are refused.
if hasattr(getattr(sys.modules.get("torch"), "Tensor", None), "__dlpack_c_exchange_api__"):
    importlib.import_module("ropekit.torch")  # registers torch.ops.ropekit


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that NumPy alone is enough to import the package.
    if name in ("hf", "onnx", "ops"):
        return importlib.import_module(f"ropekit.{name}")
    raise AttributeError(f"module 'ropekit' has no attribute {name!r}")
