"""Every option and many shapes, beside the floor and, if asked, the best peer."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator

from benchmarks.common import report, timing
from benchmarks.kernels.compare import Task, chosen_peers, collect, make_parser
from benchmarks.kernels.sweep_cases import WORKLOADS
from benchmarks.peers import COMPILED, EAGER
from benchmarks.workloads import Hidden, Layer

LARGE_MIB = {"cuda": 256, "cpu": 64}
TENFOLD = ("append", "append, width 80", "rope, backward", "rms_norm 4096")


def can_win(peer: str, workload: Layer | Hidden, tokens: int, device: str) -> bool:
    """Leaves out chains of many kernels, which `fused` shows to be far behind."""
    if device == "cpu":
        return peer != EAGER or tokens == 1
    if isinstance(workload, Hidden):
        return True
    return peer not in (EAGER, COMPILED) and not (peer == "Liger" and workload.cache)


def make_tasks(case: str, options: argparse.Namespace) -> Iterator[Task]:
    workload, setting = WORKLOADS[case], timing.setting(options)
    for size in options.sizes:
        if size == "tenfold" and case not in TENFOLD:
            continue
        if size in ("large", "tenfold"):
            mebibytes = LARGE_MIB[options.device] * (10 if size == "tenfold" else 1)
            batch = getattr(workload, "batch", 1)
            tokens = (mebibytes << 20) // workload.token_bytes // batch * batch
            label = f"{mebibytes:,} MiB"
        else:
            tokens, label = int(size), report.size_name(int(size))
        peers = [] if size == "tenfold" else chosen_peers(options)
        peers = [peer for peer in peers if can_win(peer, workload, tokens, options.device)]
        yield Task(case, label, workload, tokens, peers, setting)


def main() -> None:
    parser = make_parser(__doc__, with_peers=False)
    parser.add_argument(
        "--sizes",
        nargs="+",
        default=["1", "256", "large", "tenfold"],
        help="counts of tokens; large, which moves 256 MiB (64 on a CPU); tenfold, for a few cases",
    )
    options = parser.parse_args()
    cases = [case for case in WORKLOADS if re.search(options.only, case)]
    results = collect([task for case in cases for task in make_tasks(case, options)], options)
    results.print_ratios(with_peers=options.peers is not None)
    results.exit()
