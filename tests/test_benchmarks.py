"""The benchmarks compare like with like. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

from benchmarks.common.workloads import Hidden, Layer, assert_near, verify
from benchmarks.interfaces import wall_time
from benchmarks.interfaces.calls import INTERFACES
from benchmarks.kernels.sweep_cases import WORKLOADS
from benchmarks.operators import peers
from benchmarks.operators.cases import all_cases
from benchmarks.peers import formulas, pytorch

TOKENS = 128


@pytest.fixture(params=["flipped", "halves"])
def _either_form(request, device, monkeypatch):
    monkeypatch.setattr(
        formulas, "FLIPPING_DEVICES", [device] if request.param == "flipped" else []
    )


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("tokens", [1, TOKENS])
def test_ropekit_and_the_peer_give_the_reference_result(name, tokens, device):
    buffers = WORKLOADS[name].build(tokens, device)
    verify(buffers, buffers.run, exact=True)
    verify(buffers, pytorch.eager(buffers), exact=False)


def test_a_peer_that_skips_the_cache_is_refused(monkeypatch):
    monkeypatch.setattr(formulas.Destination, "write", lambda *_: None)
    buffers = Layer(inplace=False).build(TOKENS, "cpu")
    with pytest.raises(AssertionError, match="not close"):
        verify(buffers, pytorch.eager(buffers), exact=False)


def test_a_wrong_weight_gradient_is_refused():
    buffers = Hidden(backward=True).build(TOKENS, "cpu")
    dx, dweight = buffers.run()
    with pytest.raises(AssertionError, match="the error is"):
        verify(buffers, lambda: (dx, dweight / 2), exact=False)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_operators_peers_agree_with_them(dtype, device):
    for case in all_cases(70, dtype, device):
        inputs = case.make()
        theirs = [x.clone() for x in peers.eager(case, inputs)()]
        for actual, wanted in zip(theirs, case.run(*inputs), strict=True):
            assert_near(actual, wanted)


@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_passes_its_own_checks(interface, monkeypatch):
    if interface == "ONNX Runtime":
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr(
        pytorch, "compile_once", lambda f, *_: torch.compile(f, backend="aot_eager")
    )
    workloads = (replace(case, dtype=torch.float32) for case in wall_time.CASES.values())
    calls = [INTERFACES[interface](workload.build(3, "cpu")) for workload in workloads]
    assert sum("ropekit" in each for each in calls) >= 4
