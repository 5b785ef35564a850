"""`rms_norm` in bf16 beside other libraries and a copy of the same bytes, into new outputs."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.compare import OURS, Contender, compare, make_parser, ropekit
from benchmarks.peers import compile_once
from benchmarks.workloads import EPS, Hidden, HiddenBuffers

TOKENS = (1, 32, 256, 2048, 16_384)


def _norm(x: Tensor, weight: Tensor, residual: Tensor | None) -> Any:
    total = x if residual is None else x + residual
    result = torch.nn.functional.rms_norm(total, weight.shape, weight, EPS)
    return result if residual is None else (result, total)


def eager(buffers: HiddenBuffers) -> harness.Call:
    return partial(_norm, buffers.x, buffers.weight, buffers.residual)


def compiled(buffers: HiddenBuffers) -> harness.Call:
    return partial(compile_once(_norm), buffers.x, buffers.weight, buffers.residual)


def flashinfer(buffers: HiddenBuffers) -> harness.Call:
    """With a residual it works only in place."""
    import flashinfer

    def add_and_normalise() -> tuple[Tensor, Tensor]:
        flashinfer.fused_add_rmsnorm(buffers.x, buffers.residual, buffers.weight, EPS)
        return buffers.x, buffers.residual

    if buffers.residual is None:
        return partial(flashinfer.rmsnorm, buffers.x, buffers.weight, EPS)
    return add_and_normalise


CONTENDERS: dict[str, Contender] = {
    OURS: ropekit,
    "F.rms_norm": eager,
    "torch.compile": compiled,
    "FlashInfer": flashinfer,
}


def main() -> None:
    parser = make_parser(__doc__, TOKENS)
    parser.add_argument("--widths", type=int, nargs="+", default=[4096])
    parser.add_argument("--residual", action="store_true", help="add a residual first")
    options = parser.parse_args()
    print(harness.describe(options.device))
    for width in options.widths:
        title = f"{'Residual add + norm' if options.residual else 'Norm'} of rows of {width:,}"
        compare(title, Hidden(width, residual=options.residual), CONTENDERS, options)


if __name__ == "__main__":
    main()
