"""The cases of the sweep: each changes one thing, or a few, in a usual layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from benchmarks.workloads import Hidden, Layer
from benchmarks.workloads.layer import Serving

APPEND = Layer()
ROPE = Layer(cache=None)
ROTATE = Layer(cache=None, norm=None)
TRAILING: dict[str, Any] = {"width": 192, "rotated": 64, "offset": -64}
LATENT: dict[str, Any] = TRAILING | {"heads": 128, "kv_heads": 1, "k_width": 64, "layout": "dense"}
AS_TRANSFORMERS: dict[str, Any] = {"rounding": "stepwise", "positions": "rows", "layout": "dense"}
ACROSS, UNIT_OFFSET = {"across_heads": True}, {"unit_offset": True}
DIFFUSION: dict[str, Any] = {"pairing": "interleaved", "table_dtype": torch.float32}
VISION: dict[str, Any] = {"heads": 16, "kv_heads": 16, "width": 72, "positions": "rows"}
VISION |= {"table_dtype": torch.float32, "inplace": False}

APPEND_CHANGES: dict[str, dict[str, Any]] = {
    "28 + 4 heads": {"heads": 28, "kv_heads": 4},
    "9 + 3 heads of 64": {"heads": 9, "kv_heads": 3, "width": 64},
    "71 + 1 heads of 64": {"heads": 71, "kv_heads": 1, "width": 64},
    "4 + 1 heads": {"heads": 4, "kv_heads": 1},
    **{f"width {width}": {"width": width} for width in (64, 72, 80, 96, 160, 256, 512)},
    "64 of 128 rotated": {"rotated": 64},
    "32 of 80 rotated": {"width": 80, "rotated": 32},
    "gated, 64 of 256 rotated": {"width": 256, "rotated": 64, "layout": "gated"},
    "last 64 of 192 rotated": TRAILING,
    "interleaved": {"pairing": "interleaved"},
    "interleaved to half": {"pairing": "interleaved_to_half"},
    "stepwise": {"rounding": "stepwise"},
    "stepwise, round before weight": {
        "rounding": "stepwise",
        "norm": {"round_before_weight": True},
    },
    "divide": {"norm": {"divide": True}},
    "unit offset": {"norm": UNIT_OFFSET},
    "norm after rotation": {"norm": {"after_rotation": True}},
    "norm across heads": {"norm": ACROSS},
    "norm on v": {"v_norm": True},
    "no norm": {"norm": None},
    "latent attention": LATENT
    | {"v_width": 512, "norm": None, "v_norm": True, "pairing": "interleaved_to_half"},
    "multi-axis positions": {"positions": "multi_axis"},
    "packed positions": {"positions": "packed"},
    "start position": {"positions": "starts"},
    "scattered positions and slots": {"positions": "scattered", "scattered_slots": True},
    "head-major inputs": {"layout": "head_major"},
    "head-major cache": {"cache": "head_major"},
    "dense cache": {"cache": "dense"},
    "fp8 cache": {"fp8": True},
    "fp32 table": {"table_dtype": torch.float32},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "new q": {"inplace": False},
    "unaligned": {"layout": "unaligned"},
    "unaligned width 100": {"width": 100},
    "width 120 (H2O-Danube3)": {"width": 120},
    "norm across 40 + 8 heads (OLMo 2 32B)": {"heads": 40, "norm": ACROSS},
    "batch of 64, dense cache": {"batch": 64, "positions": "scattered", "cache": "dense"},
}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SERVING_CHANGES: dict[str, dict[str, Any]] = {
    "k and v side by side": {"serving": Serving("side_by_side")},
    "side by side, fp8 as uint8": {"serving": Serving("side_by_side", E4M3, as_bytes=True)},
    "e5m2": {"serving": Serving(stored=E5M2)},
    "fewer slots than tokens": {"serving": Serving(padding="no_slot")},
    "flat, with a padding slot": {"serving": Serving("flat", padding="slot")},
    "fp16 cache from fp32": {"dtype": torch.float32, "serving": Serving(stored=torch.float16)},
    "bf16 cache from fp32": {"dtype": torch.float32, "serving": Serving(stored=torch.bfloat16)},
    "no table": {"serving": Serving(table=False)},
    "no table or norm": {"norm": None, "serving": Serving(table=False)},
    "no v": {"serving": Serving(v=False)},
    "no v, latent attention": LATENT | {"k_width": 576, "norm": None, "serving": Serving(v=False)},
    "fp8 q": {"inplace": False, "serving": Serving(stored=E4M3, fp8_q=True)},
    "fp8 q, no norm": {"inplace": False, "norm": None, "serving": Serving(stored=E4M3, fp8_q=True)},
    "numbers": {"positions": "starts", "serving": Serving(stored=E4M3, numbers=True)},
    "dense cache above the batch": {"batch": 8, "cache": "dense", "serving": Serving("spare_rows")},
}
ROPE_CHANGES: dict[str, dict[str, Any]] = {
    "as transformers": AS_TRANSFORMERS | {"inplace": False},
    "interleaved, width 96, fp32 table (Lumina 2)": DIFFUSION | {"heads": 24, "width": 96},
    "backward": {"backward": True},
    "backward as transformers": AS_TRANSFORMERS | {"backward": True},
    "backward, width 64": {"backward": True, "width": 64},
    "backward, width 72": {"backward": True, "width": 72},
    "backward, 64 of 256 rotated": {"backward": True, "width": 256, "rotated": 64},
    "backward, width 512": {"backward": True, "width": 512},
    "backward across heads": {"backward": True, "norm": ACROSS},
    "backward, fp32": {"backward": True, "dtype": torch.float32},
}
ROTATE_CHANGES: dict[str, dict[str, Any]] = {
    **{f"width {width}": {"width": width} for width in (64, 72, 80)},
    "64 of 128": {"rotated": 64},
    "64 of 128, new outputs": {"rotated": 64, "inplace": False},
    "latent attention": LATENT | {"pairing": "interleaved_to_half"},
    "interleaved": {"pairing": "interleaved"},
    "head-major": {"layout": "head_major", "inplace": False},
    "batch of 8, head-major": {"batch": 8, "layout": "head_major", "inplace": False},
    "vision, 16 + 16 heads of 72": VISION,
    "unaligned": {"layout": "unaligned"},
    "fp32": {"dtype": torch.float32},
    "backward": {"backward": True},
    "backward, width 72": {"backward": True, "width": 72},
}
HIDDEN_CHANGES: dict[str, dict[str, Any]] = {
    "residual": {"residual": True},
    "divide": {"norm": {"divide": True}},
    "round before weight": {"norm": {"round_before_weight": True}},
    "fp32": {"dtype": torch.float32},
    "unaligned": {"unaligned": True},
    "backward": {"backward": True},
    "backward with residual": {"backward": True, "residual": True},
}
BACKWARD_WIDTHS = (128, 1024, 1152, 12_288, 16_384)
GATED = {
    "last, 32 heads of 128 (Qwen3-Next)": Hidden(128, heads=32, gate="last"),
    "first, 5120 (Mamba-2 2.7B)": Hidden(5120, gate="first"),
    "first, 8 groups of 1024 (Nemotron-H 8B)": Hidden(8192, gate="first", group_size=1024),
}
# A layer's first numbers are its query heads, its key/value heads and their width.
MODELS: dict[str, Layer | Hidden] = {
    "Qwen3-235B-A22B, append": Layer(64, 4),
    "Gemma 3 1B, append": Layer(4, 1, 256, norm=UNIT_OFFSET),
    "Gemma 3 27B, append": Layer(32, 16, norm=UNIT_OFFSET),
    "GLM-4.5, append": Layer(96, 8, rotated=64),
    "MiniMax-M2, append": Layer(48, 8, rotated=64, norm=ACROSS),
    "gpt-oss, append": Layer(64, 8, 64, norm=None),
    "Phi-4-mini, append": Layer(24, 8, rotated=96, norm=None),
    "MiMo-V2-Flash, append": Layer(64, 4, 192, v_width=128, rotated=64, norm=None),
    "Pythia 2.8B, append": Layer(32, 32, 80, rotated=20, norm=None, dtype=torch.float16),
    "GPT-J, append": Layer(16, 16, 256, rotated=64, norm=None, pairing="interleaved"),
    "Qwen2.5-VL vision, rotate": replace(replace(ROTATE, **VISION), width=80),
    "Wan 2.1 14B, rope": Layer(40, 40, norm=ACROSS, cache=None, layout="dense", **DIFFUSION),
    "OLMo 2 13B, rope backward": Layer(40, 40, norm=ACROSS, cache=None, backward=True),
    "gpt-oss, rms_norm with residual": Hidden(2880, residual=True),
    "Qwen2.5-7B, rms_norm backward": Hidden(3584, backward=True),
}


def _family(name: str, base: Any, changes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: base} | {f"{name}, {key}": replace(base, **changes[key]) for key in changes}


# The peers are not written for these.
SERVING: dict[str, Layer | Hidden] = {
    **{f"serving, {key}": replace(APPEND, **change) for key, change in SERVING_CHANGES.items()},
    **{
        f"serving, fp32 residual {w}": Hidden(w, residual=True, fp32_residual=True)
        for w in (768, 4096)
    },
}
WORKLOADS: dict[str, Layer | Hidden] = {
    **_family("append", APPEND, APPEND_CHANGES),
    **SERVING,
    **_family("rope", ROPE, ROPE_CHANGES),
    **_family("rotate", ROTATE, ROTATE_CHANGES),
    **_family("rms_norm 4096", Hidden(), HIDDEN_CHANGES),
    **{f"rms_norm {w}": Hidden(w) for w in (128, 576, 1024, 1152, 2560, 7168, 16_384, 40_000)},
    **{f"rms_norm {w}, backward": Hidden(w, backward=True) for w in BACKWARD_WIDTHS},
    **{f"gated {name}": case for name, case in GATED.items()},
    **{f"gated {name}, backward": replace(case, backward=True) for name, case in GATED.items()},
    **{f"model {name}": workload for name, workload in MODELS.items()},
}
