"""Ordering on a GPU: graphs, side streams, and kernels that overlap the ones before them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ropekit as rk
from testing import reference
from testing.arrays import assert_same_bits
from tests.cases import Form
from tests.catalogue import CASES, FUSED, WIDE_ROWS
from tests.checks import run
from tests.memory import to_device

APPEND = FUSED.but(cache="paged")
KERNELS = [
    APPEND,
    FUSED.but(layout="unaligned", width=100),
    FUSED.but(q_norm=Form(across_heads=True)),
    FUSED.but(backward=True),
    CASES["rope backward: after rotation"],
    WIDE_ROWS,
    WIDE_ROWS.but(backward=True),
]
DELAY_CYCLES = 20_000_000


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def assert_equals_cpu(case, outputs):
    for name, expected in run(case, to_device(case.build(), "cpu")).items():
        if not name.endswith("weight"):
            assert_same_bits(outputs[name], expected, f"{name} of {case}")


def capture_the_first_calls():
    arguments = [to_device(case.build(), "cuda") for case in KERNELS]
    graph, outputs = capture(lambda: list(map(run, KERNELS, arguments)))
    graph.replay()
    rk.check()
    for case, output in zip(KERNELS, outputs, strict=True):
        assert_equals_cpu(case, output)
    arguments[0]["positions"][2] = -7
    graph.replay()
    with pytest.raises(IndexError, match="token 2 has position -7"):
        rk.check()


def test_the_very_first_call_can_be_captured(cuda):
    command = [sys.executable, "-m", __name__]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_replay_reads_new_positions_and_slots(cuda):
    arguments = to_device(APPEND.build(), cuda)
    cache = arguments["cache"]
    graph, q = capture(lambda: rk.rope_append(**arguments))
    for seed, faults in enumerate([None, "error", None, "padding", "slots", None]):
        new = to_device(APPEND.but(seed=seed, faults=faults).build(), cuda)
        arguments["positions"].copy_(new["positions"])
        cache.slots.copy_(new["cache"].slots)
        expected = reference.rope_append(**arguments)
        graph.replay()
        if faults in ("error", "slots"):
            with pytest.raises(IndexError):
                rk.check()
        rk.check()
        for actual, wanted in zip((q, cache.k, cache.v), expected, strict=True):
            assert_same_bits(actual, wanted, f"replay {seed}")


@pytest.mark.parametrize("case", KERNELS, ids=str)
def test_runs_on_the_current_stream_without_waiting(cuda, case):
    arguments = to_device(case.build(), cuda)
    x = arguments["q" if "q" in arguments else "x"]
    values, stream = x.clone(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        # Loading a kernel and reserving memory may wait, so both happen here first.
        run(case, arguments)
        x.zero_()
        torch.cuda._sleep(10 * DELAY_CYCLES)
        x.copy_(values)
        outputs = run(case, arguments)
        assert not stream.query(), "the call waited for the GPU"
        assert_equals_cpu(case, outputs)


def test_check_waits_for_side_streams(cuda):
    arguments = to_device(FUSED.but(faults="error").build(), cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        rk.rope(**arguments)
    with pytest.raises(IndexError):
        rk.check()


def chain(state, rounds):
    """Each call reads what the one before it wrote: as input, weight, table or cache contents."""
    q, k, v, table, ids, cache = (state[n] for n in ("q", "k", "v", "table", "positions", "cache"))
    angles, weight, cached = table.cos[:1], state["q_norm"].weight, cache.k.flatten(0, 1)
    for _ in range(rounds):
        rk.rms_norm(weight, None, inplace=True)
        rk.rope(q, k, table, ids, rk.Norm(v[-1, -1]), rk.Norm(), inplace=True)
        rk.rope(v, None, rk.Table(k[:, 0, :64], k[:, 1, :64]), None, rk.Norm(), inplace=True)
        rk.rope_append(q, k, v, table, ids, cache, rk.Norm(), rk.Norm(weight), inplace=True)
        rk.rms_norm(k.flatten(1), None, residual=cached[: len(k)].flatten(1), inplace=True)
        rk.rms_norm(q.flatten(1), None, inplace=True)
        rk.rms_norm(angles, q[-1, -1, :64], inplace=True)
        ids.copy_(ids.roll(1))
        rk.rope(q, k, table, ids, rk.Norm(), rk.Norm(), inplace=True)
    return q, k, v, cache.k, cache.v


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_dependent_chain(cuda, tokens):
    case = APPEND.but(tokens=tokens, heads=32, kv_heads=8, layout="dense")
    expected = chain(to_device(case.build(), "cpu"), 12)
    assert all(x.isfinite().all() for x in expected)
    eager, replayed = (to_device(case.build(), cuda) for _ in range(2))
    graph, results = capture(lambda: chain(replayed, 12))
    graph.replay()
    # The delay lets the launches queue up, so that they run back to back.
    torch.cuda._sleep(DELAY_CYCLES)
    for outputs in (results, chain(eager, 12)):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_same_bits(actual, wanted)


def test_runs_on_the_device_of_its_tensors(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_equals_cpu(APPEND, run(APPEND, to_device(APPEND.build(), "cuda:1")))
    assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    capture_the_first_calls()
