"""The commands `ropekit optimize` and `ropekit explain`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ropekit.onnx import _arguments, _files, _output, _rewrite, library_path


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="ropekit")
    commands = parser.add_subparsers(dest="command", required=True)
    optimize = commands.add_parser("optimize", description="Fuse an ONNX model's norms and RoPE.")
    optimize.add_argument("model", metavar="IN", type=Path, help="never changed")
    optimize.add_argument("output", metavar="OUT", type=Path, help="weights may go to OUT.data")
    explain = commands.add_parser("explain", description="List what would be fused, and what not.")
    explain.add_argument("model", metavar="MODEL", type=Path)
    for command in (optimize, explain):
        command.add_argument(
            "--claim",
            choices=_arguments.CLAIMS,
            default="faster",
            help="take what ropekit speeds up or stock cannot run (default), or all it supports",
        )
        command.add_argument(
            "--device", choices=("cpu", "cuda"), help="where the result will run (default: either)"
        )
    arguments = parser.parse_args(argv)

    source = _files.load(arguments.model, skim=arguments.command == "explain")
    result = _rewrite.rewrite(source, arguments.claim, arguments.device)
    if arguments.command == "optimize":
        _output.save(result.to_proto(), source, arguments.output)
    print(result.report)
    if arguments.command == "optimize":
        print(f"Wrote {arguments.output}. Register {library_path()} to run it on ropekit.")
    return 0
