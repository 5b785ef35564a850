"""Tables against transformers' own rotary modules."""

import copy
import importlib

import numpy as np
import pytest
import torch
import transformers

import ropekit as rk

ROWS = 300
FACTORS = {"short_factor": [1 + j / 50 for j in range(32)], "long_factor": list(range(1, 33))}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "linear, partial": {"rope_type": "linear", "factor": 3.0, "partial_rotary_factor": 0.375},
    "dynamic": {"rope_type": "dynamic", "factor": 2.5},
    "yarn": YARN,
    "yarn, factor from the lengths": YARN | {"factor": None},
    "yarn, explicit attention factor": YARN | {"attention_factor": 0.9},
    "yarn, mscale pair": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    "yarn, half a pair": YARN | {"mscale": 0.707, "mscale_all_dim": 0},
    "yarn, no truncation": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    "llama3": LLAMA3 | {"original_max_position_embeddings": 128},
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 128} | FACTORS,
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
}


def modules(family):
    prefix = f"transformers.models.{family}"
    return [
        importlib.import_module(f"{prefix}.{kind}_{family}")
        for kind in ("configuration", "modeling")
    ]


def assert_agree(table, cos, sin, frequencies):
    """torch's pow and cos are each within one unit of the last place of ours."""
    pairs = table.cos.shape[1]
    assert (len(frequencies), len(table.cos)) == (pairs, len(cos))
    tolerance = 5e-7 * (1 + np.outer(np.arange(len(cos)), frequencies)) * float(cos[0, 0])
    for ours, theirs in ((table.cos, cos), (table.sin, sin)):
        assert (abs(ours - theirs[:, :pairs].numpy()) <= tolerance).all()


def check_module(module, config, length=ROWS, layer_type=None):
    layer = [layer_type] if layer_type else []
    cos, sin = module(torch.zeros(1), torch.arange(length)[None], *layer)
    table = rk.Table.from_config(config, length, layer_type, seq_len=length)
    assert_agree(table, cos[0], sin[0], getattr(module, "_".join([*layer, "inv_freq"])))


@pytest.mark.parametrize("name", SCALINGS)
@pytest.mark.parametrize("length", [3, 128, 129, 256, 257, 40_000])
def test_every_scaling(name, length):
    parameters = SCALINGS[name] | {"rope_theta": 150_000.0}
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=256, rope_parameters=parameters
    )
    check_module(modules("llama")[1].LlamaRotaryEmbedding(config), config, length)


# The rotary part of config.json in the older forms that these families publish.
PUBLISHED = {
    "llama": ("Llama", {"hidden_size": 4096, "num_attention_heads": 32, "rope_scaling": None}),
    "gpt_neox": ("GPTNeoX", {"hidden_size": 512, "num_attention_heads": 8, "rotary_pct": 0.25,
                             "rotary_emb_base": 20000}),
    "phi3": ("Phi3", {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 4096,
                      "original_max_position_embeddings": 128, "rope_theta": 10000.0,
                      "rope_scaling": {"type": "longrope"} | FACTORS}),
    "deepseek_v3": ("DeepseekV3", {"qk_rope_head_dim": 64, "rope_theta": 10000, "rope_scaling": {
        "type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}}),
    "hunyuan_v1_dense": ("HunYuanDenseV1", {"head_dim": 128, "rope_theta": 10000.0,
                         "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
}  # fmt: skip


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_forms(family):
    prefix, config = PUBLISHED[family]
    configuration, modeling = modules(family)
    parsed = getattr(configuration, f"{prefix}Config")(**copy.deepcopy(config))
    module = getattr(modeling, f"{prefix}RotaryEmbedding")(parsed)
    check_module(module, config | {"model_type": family})


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_gemma_3_leaves_its_defaults_out(layer_type):
    text = {"model_type": "gemma3_text", "hidden_size": 2560}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    module = modules("gemma3")[1].Gemma3RotaryEmbedding(transformers.Gemma3TextConfig(**text))
    check_module(module, {"model_type": "gemma3", "text_config": text}, layer_type=layer_type)


@pytest.mark.parametrize(
    ("family", "prefix", "module_name", "interleaved"),
    [
        ("qwen2_vl", "Qwen2VL", "Qwen2VLRotaryEmbedding", False),
        ("qwen3_vl", "Qwen3VL", "Qwen3VLTextRotaryEmbedding", True),
    ],
)
def test_multimodal_axis_maps(family, prefix, module_name, interleaved):
    sections = [24, 20, 20]
    parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    config = getattr(transformers, f"{prefix}TextConfig")(rope_parameters=parameters)
    ids = torch.randint(0, 50, (3, 1, 9), generator=torch.Generator().manual_seed(0))
    cos, _ = getattr(modules(family)[1], module_name)(config)(torch.zeros(1), ids)
    rows = ids[list(rk.axis_map(sections, interleaved=interleaved)), 0].T
    ours = rk.Table.from_config(config, 50).cos[rows, np.arange(64)]
    np.testing.assert_allclose(ours, cos[0, :, :64], atol=1e-5)


def test_roformer():
    positions = modules("roformer")[1].RoFormerSinusoidalPositionalEmbedding(8, 64)
    sin, cos = positions.create_weight().chunk(2, -1)
    table = rk.Table.from_config(transformers.RoFormerConfig(), 8)
    np.testing.assert_allclose([table.cos, table.sin], [cos, sin], atol=1e-6)


def test_a_models_own_arrays_as_the_docs_advise():
    modeling = modules("qwen3_next")[1]
    module = modeling.Qwen3NextRotaryEmbedding(transformers.Qwen3NextConfig())
    q = torch.randn(1, 5, 2, 256, generator=torch.Generator().manual_seed(0))
    cos, sin = module(q, torch.arange(5)[None])
    expected, _ = modeling.apply_rotary_pos_emb(q, q, cos, sin, unsqueeze_dim=2)
    pairs = len(module.inv_freq)
    for table in (
        rk.Table(cos[0, :, :pairs], sin[0, :, :pairs]),
        rk.Table.from_frequencies(module.inv_freq, 5, module.attention_scaling, device="cpu"),
    ):
        torch.testing.assert_close(rk.rope(q, None, table, torch.arange(5)[None])[0], expected)
