"""Runs the benchmark that is named, or lists them."""

from __future__ import annotations

import importlib
import sys

# Each name's module, which has a `main`, and what it times.
BENCHMARKS = {
    "fused": ("kernels.fused", "the fused pass and the rotation alone, beside every peer"),
    "rms_norm": ("kernels.rms_norm", "the norm of a hidden state, beside every peer"),
    "project": ("kernels.project", "the projections, beside the product alone, on a GPU or CPU"),
    "sweep": ("kernels.sweep", "every option and many shapes"),
    "training": ("kernels.training", "norm and rotation, forward and backward"),
    "cpu": ("kernels.cpu", "the fused pass on one CPU thread, and on more"),
    "operators": ("operators.gpu", "the named operators on a GPU"),
    "operators_cpu": ("operators.cpu", "the named operators beside ONNX Runtime's kernels"),
    "interfaces": ("interfaces.wall_time", "a call through C, NumPy, torch and ONNX Runtime"),
    "onnx_operators": ("onnx.operators", "single nodes inside ONNX Runtime"),
    "onnx_models": ("onnx.models", "exported models inside ONNX Runtime"),
    "models": ("models.transformers", "whole transformers models, stock and patched"),
    "generate": ("models.generate", "decoding, beside transformers' compiled cache and vLLM"),
    "diffusion": ("models.diffusion", "diffusers' Flux and Wan, stock and patched"),
    "diff": ("common.report", "nothing: it compares two runs that were kept with --json"),
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if name in BENCHMARKS:
        importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}").main()
        return
    print("usage: python -m benchmarks NAME [--help]\n")
    for each, (_, summary) in BENCHMARKS.items():
        print(f"  {each:<16}{summary}")
    if name not in (None, "-h", "--help"):
        sys.exit(f"\nThere is no benchmark named {name!r}.")


if __name__ == "__main__":
    main()
