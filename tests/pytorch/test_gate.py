"""The gated and grouped norm under autograd and torch's tracers."""

import io

import numpy as np
import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

import ropekit as rk
from testing.arrays import assert_same_bits, to_numpy
from tests.pytorch.cases import Recorder, gradients, plain_norm, random

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def plain(x, weight, gate=None, gate_first=False, group_size=None):
    factor = 1 if gate is None else silu(gate)
    groups = (x * factor if gate_first else x).unflatten(-1, (-1, group_size or x.shape[-1]))
    return plain_norm(groups, None).flatten(-2) * weight * (1 if gate_first else factor)


def leaves(device, tokens=5):
    return random(2, tokens, 96, device=device, grad=True), random(48, device=device, grad=True)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("group_size", [None, 16])
@pytest.mark.parametrize("inplace", [False, True])
def test_slices_of_a_projection_match_float64_autograd(device, gate_first, group_size, inplace):
    packed, weight = inputs = leaves(device)
    options = {"gate_first": gate_first, "group_size": group_size}
    x, gate = packed.double().chunk(2, -1)
    theirs = plain(x, weight.double(), gate, **options).float()
    packed = packed * 1
    x, gate = packed[..., :48], packed[..., 48:]
    on_host = rk.rms_norm(to_numpy(x), to_numpy(weight), gate=to_numpy(gate), **options)
    ours = rk.rms_norm(x, weight, gate=gate, inplace=inplace, **options)
    assert (ours is x) == inplace
    assert_same_bits(ours, on_host)
    assert_close(ours, theirs, **CLOSE)
    assert_close(gradients([ours], inputs), gradients([theirs], inputs), **CLOSE)


def test_groups_with_a_residual(device):
    packed, weight = inputs = leaves(device)
    x, residual = packed.chunk(2, -1)
    ours = rk.rms_norm(x, weight, residual=residual, group_size=16)
    theirs = plain(x + residual, weight, group_size=16), x + residual
    assert_close(ours, theirs, **CLOSE)
    upstream = [torch.randn_like(y) for y in ours]
    actual, expected = (torch.autograd.grad(y, inputs, upstream, True) for y in (ours, theirs))
    assert_close(actual, expected, **CLOSE)


def test_the_gate_alone_may_need_a_gradient(device):
    x, gate = random(3, 16, device=device), random(16, 3, device=device, grad=True)
    ours, theirs = rk.rms_norm(x, None, gate=gate.T), plain(x, 1, gate.T)
    assert_close(gradients([ours], [gate]), gradients([theirs], [gate]), **CLOSE)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"group_size": 0}, ValueError, "group_size must be positive or None, got 0"),
        ({"group_size": 2.0}, TypeError, "group_size must be an integer"),
        ({"group_size": 3}, ValueError, "group_size"),
        ({"gate": torch.ones(8)}, ValueError, "gate"),
        ({"gate": torch.ones(2, 8, device="meta")}, ValueError, "gate must be on the device of x"),
        ({"gate": np.ma.ones((2, 8), "f4")}, TypeError, "gate must be a plain array"),
        ({"gate": torch.ones(2, 8), "residual": torch.ones(2, 8)}, ValueError, "residual"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(grad, options, error, message):
    x = torch.full((2, 8), 3.0, requires_grad=grad) * 1
    with pytest.raises(error, match=message):
        rk.rms_norm(x, None, inplace=True, **options)
    assert x.eq(3).all()


class Mixer(torch.nn.Module):
    """Every gated operator."""

    def forward(self, packed, weight):
        x, gate = packed.chunk(2, -1)
        y = rk.rms_norm(x, weight, gate=gate, gate_first=True, group_size=16)
        y, total = rk.rms_norm(y, weight, residual=x, group_size=8)
        return y, total, rk.rms_norm(x.detach().clone(), None, gate=gate.detach(), inplace=True)


def test_every_operator_passes_opcheck(device):
    inputs = leaves(device)
    with Recorder() as recorder:
        gradients(Mixer()(*inputs)[:2], inputs)
    assert {function.name().removeprefix("ropekit::gated_") for function, _ in recorder.calls} == {
        "rms_norm", "add_rms_norm", "rms_norm_", "rms_norm_backward",
    }  # fmt: skip
    recorder.opcheck()


def test_compiles_once_for_all_lengths_with_gradients(device):
    compiled = torch.compile(Mixer(), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 7:
        inputs = leaves(device, tokens)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            actual = compiled(*inputs)
        expected = Mixer()(*inputs)
        assert_close(actual, expected, **EXACT)
        assert_close(gradients(actual[:2], inputs), gradients(expected[:2], inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(device, strict):
    shapes = {1: torch.export.Dim("tokens")}, None
    program = torch.export.export(Mixer(), leaves(device), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions({}), file)
    file.seek(0)
    inputs = leaves(device, 9)
    assert_close(torch.export.load(file).module()(*inputs), Mixer()(*inputs), **EXACT)
