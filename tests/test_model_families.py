"""Rotations and norms against transformers' own code, given its own cosines and sines."""

import importlib
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers

import ropekit as rk
from testing.arrays import assert_same_bits, differing, to_numpy

BATCH, TOKENS, HEADS, KV_HEADS = 2, 160, 8, 4
STEPWISE = {"rounding": "stepwise"}
BEFORE_WEIGHT = {"round_before_weight": True}


@dataclass
class Family:
    prefix: str  # of its class names
    rotation: dict
    norm: dict | None = None  # on q and k
    function: str = "apply_rotary_pos_emb"
    columns: str = "halves"  # how its table repeats: halves, neighbours or none
    axes: int = 1


FAMILIES = {
    "llama": Family("Llama", STEPWISE),
    "glm4": Family("Glm4", STEPWISE | {"pairing": "interleaved"}),
    "cohere": Family("Cohere", {"pairing": "interleaved"}, columns="neighbours"),
    "olmo2": Family("Olmo2", {}, {"across_heads": True}),
    "deepseek_v3": Family(
        "DeepseekV3",
        STEPWISE | {"pairing": "interleaved_to_half"},
        function="apply_rotary_pos_emb_interleave",
    ),
    "gpt_oss": Family("GptOss", STEPWISE, columns="none"),
    "qwen3": Family("Qwen3", STEPWISE, BEFORE_WEIGHT),
    "qwen3_next": Family("Qwen3Next", STEPWISE, {"unit_offset": True}),
    "qwen3_vl": Family("Qwen3VLText", STEPWISE, BEFORE_WEIGHT, axes=3),
}
HIDDEN_NORMS = {
    ("llama", "LlamaRMSNorm"): BEFORE_WEIGHT,
    ("deepseek_v3", "DeepseekV3RMSNorm"): BEFORE_WEIGHT,
    ("gpt_oss", "GptOssRMSNorm"): {},
    ("gemma3", "Gemma3RMSNorm"): {"unit_offset": True},
}


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


class Attention:
    """A family's q, k and rotary embedding, at its default config's head width."""

    def __init__(self, name, dtype, device):
        torch.manual_seed(0)
        self.family, self.module = FAMILIES[name], modeling(name)
        config = getattr(transformers, f"{self.family.prefix}Config")()
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.q, self.k = (
            torch.randn(BATCH, TOKENS, heads, width).to(device, dtype)
            for heads in (HEADS, KV_HEADS)
        )
        self.embedding = getattr(self.module, f"{self.family.prefix}RotaryEmbedding")(config)
        self.ids = torch.randint(2000, (self.family.axes, BATCH, TOKENS), device=device).squeeze(0)
        self.cos, self.sin = self.embedding.to(device)(self.q, self.ids)

    def table(self, cos, sin):
        columns = {
            "halves": slice(cos.shape[-1] // 2),
            "neighbours": slice(None, None, 2),
            "none": slice(None),
        }[self.family.columns]
        return rk.Table(cos[..., columns], sin[..., columns])

    def rotate(self, q, k):
        function = getattr(self.module, self.family.function)
        results = function(q.transpose(1, 2), k.transpose(1, 2), self.cos, self.sin)
        return [x.transpose(1, 2) for x in results]


def random_norm(cls, width, like):
    module = cls(width, eps=1e-6).to(like.device, like.dtype).requires_grad_(False)
    module.weight.add_(0.3 * torch.randn(width).to(like))
    return module


def assert_nearly_all_equal(actual, expected):
    """torch sums the squares in another order, which moves a rare result by its last bit."""
    share = differing(to_numpy(actual), to_numpy(expected)).mean()
    print(f"{share * 1e6:.1f} in a million differ")
    assert share <= 1e-4
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_rotation_has_the_same_bits(device, name, dtype):
    a = Attention(name, dtype, device)
    results = rk.rope(a.q, a.k, a.table(a.cos, a.sin), **a.family.rotation)
    for actual, expected in zip(results, a.rotate(a.q, a.k), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.norm])
def test_norm_and_rotation(device, name):
    a = Attention(name, torch.bfloat16, device)
    cls, norms, normalised = getattr(a.module, f"{a.family.prefix}RMSNorm"), [], []
    for x in (a.q, a.k):
        rows = x.flatten(2) if a.family.norm.get("across_heads") else x
        module = random_norm(cls, rows.shape[-1], x)
        norms.append(rk.Norm(module.weight, **a.family.norm))
        normalised.append(module(rows).view_as(x))
    results = rk.rope(a.q, a.k, a.table(a.cos, a.sin), None, *norms, **a.family.rotation)
    assert_nearly_all_equal(torch.cat(results, 2), torch.cat(a.rotate(*normalised), 2))


def test_qwen3_vl_from_three_axes_of_ids(device):
    a = Attention("qwen3_vl", torch.bfloat16, device)
    cos, sin = a.embedding(a.q, torch.arange(2000, device=device).expand(3, 1, -1))
    table, sections = a.table(cos[0], sin[0]), a.embedding.mrope_section
    axis_map = [j % 3 if j < 3 * sections[j % 3] else 0 for j in range(table.cos.shape[-1])]
    results = rk.rope(a.q, a.k, table, rk.Positions(a.ids, axis_map=axis_map), **STEPWISE)
    for actual, expected in zip(results, a.rotate(a.q, a.k), strict=True):
        assert_same_bits(actual, expected)


def test_qwen3_vl_vision_on_a_grid(device):
    q, k = (
        torch.randn(2, 35, 16, 72, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    )
    angles = torch.arange(7.0)[:, None] * 1e4 ** -(torch.arange(18) / 18)
    table = rk.Table(*(part.repeat(1, 2).to(device) for part in (angles.cos(), angles.sin())))
    grid = torch.cartesian_prod(torch.arange(5), torch.arange(7)).to(device)
    cos, sin = (part[grid, :18].flatten(1).repeat(1, 2) for part in (table.cos, table.sin))
    expected = modeling("qwen3_vl").apply_rotary_pos_emb_vision(q, k, cos, sin)
    results = rk.rope(q, k, table, rk.Positions(grid.T, axis_map=[0] * 18 + [1] * 18))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_deepseek_v3_latent_append(device):
    a = Attention("deepseek_v3", torch.bfloat16, device)
    q = torch.cat([torch.randn(BATCH, TOKENS, HEADS, 128).to(a.q), a.q], dim=-1)
    latent, key = torch.randn(BATCH, TOKENS, 1, 576).to(q).split([512, 64], dim=-1)
    module = random_norm(a.module.DeepseekV3RMSNorm, 512, q)
    stored = q.new_zeros(BATCH, TOKENS, 1, 576)
    slots = torch.arange(BATCH * TOKENS, device=device).view(BATCH, TOKENS)
    cache = rk.Cache(stored[..., 512:], stored[..., :512], slots)
    options = a.family.rotation | {"offset": -64, "v_norm": rk.Norm(module.weight, **BEFORE_WEIGHT)}
    result = rk.rope_append(q, key, latent, a.table(a.cos, a.sin), None, cache, **options)
    rotated_q, rotated_key = a.rotate(a.q, key)
    assert_same_bits(result, torch.cat([q[..., :128], rotated_q], dim=-1))
    assert_same_bits(cache.k, rotated_key)
    assert_nearly_all_equal(cache.v, module(latent))


@pytest.mark.parametrize(("name", "cls"), HIDDEN_NORMS)
def test_hidden_norm(device, name, cls):
    torch.manual_seed(0)
    x = torch.randn(500, 2560).to(device, torch.bfloat16)
    module = random_norm(getattr(modeling(name), cls), 2560, x)
    assert_nearly_all_equal(rk.rms_norm(x, module.weight, **HIDDEN_NORMS[name, cls]), module(x))


@pytest.mark.parametrize(
    ("name", "cls", "groups", "gate_first"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", {}, False),
        ("zamba2", "Zamba2RMSNormGated", {"group_size": 128}, True),
    ],
)
def test_gated_norm(device, name, cls, groups, gate_first):
    torch.manual_seed(0)
    x, z = torch.randn(2, 1000, 512).to(device, torch.bfloat16)
    module = random_norm(partial(getattr(modeling(name), cls), **groups), 512, x)
    result = rk.rms_norm(x, module.weight, gate=z, gate_first=gate_first, **groups, **BEFORE_WEIGHT)
    assert_nearly_all_equal(result, module(x, z))
