"""The fused pass, and the rotation alone, beside other libraries and the floor.

bf16, 32 query and 8 key/value heads of 128 in one packed projection, rotated by halves, in place.
"""

from __future__ import annotations

from pathlib import Path

from benchmarks.common.report import Report
from benchmarks.common.timing import ERROR, FLOOR, OURS
from benchmarks.kernels.compare import by_library, compare, make_parser, print_tables
from benchmarks.workloads import Layer

TOKENS = (1, 32, 256, 2048, 16_384)
CASES = {
    "Norm + rotation + cache append": Layer(),
    "Rotation alone": Layer(norm=None, cache=None),
}


def plot(results: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    colours = {FLOOR: "black"}
    figure = Figure(figsize=(5 * len(results.times), 4), layout="constrained")
    panels = figure.subplots(1, len(results.times), sharey=True, squeeze=False)[0]
    for panel, (title, by_size) in zip(panels, results.times.items(), strict=True):
        labels = [size.split()[0] for size in by_size]
        tokens = [int(label.replace(",", "")) for label in labels]
        for name, row in by_library(by_size).items():
            if name == ERROR:
                continue
            colour = colours.setdefault(name, f"C{len(colours) - 1}")
            style, width = ":" if name == FLOOR else "o-", 2.5 if name == OURS else 1.2
            panel.loglog(tokens, row, style, label=name, color=colour, linewidth=width)
        panel.set(title=title, xlabel="tokens")
        panel.set_xticks(tokens, labels)
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        panel.tick_params(axis="x", which="minor", bottom=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds per call (lower is better)")
    panels[0].legend(frameon=False, fontsize="small", ncols=2)
    figure.suptitle(results.machine, fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=140)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show a run that --json kept")
    options = parser.parse_args()
    if options.load:
        results = Report.load(options.load)
        print_tables(results)
    else:
        results = compare(CASES, options)
    if options.plot and results.times:
        plot(results, options.plot)
        print(f"\nThe plot is in {options.plot}")
    results.exit()
