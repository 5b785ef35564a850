"""The rotary keys of published files, with figures from each model's own code."""

import json

import numpy as np
import pytest

import ropekit as rk

FULL, SLIDING = "full_attention", "sliding_attention"
HEADS = {"hidden_size": 4096, "num_attention_heads": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}

DEEPSEEK_V4 = {
    "model_type": "deepseek_v4", "head_dim": 512, "qk_rope_head_dim": 64, "rope_theta": 1e4,
    "compress_rope_theta": 160000, "rope_scaling": {"type": "yarn", "factor": 16, "beta_fast": 32,
    "beta_slow": 1, "original_max_position_embeddings": 65536},
}  # fmt: skip
QWEN = {
    "model_type": "qwen", "kv_channels": 128, "rotary_emb_base": 1e4, "rotary_pct": 1.0,
    "use_dynamic_ntk": True, "use_logn_attn": True, "seq_length": 8192,
}  # fmt: skip
GPT_OSS = {
    "head_dim": 64, "rope_theta": 150000, "rope_scaling_factor": 32, "initial_context_length": 4096,
    "rope_ntk_alpha": 1, "rope_ntk_beta": 32,
}  # fmt: skip
YARN = {"factor": 36, "original_max_position_embeddings": 8192, "alpha": 1, "beta": 32}
MISTRAL = {"qk_rope_head_dim": 64, "rope_theta": 1e4, "yarn": YARN | {"apply_scale": False}}
LLAMA = {"dim": 4096, "n_heads": 32, "rope_theta": 5e5, "use_scaled_rope": True}
LLAMA4 = LLAMA | {"n_layers": 8, "nope_layer_interval": 4, "attention_chunk_size": 8192}
CHATGLM = {"model_type": "chatglm", "kv_channels": 128, "rope_ratio": 500, "original_rope": True}
GRANITE = {
    "model_type": "granite_swa", "head_dim": 32, "layer_types": [FULL, SLIDING],
    "layer_rope_theta": [1e4, 1e6],
}  # fmt: skip
GEMMA4 = {
    "model_type": "gemma4_text", "head_dim": 256, "layer_types": [SLIDING, FULL],
    "rope_parameters": {SLIDING: {"rope_theta": 1e4}, FULL: {"rope_type": "proportional",
    "rope_theta": 1e6, "partial_rotary_factor": 0.25}},
}  # fmt: skip
VOXTRAL = {"model_type": "voxtral", "text_config": {"hidden_size": 3072, "num_attention_heads": 32}}
MIMO = {
    "model_type": "mimo_v2_flash", "head_dim": 192, "swa_head_dim": 192, "rope_theta": 5e6,
    "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334,
}  # fmt: skip
STEP = {
    "model_type": "step3p5", "head_dim": 128, "layer_types": [FULL, SLIDING, SLIDING],
    "rope_theta": [5e6, 1e4, 1e4], "partial_rotary_factors": [0.5, 1, 1], "use_rope_layers": [],
    "yarn_only_types": [FULL], "rope_scaling": LLAMA3 | {"factor": 2,
    "original_max_position_embeddings": 131072},
}  # fmt: skip
DBRX = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "attn_config": {"rope_theta": 5e5}}
PHI3_SMALL = {"model_type": "phi3small", "rope_embedding_base": 1e6, "rope_position_scale": 1.0}
INTERNLM = HEADS | {"model_type": "internlm", "max_position_embeddings": 2048}
NOMIC = {
    "model_type": "nomic_bert", "n_embd": 768, "n_head": 12, "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_scaling_factor": None,
}  # fmt: skip
MODERNBERT = {
    "model_type": "modernbert", "hidden_size": 768, "num_attention_heads": 12,
    "global_rope_theta": 160000, "local_rope_theta": 1e4, "position_embedding_type": "absolute",
}  # fmt: skip
COHERE2 = HEADS | {"model_type": "cohere2", "rope_theta": 5e4, "rotary_pct": 1.0}
BY_LAYER = {
    "model_type": "gemma3_text", "max_position_embeddings": 8192, "rope_parameters": {
    FULL: {"rope_type": "yarn", "factor": 4, "rope_theta": 1e4}, SLIDING: {"rope_theta": 1e4}},
}  # fmt: skip


def plain(base, pairs):
    return pairs, base ** (1 / pairs - 1), 1


def summary(config, **options):
    """The number of pairs, the last frequency and cos[0]."""
    table = rk.Table.from_config(config, 2, **options)
    return table.cos.shape[1], np.arctan2(table.sin[1, -1], table.cos[1, -1]), table.cos[0, 0]


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (DEEPSEEK_V4, {"layer_type": "main"}, (32, 1.33e-4, 1)),
        (DEEPSEEK_V4, {"layer_type": SLIDING}, (32, 1.33e-4, 1)),
        (DEEPSEEK_V4, {"layer_type": "compress"}, (32, 5.68e-7, 1)),
        (DEEPSEEK_V4, {"layer_type": "heavily_compressed_attention"}, (32, 5.68e-7, 1)),
        (QWEN, {"seq_len": 8192}, (64, 1.15e-4, 1)),
        (QWEN, {"seq_len": 8193}, (64, 3.85e-5, 1)),
        (QWEN, {"seq_len": 16384}, (64, 3.85e-5, 1)),
        (QWEN, {"seq_len": 16385}, (64, 1.65e-5, 1)),
        (QWEN | {"use_dynamic_ntk": False}, {"seq_len": 16384}, (64, 1.15e-4, 1)),
        (GPT_OSS, {}, (32, 3.02e-7, 1.3466)),
        (MISTRAL, {}, (32, 3.70e-6, 1)),
        ({"head_dim": 64, "rope_theta": 1e4, "yarn": YARN}, {}, (32, 3.70e-6, 1.3584)),
        (LLAMA | {"rope_scaling_factor": 8}, {}, (64, 3.07e-7, 1)),
        (LLAMA | {"rope_scaling": LLAMA3 | {"factor": 8}, "max_seq_len": 8192}, {},
         (64, 3.07e-7, 1)),
        (LLAMA | {"use_scaled_rope": False}, {}, (64, 2.46e-6, 1)),
        (LLAMA4 | {"rope_scaling_factor": 16, "rope_high_freq_factor": 1}, {}, (64, 1.534e-7, 1)),
        ({"dim": 4096, "n_heads": 32}, {}, plain(1e4, 64)),
        (CHATGLM, {}, plain(5e6, 32)),
        (CHATGLM | {"rope_theta": 1e4}, {}, plain(5e6, 32)),
        (CHATGLM | {"rope_ratio": None}, {}, plain(1e4, 32)),
        (GRANITE, {"layer_type": FULL}, (16, 1.78e-4, 1)),
        (GRANITE, {"layer_type": SLIDING}, (16, 2.37e-6, 1)),
        ({"head_dim": 64, "rope_base": 500000}, {}, plain(5e5, 32)),
        (GEMMA4, {"layer_type": FULL}, (256, 0, 1)),
        (GEMMA4, {"layer_type": SLIDING}, plain(1e4, 128)),
        (VOXTRAL, {}, plain(1e8, 64)),
        (MIMO, {"layer_type": FULL}, plain(5e6, 32)),
        (MIMO, {"layer_type": SLIDING}, plain(1e4, 32)),
        (MIMO | {"model_type": "mimo_v2", "rope_theta": 1e7}, {"layer_type": FULL}, plain(1e7, 32)),
        (MIMO | {"model_type": "mimo_v2"}, {"layer_type": SLIDING}, plain(1e4, 32)),
        (STEP, {"layer_type": FULL}, (32, 1.619e-7, 1)),
        (STEP, {"layer": 2}, plain(1e4, 64)),
        (DBRX, {}, plain(5e5, 64)),
        (HEADS | PHI3_SMALL, {}, plain(1e6, 64)),
        (HEADS | {"model_type": "baichuan"}, {}, plain(1e4, 64)),
        (INTERNLM, {}, plain(1e4, 64)),
        (INTERNLM | {"rotary": {"base": 1e4, "type": "dynamic"}}, {"seq_len": 4096},
         (64, 5.77e-5, 1)),
        (NOMIC, {}, plain(1e3, 32)),
        (MODERNBERT, {"layer_type": FULL}, plain(16e4, 32)),
        (COHERE2, {"layer_type": SLIDING}, plain(5e4, 64)),
        (COHERE2, {}, plain(5e4, 64)),
    ],
)  # fmt: skip
def test_tables(config, options, expected):
    pairs, frequency, scale = summary(config, **options)
    assert pairs == expected[0]
    assert frequency == pytest.approx(expected[1], rel=5e-3)
    assert scale == pytest.approx(expected[2], abs=1e-4)


@pytest.mark.parametrize(
    ("original", "scaling"),
    [
        (GPT_OSS, {"type": "yarn", "factor": 32, "truncate": False,
                   "original_max_position_embeddings": 4096}),
        (MISTRAL, {"type": "yarn", "factor": 36, "attention_factor": 1,
                   "original_max_position_embeddings": 8192}),
        (LLAMA | {"rope_scaling_factor": 32},
         LLAMA3 | {"factor": 32, "original_max_position_embeddings": 8192}),
    ],
)  # fmt: skip
def test_an_original_file_gives_the_table_of_its_config_json(tmp_path, original, scaling):
    (tmp_path / "params.json").write_text(json.dumps(original))
    table = rk.Table.from_config(tmp_path, 64)
    config = {"head_dim": 2 * table.cos.shape[1], "rope_theta": original["rope_theta"]}
    expected = rk.Table.from_config(config | {"rope_scaling": scaling}, 64)
    np.testing.assert_array_equal(table.sin, expected.sin)


def test_a_layers_number_needs_layer_types_in_a_hybrid():
    with pytest.raises(ValueError, match="has no layer_types"):
        summary({"model_type": "qwen3_next", "full_attention_interval": 4}, layer=0)


def test_qwens_table_ends_where_its_base_changes():
    lengths = [len(rk.Table.from_config(QWEN, seq_len=n).cos) for n in (None, 8193, 16385)]
    assert lengths == [8192, 16384, 32768]


def test_a_top_level_original_context_has_no_effect_on_parameters_by_layer():
    config = BY_LAYER | {"original_max_position_embeddings": 512}
    tables = [rk.Table.from_config(each, 9, FULL).sin for each in (config, BY_LAYER)]
    np.testing.assert_array_equal(*tables)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (HEADS | {"model_type": "nemotron_h", "rope_theta": 1e4}, {}),
        (HEADS | {"model_type": "falcon", "alibi": True, "rope_theta": 1e4}, {}),
        (HEADS | {"model_type": "bert"}, {}),
        (HEADS | {"model_type": "esm", "rope_theta": 1e4}, {}),
        (HEADS | {"model_type": "zamba2", "rope_theta": 1e4}, {}),
        (HEADS | {"model_type": "granitemoehybrid", "position_embedding_type": "nope"}, {}),
        (HEADS | {"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, {}),
        (HEADS | {"model_type": "baichuan", "hidden_size": 5120, "num_attention_heads": 40}, {}),
        (HEADS | {"position_embedding_type": "alibi"}, {}),
        ({"model_type": "mpt", "d_model": 4096, "n_heads": 32, "attn_config": {"alibi": True}}, {}),
        ({"model_type": "kimi_linear", "qk_rope_head_dim": 64, "rope_theta": 1e4}, {}),
        (COHERE2, {"layer_type": FULL}),
        (HEADS | {"model_type": "llama4_text", "no_rope_layers": []}, {"layer_type": FULL}),
        (HEADS | {"model_type": "smollm3"}, {"layer": 3}),
        (HEADS | {"model_type": "qwen3_next"}, {"layer_type": "linear_attention"}),
    ],
)
def test_what_does_not_rotate(config, options):
    with pytest.raises(ValueError, match="not rotate") as raised:
        summary(config, **options)
    assert "rope_theta" not in str(raised.value).removesuffix("as rope_theta is null")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA, "Llama 3 scaling, whose factor the file omits: add rope_scaling_factor,"),
        (LLAMA4, "add rope_scaling_factor and rope_high_freq_factor,"),
        (HEADS | {"model_type": "llama", "partial_rotary_factor": 0.5}, "^partial_rotary_factor"),
        (DEEPSEEK_V4, "layer_type must be one of compress, .*main"),
        (CHATGLM | {"rope_ratio": 16}, "divides the positions in ChatGLM2-6B-32K"),
        (CHATGLM | {"rope_parameters": {"rope_theta": 1e4}}, "^rope_parameters bears"),
        (CHATGLM | {"position_encoding_2d": True}, "^position_encoding_2d bears"),
        (MISTRAL | {"yarn": YARN}, "^yarn.apply_scale bears"),
        (GPT_OSS | {"rope_ntk_beta": None}, "lacks rope_ntk_beta"),
        (DBRX | {"rope_parameters": {"rope_theta": 1e4}}, "^attn_config.rope_theta is 500000"),
        (MIMO | {"swa_rope_theta": 2e4}, "^swa_rope_theta is 20000"),
        (HEADS | PHI3_SMALL | {"rope_position_scale": 0.5}, "^rope_position_scale bears"),
        ({"dim": 7168, "qk_rope_head_dim": 64, "n_activated_experts": 8}, "model's config.json"),
    ],
)  # fmt: skip
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        summary(config)
