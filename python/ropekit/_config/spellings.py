"""The names under which configs state a rotation. Data only."""

from __future__ import annotations

import re
from typing import Any

# Each in order of priority.
TEXT_MODEL = ("text_config", "llm_config", "language_config", "thinker_config", "vlm_config")
HIDDEN_SIZE = ("hidden_size", "d_model", "n_embd", "dim")
HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads")
HEAD_DIM = (
    "head_dim", "attention_head_dim", "kv_channels", "head_size", "d_head", "dim_head",
    "hidden_size_per_head",
)  # fmt: skip
POSITIONS = (
    "max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length",
    "model_max_length", "max_context_length",
)  # fmt: skip
BASE = (
    "rope_theta", "rotary_emb_base", "rotary_embedding_base", "rope_base", "rotary_base",
    "rope_embedding_base", "rope_freq_base", "rope_freq_constant", "theta",
)  # fmt: skip
SHARE = (
    "partial_rotary_factor", "rope_pct", "rotary_pct", "rotary_percent", "rotary_percentage",
    "rotary_emb_fraction",
)  # fmt: skip
WIDTH = ("qk_rope_head_dim", "rotary_dim", "attn_rotary_emb")

# A family that transformers implements reads only the first spelling, but for these.
OWN_SPELLINGS: list[tuple[dict[str, tuple[str, ...]], str]] = [
    ({"rope_theta": ("rotary_emb_base",)}, "gpt_neox gpt_neox_japanese"),
    ({"rope_theta": ("rotary_embedding_base",)}, "seamless_m4t wav2vec2-bert wav2vec2-conformer"),
    ({"rope_theta": ()}, "codegen gptj modernbert modernbert-decoder olmo3 roformer"),
    ({"partial_rotary_factor": ("rotary_pct",)}, "gpt_neox gpt_neox_japanese"),
    ({"partial_rotary_factor": ()}, "cohere2_moe"),
    ({"head_dim": ("head_dim", "kv_channels")}, "jetmoe"),
    ({"head_dim": ("head_dim", "attention_head_dim")}, "zamba2"),
    ({"head_dim": ("attention_head_dim", "head_dim")}, "hunyuan_vl_text"),
    ({"head_dim": ()}, "roformer seamless_m4t wav2vec2-bert wav2vec2-conformer"),
    ({"num_attention_heads": ("num_attention_heads", "decoder_num_attention_heads")}, "moonshine"),
    ({"max_position_embeddings": ("max_position_embeddings", "max_seq_len")}, "dbrx"),
    (
        {"max_position_embeddings": ("max_position_embeddings", "model_max_length")},
        "bailing_hybrid",
    ),
    ({"num_attention_heads": ("speech_encoder_attention_heads",)}, "seamless_m4t"),
]

# Keys that tell layers apart, with the families besides the open ones that read them.
LAYER_KEYS = {
    "layer_rope_theta": "granite_swa granitemoe_swa",
    "no_rope_layers": "llama4_text muse_glimmer_text muse_spark_text smollm3",
    "rope_scaling_layers": "molmo2_text",
    "global_head_dim": "diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text",
    "swa_head_dim": "dots3_note_text",
    "swa_qk_rope_head_dim": "dots3_note_text",
}

# Sizes that one layer type has in place of the model's.
LAYER_SIZES = {
    "full_attention": {"global_head_dim": "head_dim"},
    "sliding_attention": {"swa_head_dim": "head_dim", "swa_qk_rope_head_dim": "qk_rope_head_dim"},
}

# Flat configs whose layer types differ. For each type: the key of its base, and whether
# rope_scaling applies to it (None: implementations disagree). In an open family the last type's key
# selects the row.
SPLITS: list[tuple[dict[str, tuple[str, bool | None]], str]] = [
    (
        {"full_attention": ("rope_theta", True),
         "sliding_attention": ("rope_local_base_freq", False)},
        "gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text",
    ),
    (
        {"sliding_attention": ("local_rope_theta", True),
         "full_attention": ("global_rope_theta", True)},
        "modernbert modernbert-decoder",
    ),
    ({"main": ("rope_theta", False), "compress": ("compress_rope_theta", True)}, "deepseek_v4"),
    ({"full_attention": ("rope_theta", True), "sliding_attention": ("swa_rope_theta", None)}, ""),
    (
        {"indexed_attention": ("rope_theta", True), "sliding_attention": ("swa_rope_theta", None)},
        "dots3_note_text",
    ),
]  # fmt: skip

# Layer types that take the parameters stored under another name.
LAYER_ALIASES = {
    "sliding_attention": "main",
    "compressed_sparse_attention": "compress",
    "heavily_compressed_attention": "compress",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
}
UNROTATED_LAYERS = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
# Hybrid models' own ways, in place of layer_types, to say which layers attend.
LAYER_PATTERNS = (
    "full_attention_interval", "full_attn_idxs", "attn_layer_indices", "attn_type_list",
    "block_types", "layer_group_size",
)  # fmt: skip

# Keys that turn rotation on or off, with the values for on. A family that transformers implements
# reads only those among its defaults.
_NAMES_OF_ROTATION = ("rotary", "rope", "rope_gpt_neox", "rope_gptj")
SWITCHES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("alibi", "use_alibi", "mla_use_nope"), (False,)),
    **dict.fromkeys(("rope", "rotary", "use_rope", "use_mem_rope", "use_rotary_pos_emb"), (True,)),
    **dict.fromkeys(("position_embedding_type", "position_embeddings_type"), _NAMES_OF_ROTATION),
}

# A key that matches BEARS is refused unless it is read, matches HARMLESS or has its NEUTRAL value.
BEARS = re.compile(
    r"(?<![a-z])((m|no|xd|long)?rope(?!r)|yarn|ntk|nope|xpos)|rotary|theta|alibi|inv_freq|"
    r"^(scaling_|attention_|low_freq_|high_freq_|short_|long_)?factor$|^beta_(fast|slow)$|^mscale|"
    r"^(compress_pos_emb|position_encoding_2d|positional_embedding_type|original_seq_len)$|"
    r"^(global|swa|sliding|local)_head_dim$",
    re.IGNORECASE,
)
HARMLESS = re.compile(
    # Which channels pair up, and which axis of the positions a column takes.
    r"interleave|neox_style|^rope_traditional$|^(mrope|xdrope)_section$|^use_mrope$|"
    # Other parts of the model.
    r"^(vision|visual|vit|image|audio|mm)_|nope_head_dim$|^rotary_value$|^llama_4_scaling_beta$|"
    # How the same table is computed, stored or validated.
    r"^(flash_rotary|apply_rope_fusion|rope_full_precision|rope_max_length|original_rope)$|"
    r"^(ignore_keys_at_rope_validation|finetuned|alibi_bias_max)$"
)
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("use_dynamic_ntk", "use_scaled_rope", "position_encoding_2d"), False),
    **dict.fromkeys(("rope_ratio", "rope_position_scale", "rope_condense_ratio"), 1),
    **dict.fromkeys(("rotary_scaling_factor", "attn_factor", "extrapolation_factor"), 1),
    "apply_yarn_scaling": True,
}

# The numbers among the rope parameters that each scaling type reads. Those of another type have no
# effect, here as in transformers.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "alpha"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_mscale", "long_mscale"),
    "proportional": ("factor",),
}
# "mrope" and "xdrope" name a layout of positions; "su" is LongRoPE's first name.
SCALING_ALIASES = {"mrope": "default", "su": "longrope", "xdrope": "dynamic"}
# Where 0 means "absent" to transformers too.
MAY_BE_ZERO = ("alpha", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# Parameters that only some families read, besides the open ones.
OWN_PARAMETERS = {
    "alpha": "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text",
    "short_mscale": "phimoe",
    "long_mscale": "phimoe",
}

# The scalings of models' original files, and what config.json calls their keys.
GPT_OSS_YARN = {
    "rope_scaling_factor": "factor",
    "initial_context_length": "original_max_position_embeddings",
    "rope_ntk_alpha": "beta_slow",
    "rope_ntk_beta": "beta_fast",
}
MISTRAL_YARN = {"alpha": "beta_slow", "beta": "beta_fast"}
LLAMA_SCALING = {"rope_scaling_factor": "factor", "rope_high_freq_factor": "high_freq_factor"}
LLAMA_CONSTANTS = {"low_freq_factor": 1, "original_max_position_embeddings": 8192}
