"""The `ropekit` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import platform
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import ropekit as rk
from ropekit import _demo

ONNX_COMMANDS = {
    "optimize": "fuse the norms and rotations of an ONNX model",
    "explain": "list what optimize would fuse in an ONNX model, and what it would leave",
}
RELATED = ("numpy", "torch", "transformers", "onnx", "onnxruntime", "onnxruntime-gpu")


def _info() -> None:
    best, *others = rk.cpu_targets()
    gpu, reason = _demo.find_gpu()
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    lines = {
        "ropekit": f"{rk.__version__} in {Path(rk.__file__).parent}",
        "build": "CPU and CUDA" if rk.built_with_cuda() else "CPU only",
        "CPU": f"{platform.machine()}, {best}" + (f" (also {', '.join(others)})" if others else ""),
        "GPU": gpu or f"none: {reason}",
        "Python": platform.python_version(),
        **{name: installed[name] for name in RELATED if name in installed},
    }
    for name, value in lines.items():
        print(f"{name:<16}{value}")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ropekit", description=rk.__doc__)
    parser.add_argument("--version", action="version", version=rk.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the build, the instruction set and the GPU")
    commands.add_parser("demo", help="check and time the fused pass on a Qwen3-shaped layer")
    bench = commands.add_parser(
        "bench",
        help="check and time the fused pass on a layer of your choice",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    shape = _demo.Shape()
    bench.add_argument(
        "--tokens",
        type=_count,
        nargs="+",
        default=argparse.SUPPRESS,
        help="tokens in a call (default: 1 32 256 2048, or with --hidden 1 4 16)",
    )
    bench.add_argument(
        "--hidden", type=_count, help="time project_append, from a hidden state of this size"
    )
    bench.add_argument("--q-heads", type=_count, default=shape.q_heads, help="query heads")
    bench.add_argument("--kv-heads", type=_count, default=shape.kv_heads, help="key heads")
    bench.add_argument("--width", type=_count, default=shape.width, help="channels in a head")
    bench.add_argument("--device", choices=["all", "cpu", "cuda"], default="all", help="where")
    generate = commands.add_parser("generate", help="time a model's generate, stock and patched")
    generate.add_argument(
        "model", nargs="?", help="a name on the Hub or a folder (default: a random Qwen3-0.6B)"
    )
    generate.add_argument(
        "--prompt", default="The history of the bicycle begins", help="the text to continue"
    )
    generate.add_argument("--tokens", type=_count, default=64, help="new tokens (default: 64)")
    for name, summary in ONNX_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


@contextlib.contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}: run `pip install 'ropekit[{extra}]'`") from error


def _run(argv: Sequence[str]) -> int:
    if argv and argv[0] in ONNX_COMMANDS:
        with _needing("onnx"):
            return int(importlib.import_module("ropekit.onnx._cli").main(list(argv)))
    options = _parser().parse_args(argv)
    if options.command == "info":
        _info()
        return 0
    if options.command == "generate":
        with _needing("hf"):
            run = importlib.import_module("ropekit._generate").run
        run(options.model, options.prompt, options.tokens)
        return 0
    if options.command == "demo":
        right = _demo.run(_demo.Shape(), [1, 256, 2048], "all")
    else:
        shape = _demo.Shape(options.q_heads, options.kv_heads, options.width, options.hidden)
        lengths = getattr(options, "tokens", [1, 4, 16] if shape.hidden else [1, 32, 256, 2048])
        right = _demo.run(shape, lengths, options.device)
    return 0 if right else 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (MemoryError, OSError, TypeError, ValueError) as error:
        print(f"ropekit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
