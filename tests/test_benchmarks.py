"""The benchmarks compare like with like. Nothing here is timed."""

import pytest

from benchmarks import formulas, peers
from benchmarks.sweep_cases import WORKLOADS
from benchmarks.workloads import Hidden, Layer, verify

TOKENS = 128


@pytest.mark.parametrize("name", WORKLOADS)
def test_ropekit_and_the_peer_give_the_reference_result(name, device, monkeypatch):
    buffers = WORKLOADS[name].build(TOKENS, device)
    verify(buffers, buffers.run, exact=True)
    for flipping in (), (device,):
        monkeypatch.setattr(formulas, "FLIPPING_DEVICES", flipping)
        verify(buffers, peers.eager(buffers), exact=False)


def test_a_peer_that_skips_the_cache_is_refused(monkeypatch):
    monkeypatch.setattr(formulas.Destination, "write", lambda *_: None)
    buffers = Layer(inplace=False).build(TOKENS, "cpu")
    with pytest.raises(AssertionError, match="not close"):
        verify(buffers, peers.eager(buffers), exact=False)


def test_a_wrong_weight_gradient_is_refused():
    buffers = Hidden(backward=True).build(TOKENS, "cpu")
    dx, dweight = buffers.run()
    with pytest.raises(AssertionError, match="the error is"):
        verify(buffers, lambda: (dx, dweight / 2), exact=False)
