"""Times single nodes in stock ONNX Runtime and on ropekit: what `claim="faster"` rests on.

python -m benchmarks onnx_operators [--device cuda]
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

import ropekit as rk
import ropekit.onnx
from benchmarks.common import harness
from benchmarks.onnx.sessions import (
    Bound,
    Setting,
    compare,
    make_model,
    repeated,
    repeated_inputs,
    title,
)

TOKENS = (1, 1024)
Case = tuple[str, str, dict[str, Any]]  # label, operator, inputs


def cases(dtype: str, tokens: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32).astype(dtype)

    heads, rows, hidden = floats(1, 16, tokens, 128), floats(1, tokens, 2048), floats(2048)
    tables = {"cos": floats(1024, 64), "sin": floats(1024, 64)}
    ids = np.arange(tokens)[None]
    yield "RotaryEmbedding", "RotaryEmbedding", {"x": heads, **tables, "ids": ids}
    contrib = {"x": rows, "ids": ids, **tables}
    yield "com.microsoft RotaryEmbedding", "com.microsoft.RotaryEmbedding", contrib
    yield "RMSNormalization 128", "RMSNormalization", {"x": heads, "w": floats(128)}
    for name in ("RMSNormalization", "SimplifiedLayerNormalization"):
        yield f"{name} 2048", name, {"x": rows, "w": hidden}
    skip = "SkipSimplifiedLayerNormalization"
    yield skip, f"com.microsoft.{skip}", {"x": rows, "skip": rows[:, ::-1].copy(), "w": hidden}
    for name in ("IsNaN", "IsInf"):
        yield name, name, {"x": floats(1, 16, tokens, 512)}


def single_node(operator: str, inputs: dict[str, Any]) -> onnx.ModelProto:
    domain, _, op_type = operator.rpartition(".")
    dtype = np.dtype(bool) if op_type.startswith("Is") else inputs["x"].dtype
    node = helper.make_node(op_type, list(inputs), ["y"], domain=domain)
    return make_model([node], inputs, {"y": dtype})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    setting = Setting(arguments.device, arguments.threads, arguments.device == "cuda", 0.04)
    for dtype in ("float32", "float16"):
        rows: dict[str, list[float]] = {}
        for tokens in TOKENS:
            copies = 32 if tokens == 1 else 4
            for label, operator, inputs in cases(dtype, tokens):
                stock = repeated(single_node(operator, inputs), copies, ())
                ours = rk.onnx.optimize(stock, claim="all")
                feeds = repeated_inputs(inputs, copies, ())
                pair = [Bound(setting.open(m), feeds, setting.device) for m in (stock, ours)]
                slow, fast = compare(pair[0], pair[1], setting.seconds)
                rows.setdefault(label, []).extend([slow / copies, fast / copies, slow / fast])
        header = ["node", *(h for n in TOKENS for h in (f"stock, {n} tokens", "ropekit", "ratio"))]
        table = [[label, *row] for label, row in rows.items()]
        harness.print_table(title(f"Microseconds per node, {dtype}", setting), header, table)
