"""Every named operator on one CPU thread, beside ONNX Runtime's kernel and a copy or a fill."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from benchmarks.common import harness
from benchmarks.onnx.sessions import make_model
from benchmarks.operators.cases import HIDDEN, Case, all_cases
from ropekit import ops

ROUNDS = 3
# Which outputs of the ONNX node each option names.
OUTPUTS = {"return_sum": ["y", "", "", "sum"], "return_inv_std_var": ["y", "inverse"]}


def onnx_runtime_call(case: Case, inputs: list[Any], outputs: list[Any]) -> harness.Call | None:
    """One node with bound inputs and outputs, or None where ONNX Runtime cannot run it."""
    schema = ops.schemas()[case.name]
    if schema.onnx_name is None or not inputs[0].flags.c_contiguous:
        return None
    results = next((OUTPUTS[key] for key in case.options if key in OUTPUTS), ["y"])
    attributes = {key: value for key, value in case.options.items() if key not in OUTPUTS}
    sources = dict(zip(schema.inputs, inputs, strict=False))
    targets = dict(zip(filter(None, results), map(np.empty_like, outputs), strict=False))
    node = helper.make_node(
        schema.onnx_name, list(sources), results, domain=schema.onnx_domain, **attributes
    )
    model = make_model([node], sources, {name: a.dtype for name, a in targets.items()})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except (errors.Fail, errors.InvalidGraph, errors.NotImplemented):
        return None
    binding = session.io_binding()
    for name, array in sources.items():
        binding.bind_cpu_input(name, array)
    for name, array in targets.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call() -> object:
        session.run_with_iobinding(binding)
        return targets

    call()
    for ours, theirs in zip(outputs, targets.values(), strict=True):
        if not np.allclose(ours.ravel()[::61], theirs.ravel()[::61], rtol=4e-3, atol=4e-3):
            raise SystemExit(f"{case.label}: the results differ")
    return call


def range_cases(tokens: int, dtype: torch.dtype, only: str) -> Iterator[Case]:
    if dtype != torch.float32 or not re.search(only, "range"):
        return
    for kind in (torch.float32, torch.int64):
        make = torch.tensor([0, tokens * HIDDEN, 1], dtype=kind).unbind
        yield Case(f"Range, {str(kind).removeprefix('torch.')}", "range", make)


def time_case(case: Case, seconds: float) -> list[float | None]:
    inputs = case.make()
    outputs = case.run(*inputs)
    if case.name == "range":
        floor: harness.Call = partial(outputs[0].fill_, 1)
    else:
        source = torch.ones(case.moved_bytes(inputs, outputs) // 2, dtype=torch.uint8)
        floor = partial(torch.ones_like(source).copy_, source)
    calls: dict[str, harness.Call] = {"ropekit": partial(case.run, *inputs), "copy": floor}
    if inputs[0].dtype != torch.float8_e5m2:
        arrays = [[tensor.numpy() for tensor in each] for each in (inputs, outputs)]
        if peer := onnx_runtime_call(case, *arrays):
            calls["peer"] = peer
    # In turns, so that a busy moment does not fall on one of them alone.
    rounds = [[harness.cpu_time([call], seconds) for call in calls.values()] for _ in range(ROUNDS)]
    best = dict(zip(calls, np.min(rounds, axis=0).tolist(), strict=True))
    ours, theirs = best["ropekit"], best.get("peer")
    return [ours, theirs and theirs / ours, ours / best["copy"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 1024])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--seconds", type=float, default=0.01, help="for each timing")
    parser.add_argument("--only", default="", help="a regular expression for operators' names")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    harness.keep_freed_memory()
    print(f"{harness.describe('cpu')}, onnxruntime {onnxruntime.__version__}")
    header = [cell for n in arguments.tokens for cell in (f"{n:,} tokens", "speed-up", "x copy")]
    for name in arguments.dtypes:
        dtype = getattr(torch, name)
        sizes = [
            [*all_cases(n, dtype, "cpu", arguments.only), *range_cases(n, dtype, arguments.only)]
            for n in arguments.tokens
        ]
        rows = [
            [cases[0].label, *(x for case in cases for x in time_case(case, arguments.seconds))]
            for cases in zip(*sizes, strict=True)
        ]
        title = f"{name}: microseconds, speed-up over ONNX Runtime, and time over a copy's"
        harness.print_table(title, ["operator", *header], rows)
