"""The fused pass, and the rotation alone, beside other libraries and a copy of the same bytes.

bf16, 32 query and 8 key/value heads of 128 in one packed projection, rotated by halves, in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.common import harness
from benchmarks.common.workloads import Layer
from benchmarks.kernels.compare import CONTENDERS, COPY, OURS, Times, compare, make_parser

TOKENS = (1, 32, 256, 2048, 16_384)
TASKS = {
    "pass": ("Norm + rotation + cache append", Layer()),
    "rotation": ("Rotation alone", Layer(norm=None, cache=None)),
}


def plot(results: Mapping[str, Times], tokens: Sequence[int], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    colours = {name: f"C{i}" for i, name in enumerate(CONTENDERS)} | {COPY: "black"}
    figure = Figure(figsize=(5 * len(results), 4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (title, times) in zip(panels, results.items(), strict=True):
        for name, row in times.items():
            style, width = ":" if name == COPY else "o-", 2.5 if name == OURS else 1.2
            panel.loglog(tokens, row, style, label=name, color=colours[name], linewidth=width)
        panel.set(title=title, xlabel="tokens")
        panel.set_xticks(tokens, [f"{count:,}" for count in tokens])
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        panel.tick_params(axis="x", which="minor", bottom=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds per call (lower is better)")
    panels[0].legend(frameon=False, fontsize="small", ncols=2)
    figure.suptitle(machine, fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=140)


def main() -> None:
    parser = make_parser(__doc__, TOKENS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--plot", type=Path, default=Path("build/fused.png"), metavar="FILE")
    options = parser.parse_args()
    machine = harness.describe(options.device)
    print(machine)
    tasks = (TASKS[name] for name in options.tasks)
    results = {title: compare(title, layer, options) for title, layer in tasks}
    plot(results, options.tokens, machine, options.plot)
    print(f"\nThe plot is in {options.plot}")


if __name__ == "__main__":
    main()
