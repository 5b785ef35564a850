"""The work that goes through every interface."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

import torch

from benchmarks.workloads import Hidden, Layer, Projected
from benchmarks.workloads.layer import Serving

Workload: TypeAlias = Layer | Hidden | Projected

E4M3 = torch.float8_e4m3fn
NEW: dict[str, Any] = {"inplace": False}
LATENT: dict[str, Any] = {"k_width": 576, "rotated": 64, "offset": -64, "layout": "dense"}

CASES: dict[str, Workload] = {
    "append, in place": Layer(),
    "rotate, in place": Layer(cache=None, norm=None),
    "rotate": Layer(cache=None, norm=None, layout="dense", **NEW),
    "rope": Layer(cache=None, layout="dense", **NEW),
    "rms_norm": Hidden(),
    "rms_norm, residual": Hidden(residual=True),
    # No kernel is tuned for the shapes from here on.
    "rms_norm, fp32 residual": Hidden(2560, torch.float16, residual=True, fp32_residual=True),
    "rms_norm, gate last": Hidden(192, heads=30, gate="last"),
    "rms_norm, gate first, groups": Hidden(10_240, gate="first", group_size=1280),
    "append, vLLM's fp8 cache": Layer(
        40, 10, norm=None, serving=Serving("side_by_side", E4M3, as_bytes=True, padding="no_slot")
    ),
    "append, SGLang's flat cache": Layer(
        16, 2, 256, rotated=64, serving=Serving("flat", padding="slot")
    ),
    "append, fp16 cache from fp32": Layer(
        32, 32, 96, norm=None, dtype=torch.float32, serving=Serving(stored=torch.float16)
    ),
    "append, no table": Layer(16, 4, norm=None, serving=Serving(table=False)),
    "append, no v": Layer(16, 1, 192, norm=None, serving=Serving(v=False), **LATENT),
    "append, fp8 q": Layer(40, 8, serving=Serving(stored=E4M3, fp8_q=True), **NEW),
    "project_append": Projected(960, 1600, Layer(15, 5, 64, norm=None)),
    "project, gate": Projected(960, 2560, "gate"),
    "project, residual": Projected(2560, 960, "residual"),
}


def on(device: str, workload: Workload) -> Workload:
    """NumPy and CuPy have no bf16, so a case of that dtype gets the device's usual one."""
    usual = torch.float32 if device == "cpu" else torch.float16
    return replace(workload, dtype=usual) if workload.dtype == torch.bfloat16 else workload
