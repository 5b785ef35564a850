"""What some model families leave out of config.json, or spell their own way."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

# Families whose older configs have no rope_theta, and mean 10,000.
_THETA_10000 = frozenset({
    "codegen", "esm", "falcon", "gemma", "gemma2", "gpt_neox", "gptj", "llama", "mistral", "phi",
    "phi3", "qwen2", "stablelm",
})  # fmt: skip

_GEMMA3 = {"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4}

# A nested text_config often holds only what differs from its family's defaults.
_DEFAULTS: dict[str, Config] = {
    "gemma3_text": _GEMMA3 | {"max_position_embeddings": 131_072},
    "gemma3n_text": _GEMMA3,
    "llama": {"hidden_size": 4096, "num_attention_heads": 32},
    "mistral": {"hidden_size": 4096, "num_attention_heads": 32},
}


def complete(config: Config) -> Config:
    """The config with its family's defaults."""
    return _DEFAULTS.get(str(config.get("model_type")), {}) | config


def default_theta(config: Config) -> float:
    family = config.get("model_type")
    if family is not None and str(family) not in _THETA_10000:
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
