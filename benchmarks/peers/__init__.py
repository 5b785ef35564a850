"""The workloads as other libraries do them."""

from __future__ import annotations

import importlib.util
import sys
from functools import cache

from benchmarks.peers import flashinfer, liger, pytorch, sglang, vllm
from benchmarks.peers.serving import Contender

EAGER, COMPILED, COMBINED = "PyTorch eager", "torch.compile", "torch.compile, combo_kernels"
# A library with several ways has "LIBRARY: WAY" for the others, and a table shows its fastest.
PEERS: dict[str, Contender] = {
    EAGER: pytorch.eager,
    COMPILED: pytorch.compiled,
    COMBINED: pytorch.combined,
    "vLLM": vllm.general,
    "vLLM: one kernel": vllm.single_kernel,
    "SGLang": sglang.general,
    "SGLang: append apart": sglang.append_apart,
    "SGLang: no table": sglang.no_table,
    "FlashInfer": flashinfer.flashinfer,
    "Liger": liger.liger,
}
GPU_PACKAGES = {
    "vLLM": "vllm",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer",
    "Liger": "liger_kernel",
}


def library(peer: str) -> str:
    return peer.partition(":")[0]


@cache
def available(device: str) -> list[str]:
    """The peers that can run on `device` here."""
    missing = list(GPU_PACKAGES)
    if device == "cuda":
        missing = [name for name in missing if not importlib.util.find_spec(GPU_PACKAGES[name])]
        if missing:
            print(f"Not installed, and so left out: {', '.join(missing)}", file=sys.stderr)
    return [name for name in PEERS if library(name) not in missing]
