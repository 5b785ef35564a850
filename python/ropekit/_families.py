"""What model families leave out of config.json, or spell their own way, by `model_type`."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

# A config may omit what equals its family's default, as a nested text_config often does. Families
# that are not listed have head_dim = hidden_size / num_attention_heads and rotate all of it.
_DEFAULTS: list[tuple[Config, str]] = [
    (
        {"head_dim": 64},
        """gpt_oss liquid_codec_decoder liquid_codec_encoder muse_spark_text neomme neucodec
        openai_privacy_filter qwen2_5_omni_dit voxtral_realtime_encoder xcodec2""",
    ),
    ({"head_dim": 80}, "timesfm2_5"),
    (
        {"head_dim": 128},
        """afmoe beam cohere2_moe cohere_asr_v2_decoder cosmos3_edge_text cwm dia_decoder
        dia_encoder ernie4_5 flint glm glm4 helium higgs_audio_v2 hrm_text hy_v3 kolibri1 kolibri1_1
        laguna lara_mini lfm3 llama4_text mellum minicpm5_moe minimax_m2 minimax_m3_vl_text
        ministral3 molmo2_text molmo3_text muse_glimmer_assistant muse_glimmer_text
        paddleocr_vl_text pe_audio_encoder pe_audio_video_encoder pe_video_encoder
        qwen2_5_omni_talker qwen3 qwen3_omni_moe_talker_code_predictor qwen3_vl_text seed_oss
        solar_open step3p5 zaya""",
    ),
    ({"head_dim": 192}, "mimo_v2_flash"),
    (
        {"head_dim": 256},
        """diffusion_gemma_text dory embedding_gemma2_text gemma gemma2 gemma3_text gemma3n_text
        gemma4_text gemma4_unified_text qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text
        qwen4_moe_text qwen4_text t5_gemma_module t5gemma2_decoder t5gemma2_text vaultgemma""",
    ),
    ({"rotary_pct": 0.25}, "gpt_neox qwen3_5_moe_text qwen3_5_text qwen3_next stablelm"),
    (
        {"rotary_pct": 0.5},
        """bamba dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe_text glmasr_encoder nemotron
        nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp persimmon phi
        recurrent_gemma""",
    ),
    ({"hidden_size": 4096, "num_attention_heads": 32}, "llama mistral"),
    (
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 131_072},
        "gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text",
    ),
    ({"global_rope_theta": 160_000, "local_rope_theta": 1e4}, "modernbert modernbert-decoder"),
]

# Older configs of these have no rope_theta, and mean 10,000. In any other it must be given.
_THETA_10000 = """codegen esm falcon gemma gemma2 gpt_neox gptj llama mistral phi phi3 qwen2
    stablelm"""

# These fill in a scaling, or parameters for each layer type, that rope_theta alone does not give.
_NEED_PARAMETERS = """apertus apertus1p5_text beam cosmos3_edge_text cwm diffusion_gemma_text dory
    dots3_note_text embedding_gemma2_text gemma4_text gemma4_unified_text gpt_oss higgs_audio_v2
    laguna lfm3 liquid_codec_decoder liquid_codec_encoder mellum mimo_v2_flash ministral3 mistral4
    mistral_large4_text moonshine_streaming muse_spark_text neomme openai_privacy_filter zaya"""

# Their modelling code orders or counts the frequencies in a way that the config does not state.
_OWN_FREQUENCIES = "clvp_encoder efficientloftr ernie4_5_vl_moe ernie4_5_vl_moe_text"


def complete(config: Config) -> Config:
    """The config with its family's defaults. Raises if no table can be told from it."""
    family = str(config.get("model_type"))
    if "patch_size" in config and "vocab_size" not in config:
        raise ValueError("this is a vision model's config: use Table.from_grid for its table")
    if family in _OWN_FREQUENCIES.split():
        raise ValueError(f"{family} has frequencies of its own: use Table.from_frequencies")
    if family in _NEED_PARAMETERS.split() and not {"rope_parameters", "rope_scaling"} & set(config):
        raise ValueError(f"the config of this {family} model has no rope_parameters")
    for defaults, families in _DEFAULTS:
        if family in families.split():
            config = defaults | config
    return config


def default_theta(config: Config) -> float:
    family = config.get("model_type")
    if family is not None and family not in _THETA_10000.split():
        raise ValueError(f"the config of this {family} model has no rope_theta")
    return 10_000.0


def parameters_by_layer(config: Config, rope: Config) -> dict[str, Any]:
    """Each layer type's parameters, where a flat config implies that they differ."""
    if "rope_local_base_freq" in config:
        local = {"rope_theta": config["rope_local_base_freq"]}
        return {"full_attention": rope, "sliding_attention": local}
    if "global_rope_theta" in config:
        local = {"rope_theta": config.get("local_rope_theta", config["global_rope_theta"])}
        full = {"rope_theta": config["global_rope_theta"]}
        return {"full_attention": rope | full, "sliding_attention": rope | local}
    if config.get("model_type") == "olmo3" and rope:
        return {"full_attention": rope, "sliding_attention": {}}
    return {}
