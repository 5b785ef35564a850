"""`rms_norm` in bf16 beside other libraries and the floor. Eager PyTorch is `F.rms_norm`."""

from __future__ import annotations

from benchmarks.kernels.compare import compare, make_parser
from benchmarks.workloads import Hidden

TOKENS = (1, 32, 256, 2048, 16_384)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--widths", type=int, nargs="+", default=[4096])
    parser.add_argument(
        "--residual", action="store_true", help="add a residual first, in place as servers do"
    )
    options = parser.parse_args()
    added = options.residual
    title = "Residual add + norm" if added else "Norm"
    cases = {
        f"{title} of rows of {width:,}": Hidden(width, residual=added, inplace=added)
        for width in options.widths
    }
    compare(cases, options).exit()
