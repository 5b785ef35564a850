"""The usual ways in which rotations are written by hand, and those of vision models."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import ropekit as rk
from tests.hf import families
from tests.hf.checks import calls, check

ROWS, WIDTH = 32, 16


def angles():
    return torch.arange(ROWS)[:, None] * 100 ** -torch.linspace(0, 1, WIDTH // 2)


class Attention(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.qkv = nn.Linear(24, 8 * WIDTH)
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.register_buffer("table", table, persistent=False)

    def project(self, x):
        return self.qkv(x).unflatten(-1, (8, WIDTH)).split([4, 2, 2], 2)

    def attend(self, *operands):
        q, k, v = (x.transpose(1, 2) for x in operands)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def apply_rotary_pairs(x, freqs_cis):
    """With a table of [tokens, width / 2, 2], as in gpt-fast."""
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    table = freqs_cis.view(1, pairs.size(1), 1, pairs.size(3), 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


class Pairs(Attention):
    def __init__(self):
        super().__init__(torch.stack([angles().cos(), angles().sin()], -1))

    def forward(self, x):
        q, k, v = self.project(x)
        rows = self.table[torch.arange(x.shape[1], device=x.device)]
        q = apply_rotary_pairs(self.q_norm(q), rows)
        k = apply_rotary_pairs(self.k_norm(k), rows)
        return self.attend(q, k, v)


def rows_for(table, x):
    assert x.ndim > 1
    table = table[0 : x.shape[1]]
    assert table.shape == (x.shape[1], x.shape[-1])
    return table.view(*[n if axis in (1, x.ndim - 1) else 1 for axis, n in enumerate(x.shape)])


def apply_rotary_complex(q, k, freqs_cis):
    """With the whole complex table, which it cuts itself, as in torchtitan."""
    a, b = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    table = rows_for(freqs_cis, a)
    return torch.view_as_real(a * table).flatten(3).type_as(q), torch.view_as_real(
        b * table
    ).flatten(3).type_as(k)


class Complex(Attention):
    def __init__(self):
        super().__init__(angles())

    def forward(self, x):
        q, k, v = self.project(x)
        table = torch.polar(torch.ones_like(self.table.float()), self.table.float())
        q, k = apply_rotary_complex(self.q_norm(q), self.k_norm(k), freqs_cis=table)
        return self.attend(q, k, v)


def norm(x):
    return functional.rms_norm(x, (x.size(-1),))


def apply_rotary_backwards(x, cos, sin):
    """The opposite way, with tables of [1, tokens, 1, width / 2], as in nanochat."""
    assert x.ndim == 4
    half = x.shape[3] // 2
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


class Backwards(Attention):
    def __init__(self):
        super().__init__(angles()[None, :, None])

    def forward(self, x):
        q, k, v = self.project(x)
        cos, sin = self.table.cos()[:, : x.shape[1]], self.table.sin()[:, : x.shape[1]]
        q, k = apply_rotary_backwards(q, cos, sin), apply_rotary_backwards(k, cos, sin)
        q, k = norm(q), norm(k)
        return self.attend(q, k, v)


def rotate_half(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


class Inline(Attention):
    def __init__(self):
        super().__init__(angles().repeat(1, 2)[:, None])

    def forward(self, x):
        q, k, v = self.project(x)
        c, s = self.table[: x.shape[1]].cos(), self.table[: x.shape[1]].sin()
        q, k = self.q_norm(q), self.k_norm(k)
        q = q * c + rotate_half(q) * s
        k = k * c + rotate_half(k) * s
        return self.attend(q, k, v)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cos, self.sin = (nn.Buffer(x) for x in (angles().cos(), angles().sin()))

    def forward(self, x):
        cos, sin = self.cos[None, : x.size(1), None], self.sin[None, : x.size(1), None]
        a, b = x[..., ::2], x[..., 1::2]
        return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


class InModule(Attention):
    def __init__(self):
        super().__init__(None)
        self.rope = Rotary()

    def forward(self, x):
        q, k, v = self.project(x)
        q, k = self.rope(self.q_norm(q)), self.rope(self.k_norm(k))
        return self.attend(q, k, v)


FORMS = [Pairs, Complex, Backwards, Inline, InModule]


@pytest.mark.parametrize("shape", [(2, 7), (1, 7), (3, 1), (1, 1)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_call(device, form, shape):
    stock = families.randomise(form()).to(device)
    report, counts = check(stock, torch.randn(*shape, 24, device=device))
    assert counts == {"rotation": 1, "rotation with norm": 1}
    assert "rotation" in {entry.kind for entry in report.replaced}
    assert not report.left + report.fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", [Pairs, Inline, InModule])
@torch.no_grad()
def test_rotations_keep_their_bits(device, form, dtype):
    stock = form().to(device, dtype)
    stock.q_norm = stock.k_norm = nn.Identity()
    model, x = copy.deepcopy(stock), torch.randn(4, 30, 24, device=device, dtype=dtype)
    rk.hf.patch(model)
    assert calls(model, x)["rotation"] > 0
    assert torch.equal(model(x), stock(x))


def test_one_proof_serves_every_length(device):
    model = Complex().to(device)
    rk.hf.patch(model)
    model(torch.randn(2, 3, 24, device=device))
    with mock.patch("ropekit.hf._operation.prove", side_effect=AssertionError):
        assert calls(model, torch.randn(5, 11, 24, device=device))["rotation"] == 1


@pytest.mark.parametrize("model_type", ["dinov3_vit", "qwen2_vl"])
def test_transformers_vision_models(device, model_type):
    model, parts = families.build(model_type)
    report, counts = families.compare(model.to(device), parts)
    assert counts["rotation"] > 0
    assert not [entry for entry in report.left if entry.kind == "rotation"] + report.fallbacks


@pytest.mark.parametrize(
    "name",
    ["eva02_tiny_patch14_224", "vit_small_patch16_dinov3", "vit_small_patch16_rope_mixed_224"],
)
def test_timm(device, name):
    stock = pytest.importorskip("timm").create_model(name, img_size=48, depth=2)
    report, counts = check(
        families.randomise(stock).eval().to(device), torch.randn(2, 3, 48, 48, device=device)
    )
    if "mixed" in name:  # its table is learned, and differs between heads
        assert report.fallbacks
    else:
        assert counts["rotation"] > 0
        assert not [entry for entry in report.left if entry.kind == "rotation"] + report.fallbacks
