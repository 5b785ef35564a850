"""`rms_norm` in bf16 beside other libraries and a copy of the same bytes, into new outputs.

Eager PyTorch is `F.rms_norm`.
"""

from __future__ import annotations

from benchmarks.common import harness
from benchmarks.common.workloads import Hidden
from benchmarks.kernels.compare import compare, make_parser

TOKENS = (1, 32, 256, 2048, 16_384)


def main() -> None:
    parser = make_parser(__doc__, TOKENS)
    parser.add_argument("--widths", type=int, nargs="+", default=[4096])
    parser.add_argument("--residual", action="store_true", help="add a residual first")
    options = parser.parse_args()
    print(harness.describe(options.device))
    for width in options.widths:
        title = f"{'Residual add + norm' if options.residual else 'Norm'} of rows of {width:,}"
        compare(title, Hidden(width, residual=options.residual), options)


if __name__ == "__main__":
    main()
