"""What a call on one token costs from Python with no CUDA graph, beside one `Tensor.add_`."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import torch

import ropekit as rk
from benchmarks import harness, peers
from benchmarks.workloads import EPS, Hidden, Layer, verify

ROUNDS = 5


def make_calls(device: str) -> dict[str, harness.Call]:
    layer, hidden = Layer().build(1, device), Hidden().build(1, device)
    verify(layer, layer.run, exact=True)
    verify(hidden, hidden.run, exact=True)
    (q, k, v), (q_norm, k_norm), x, weight = layer.inputs, layer.norms, hidden.x, hidden.weight
    table, ids, cache, zeros = layer.table, layer.positions, layer.cache, torch.zeros_like(q)
    return {
        "Tensor.add_": lambda: q.add_(zeros),
        "rope_append with norms, in place": lambda: rk.rope_append(
            q, k, v, table, ids, cache, q_norm, k_norm, inplace=True
        ),
        "rope with norms, in place": lambda: rk.rope(
            q, k, table, ids, q_norm, k_norm, inplace=True
        ),
        "rope, in place": lambda: rk.rope(q, k, table, ids, inplace=True),
        "rope, new outputs": lambda: rk.rope(q, k, table, ids),
        "rms_norm, in place": lambda: rk.rms_norm(x, weight, inplace=True),
        "rms_norm, new output": lambda: rk.rms_norm(x, weight),
        "F.rms_norm": partial(torch.nn.functional.rms_norm, x, weight.shape, weight, EPS),
        "the whole pass in eager PyTorch": peers.eager(layer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=harness.default_device())
    device = parser.parse_args().device
    timer = harness.eager_time if device == "cuda" else harness.cpu_time
    calls = make_calls(device)
    # Taking turns spreads any drift of the host's speed over all of them.
    rounds = [[timer([call], 0.05) for call in calls.values()] for _ in range(ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [[name, t, f"{t / times[0]:.2f}x"] for name, t in zip(calls, times, strict=True)]
    harness.print_table(harness.describe(device), ["one token", "microseconds", "/ add_"], rows)


if __name__ == "__main__":
    main()
