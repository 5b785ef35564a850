"""Linear layers on a few tokens."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import ropekit as rk
from ropekit.hf import _linear


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(64), nn.Linear(64, 40)

    def forward(self, x):
        return self.linear(x), self.norm(x)


@pytest.fixture
def block(device, monkeypatch):
    monkeypatch.setattr(_linear, "DEVICES", {device})
    torch.manual_seed(0)
    return Block().to(device, torch.bfloat16).requires_grad_(False)


def tokens(block, *shape):
    return torch.randn(*shape, 64).to(block.norm.weight)


def projects(report):
    return any(entry.kind == "projection" for entry in report.replaced)


@pytest.mark.parametrize("shape", [(1,), (16,), (4, 4)])
@torch.no_grad()
def test_few_tokens_take_the_projection(block, shape):
    report, x = rk.hf.patch(block), tokens(block, *shape)
    assert not projects(report)
    assert torch.equal(block(x)[0], rk.project(x, block.linear.weight, bias=block.linear.bias))
    assert projects(report)


class Doubles(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return 2 * result if function is nn.functional.linear else result


def with_parameter(name, change):
    def edit(block, _):
        setattr(block.linear, name, nn.Parameter(change(getattr(block.linear, name))))

    return edit


CHANGES = {
    "gradients": lambda *_: torch.enable_grad(),
    "autocast": lambda block, _: torch.autocast(block.norm.weight.device.type, torch.float16),
    "a function mode": lambda *_: Doubles(),
    "a dispatch mode": lambda *_: FlopCounterMode(display=False),
    "a wrapped product": lambda _, patch: patch.setattr(
        nn.functional, "linear", lambda *given: -torch._C._nn.linear(*given)
    ),
    "a hook": lambda block, _: block.linear.register_forward_hook(lambda _, __, y: -y) and None,
    "float32": lambda block, _: block.float() and None,
    "a transposed weight": with_parameter("weight", lambda x: x.T.contiguous().T),
    "one bias for all outputs": with_parameter("bias", lambda x: x[:1]),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_anything_else_takes_the_models_own_product(block, change, monkeypatch):
    stock = copy.deepcopy(block)
    report, results = rk.hf.patch(block), []
    for model in block, stock:
        torch.manual_seed(1)
        with CHANGES[change](model, monkeypatch) or contextlib.nullcontext():
            results.append(model(tokens(model, 3))[0])
    assert_close(*results, rtol=0, atol=0)
    assert not projects(report)


@pytest.mark.parametrize(
    ("shape", "graphs"), [((17,), True), ((0,), True), ((), True), ((1, 1, 1), True), ((1,), False)]
)
@torch.no_grad()
def test_so_do_other_shapes_and_a_patch_without_graphs(block, shape, graphs):
    x = tokens(block, *shape)
    expected, report = block(x)[0], rk.hf.patch(block, graphs=graphs)
    assert torch.equal(block(x)[0], expected)
    assert not projects(report)


@torch.no_grad()
def test_the_error_for_a_bad_input_is_torchs(block):
    rk.hf.patch(block)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        block(tokens(block, 3)[:, :32])
