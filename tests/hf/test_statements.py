"""A rewritten forward behaves as written, whatever it does with results that are held back."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ropekit as rk
from tests.hf import families
from tests.hf.checks import CLOSE, calls
from tests.hf.test_forms import rotate_half


def apply_rotary(x, cos, sin):
    return x * cos + rotate_half(x) * sin


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(16)


class RotatesTwice(Block):
    def forward(self, x, cos, sin):
        q = apply_rotary(apply_rotary(self.norm(x), cos, sin), cos, sin)
        q.transpose_(1, 2)
        return q.reshape(q.shape[1], -1)


class CallsItsBase(RotatesTwice):
    def forward(self, x, cos, sin):
        return super().forward(x, cos, sin) * 2


class WritesThroughAView(Block):
    def forward(self, x, cos, sin):
        q = self.norm(x)
        rotated = apply_rotary(q, cos, sin)
        view = q.transpose(1, 2)
        view *= 2
        return rotated + q


class Captures(Block):
    def forward(self, x, cos, sin):
        q = apply_rotary(self.norm(x), cos, sin)
        k = apply_rotary(x, cos, sin)
        first, _ = apply_rotary(x, cos=cos, sin=sin)

        def both(default=k):
            return q + default

        return both() + {"k": k}["k"] + sum(each for each in [k]) + first


class ChangesTheTable(Block):
    def forward(self, x, cos, sin):
        cos = cos.clone()
        q = apply_rotary(x, cos, sin)
        cos[...] = 0
        return q


class ChangesTheMode(Block):
    def forward(self, x, cos, sin):
        q = apply_rotary(self.norm(x), cos, sin)
        with torch.no_grad():
            k = apply_rotary(self.norm(x), cos, sin)
        return q, k


class RotatesInAComprehension(Block):
    def forward(self, x, cos, sin):
        normed = self.norm(x)
        return [apply_rotary(each, cos, sin).mul_(2) for each in (normed, x.mul_(1), normed)]


class HasOddShapes(Block):
    def forward(self, x, cos, sin):
        empty = apply_rotary(self.norm(x[:0]), cos, sin)
        expanded = apply_rotary(self.norm(x[:, :, :1].expand_as(x)), cos, sin)
        one_head = apply_rotary(self.norm(x[0, :, 0]), cos[:, 0], sin[:, 0])
        return empty, expanded, one_head


@pytest.mark.parametrize("kind", [CallsItsBase, *Block.__subclasses__()])
def test_the_result_is_the_same(device, kind):
    stock = families.randomise(kind()).to(device).requires_grad_(kind is ChangesTheMode)
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    angles = torch.randn(5, 1, 8, device=device).repeat(1, 1, 2)
    inputs = torch.randn(2, 5, 3, 16, device=device), angles.cos(), angles.sin()
    with families.counting() as counts:
        ours, theirs = model(*inputs), stock(*inputs)
    assert_close(ours, theirs, **CLOSE)
    assert [x.requires_grad for x in ours] == [x.requires_grad for x in theirs]
    assert counts["rotation"] > 0
    assert not report.left + report.fallbacks


class NormalisesInAProperty(Block):
    @property
    def scale(self):
        return self.norm(self.norm.weight)

    def forward(self, x, cos, sin):
        x = x.clone()
        q = apply_rotary(self.norm(x), cos, sin)
        scale = self.scale
        x.zero_()
        return q * scale


def test_a_property_loses_no_result_that_is_held_back(device):
    stock = families.randomise(NormalisesInAProperty()).to(device)
    model = copy.deepcopy(stock)
    rk.hf.patch(model)
    angles = torch.randn(5, 1, 8, device=device).repeat(1, 1, 2)
    inputs = torch.randn(2, 5, 3, 16, device=device), angles.cos(), angles.sin()
    assert_close(model(*inputs), stock(*inputs), **CLOSE)


class LogsWithoutGradients(Block):
    def forward(self, x, cos, sin):
        q = self.norm(x).transpose(0, 2)
        k = self.norm(x).reshape(-1, 16)
        with torch.no_grad():
            self.largest = q.max() + k.max()
        return apply_rotary(q, cos, sin) + apply_rotary(k, cos[0], sin[0]).view(3, 5, 2, 16), x


class ShowsItsNorm(Block):
    def forward(self, x, cos, sin):
        q = self.norm(x)
        return apply_rotary(q, cos, sin).sin(), q


class ShowsItsSum(Block):
    def forward(self, x, cos, sin):
        x = x + apply_rotary(x, cos, sin)
        residual = x
        x = self.norm(x)
        return residual + x.sin(), residual


class Layer(Block):
    def forward(self, x):
        return x + self.norm(x).sin()


class ShowsALayersInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"layers": nn.ModuleList([Layer(), Layer()])})

    def forward(self, x, cos, sin):
        for layer in self.parts.layers:
            before = x
            x = layer(x)
        return x, before


@pytest.mark.parametrize(
    ("kind", "fusion"),
    [
        (LogsWithoutGradients, "rotation"),
        (ShowsItsNorm, "rotation with norm"),
        (ShowsItsSum, "norm with add"),
        (ShowsALayersInput, "norm with add"),
    ],
)
def test_a_tensor_that_the_code_hands_out_has_its_whole_gradient(device, kind, fusion):
    stock = families.randomise(kind()).to(device)
    model = copy.deepcopy(stock)
    rk.hf.patch(model)
    angles = torch.randn(5, 1, 8, device=device).repeat(1, 1, 2)
    inputs = torch.randn(2, 5, 3, 16, device=device, requires_grad=True), angles.cos(), angles.sin()

    def gradient(each):
        result, shown = each(*inputs)
        return torch.autograd.grad(result.sin().sum(), shown)

    assert_close(gradient(model), gradient(stock), **CLOSE)
    with torch.no_grad():
        assert calls(model, *inputs)[fusion]


def test_threads_generate_at_once(model, stock, ids):
    results = []

    def generate(each):
        results.append(each.generate(ids, max_new_tokens=4, do_sample=False))

    threads = [threading.Thread(target=generate, args=[each]) for each in (model, model, stock)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, [results[0]] * 3)


def test_unusual_modules_are_passed_over():
    parts = [
        torch.fx.symbolic_trace(nn.Linear(8, 8)),
        torch.compile(nn.RMSNorm(8), backend="eager"),
    ]
    model = nn.Sequential(*parts, nn.LazyBatchNorm1d(), nn.LazyLinear(8), nn.RMSNorm(8))
    model.register_module("absent", None)
    report = rk.hf.patch(model)
    assert [entry.module for entry in report.replaced] == ["1._orig_mod", "4"]
    del model.absent
    assert model(torch.randn(3, 8)).shape == (3, 8)
