"""Rewrites each family's own way of stating its rotation into the usual keys.

Each step removes the keys that it has understood, so that any other is left to be refused.
"""

from __future__ import annotations

from collections.abc import Callable

from ropekit._config import spellings
from ropekit._config.model import Family, check_agreement
from ropekit._config.sections import is_by_layer, shares
from ropekit._config.source import (
    Config,
    find,
    flag,
    layer_count,
    listed,
    number,
    section,
    without_nulls,
)


def translate(family: Family, config: Config) -> None:
    for key, rewrite in _BY_KEY.items():
        if family.is_open and config.get(key):
            rewrite(family, config)
    for names, rewrite in _BY_FAMILY.items():
        if family.among(names):
            rewrite(family, config)


def _take(config: Config, names: dict[str, str]) -> Config:
    return {new: number(old, config.pop(old)) for old, new in names.items() if old in config}


def _set_scaling(config: Config, key: str, scaling: Config) -> None:
    if config.get("rope_scaling") or config.get("rope_parameters"):
        raise ValueError(f"the config states its scaling twice: by {key}, and as rope parameters")
    config["rope_scaling"] = scaling


def _gpt_oss(family: Family, config: Config) -> None:
    if missing := [key for key in spellings.GPT_OSS_YARN if key not in config]:
        raise ValueError(
            f"initial_context_length is part of a YaRN scaling that lacks {missing[0]}"
        )
    yarn = _take(config, spellings.GPT_OSS_YARN)
    yarn.update(rope_type="yarn", truncate=False)
    _set_scaling(config, "rope_scaling_factor", yarn if yarn["factor"] > 1 else {})


def _mistral(family: Family, config: Config) -> None:
    yarn = without_nulls(section(config, "yarn"))
    del config["yarn"]
    is_scaled = flag(yarn, "apply_scale", True)
    yarn.pop("apply_scale", None)
    if not is_scaled:
        yarn["attention_factor"] = 1
    elif (
        "qk_rope_head_dim" in config
    ):  # Latent attention may scale its softmax in the table's place.
        family.refuse("yarn.apply_scale")
    renamed = _take(yarn, spellings.MISTRAL_YARN)
    _set_scaling(config, "yarn", yarn | renamed | {"rope_type": "yarn"})


def _llama(family: Family, config: Config) -> None:
    del config["use_scaled_rope"]
    stated = section(config, "rope_scaling") or section(config, "rope_parameters")
    if stated.get("rope_type", stated.get("type")) == "llama3":
        return
    scaling = _take(config, spellings.LLAMA_SCALING)
    if not {"moe_args", "nope_layer_interval"} & set(config):
        scaling.setdefault("high_freq_factor", 4)  # Llama 3 fixes it, and Llama 4 does not.
    if missing := [key for key, name in spellings.LLAMA_SCALING.items() if name not in scaling]:
        raise ValueError(
            f"use_scaled_rope means Llama 3 scaling, whose factor the file omits: add"
            f" {' and '.join(missing)}, as in the rope_scaling of the model's config.json"
        )
    scaling |= spellings.LLAMA_CONSTANTS
    _set_scaling(config, "use_scaled_rope", scaling | {"rope_type": "llama3"})


def _deepseek_demo(family: Family, config: Config) -> None:
    if not family.name:
        raise ValueError(
            "a file with n_activated_experts leaves its YaRN scaling to DeepSeek's inference code:"
            " pass the model's config.json"
        )


def _without_latent_attention(family: Family, config: Config) -> None:
    """DeepSeek-VL2 and DeepSeek-OCR have plain heads."""
    if not flag(config, "use_mla", True):
        hidden, heads = find(config, spellings.HIDDEN_SIZE), find(config, spellings.HEADS)
        if not (hidden and heads):
            family.refuse("use_mla")
        config["qk_rope_head_dim"] = hidden // heads


def _chatglm(family: Family, config: Config) -> None:
    ratio = number("rope_ratio", config.pop("rope_ratio", 1))
    if ratio == 16:
        raise ValueError(
            "a rope_ratio of 16 divides the positions in ChatGLM2-6B-32K, and multiplies the base"
            " in later models, whose configs look the same: use Table.from_frequencies"
        )
    if (stated := config.get("rope_theta", 1e4)) != 1e4:
        check_agreement(family, "a base", 1e4 * ratio, {"rope_theta": stated})
    config["rope_theta"] = 1e4 * ratio


def _half_rotated(family: Family, config: Config) -> None:
    check_agreement(family, "a rotated share", 0.5, shares(config))
    config["partial_rotary_factor"] = 0.5


def _cohere2_moe(family: Family, config: Config) -> None:
    """transformers stores its rope_scaling, and does not apply it."""
    if config.get("rope_scaling") not in (None, {}, config.get("rope_parameters")):
        family.refuse("rope_scaling")


def _mistral4(family: Family, config: Config) -> None:
    """Its head_dim is the whole head, of which the share is implied."""
    rotated, rest = find(config, ["qk_rope_head_dim"]), find(config, ["qk_nope_head_dim"])
    if rotated and rest:
        config.setdefault("head_dim", rotated + rest)
        if "rope_scaling" not in config:
            config["partial_rotary_factor"] = rotated / (rotated + rest)


def _baichuan(family: Family, config: Config) -> None:
    if config.get("hidden_size") == 5120:
        family.refuse_unrotated(", as Baichuan-13B uses ALiBi")


def _internlm(family: Family, config: Config) -> None:
    rotary = without_nulls(section(config, "rotary"))
    config.pop("rotary", None)
    if "base" in rotary:
        config["rotary_base"] = rotary.pop("base")
    kind, factor = rotary.pop("type", "origin"), rotary.pop("scaling_factor", 1)
    if rotary or kind not in ("origin", "dynamic"):
        family.refuse(f"rotary.{next(iter(rotary), 'type')}")
    if kind == "dynamic":
        _set_scaling(config, "rotary", {"rope_type": "dynamic", "factor": factor})


def _dbrx(family: Family, config: Config) -> None:
    if (key := "attn_config.rope_theta") in config:
        base = number(key, config.pop(key))
        stated = section(config, "rope_parameters").get("rope_theta", config.get("rope_theta"))
        check_agreement(family, "a base", number("rope_theta", stated or base), {key: base})
        config["rope_theta"] = base


def _zamba2(family: Family, config: Config) -> None:
    hidden, heads = find(config, spellings.HIDDEN_SIZE), find(config, spellings.HEADS)
    if hidden and heads:
        config.setdefault("attention_head_dim", 2 * hidden // heads)
    if flag(config, "use_long_context"):
        config["max_position_embeddings"] = 16384


def _rotated_width_as_share(family: Family, config: Config) -> None:
    key = "rotary_dim" if family.name == "minimax_m2" else "qk_rope_head_dim"
    width, head_dim = find(config, [key]), find(config, ["head_dim"])
    if width and head_dim:
        config.setdefault("partial_rotary_factor", width / head_dim)
    if family.name == "deepseek_v4":
        config.setdefault("partial_rotary_factor", 64 / 512)


def _dots3(family: Family, config: Config) -> None:
    sizes = find(config, ["swa_head_dim"]), find(config, ["swa_qk_nope_head_dim"])
    if all(sizes):
        config.setdefault("swa_qk_rope_head_dim", sizes[0] - sizes[1])
    config.pop("partial_rotary_factor", None)  # qk_rope_head_dim replaces it.


def _mimo(family: Family, config: Config) -> None:
    """transformers has the published bases built in, and reads neither key."""
    if "swa_rope_theta" in config:
        sliding = section(section(config, "rope_parameters"), "sliding_attention")
        claim = {"swa_rope_theta": config.pop("swa_rope_theta")}
        check_agreement(family, "a sliding base", find(sliding, ["rope_theta"]) or 1e4, claim)
    if "swa_head_dim" in config:
        claim = {"swa_head_dim": config.pop("swa_head_dim")}
        check_agreement(family, "a head_dim", find(config, ["head_dim"]) or 192, claim)
    if "rope_parameters" not in config and "rope_theta" in config:
        check_agreement(family, "a base", 5e6, {"rope_theta": config.pop("rope_theta")})


def _olmo3(family: Family, config: Config) -> None:
    """Only full attention is scaled. transformers gives sliding layers 500,000 in any case."""
    if "rope_parameters" not in config:
        full = {"rope_theta": config.get("rope_theta", 5e5)} | section(config, "rope_scaling")
        config.pop("rope_scaling", None)
        config["rope_parameters"] = {"full_attention": full, "sliding_attention": {}}


def _ergo(family: Family, config: Config) -> None:
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    if not is_by_layer(rope):
        config.pop("rope_scaling", None)
        config["rope_parameters"] = {"sliding_attention": rope, "full_attention": None}


def _olmo_hybrid(family: Family, config: Config) -> None:
    if section(config, "rope_parameters").get("rope_theta", ...) is None:
        family.refuse_unrotated(", as rope_theta is null")


def _muse(family: Family, config: Config) -> None:
    """layer_rope_theta only says which layers rotate: by default, not every fourth from the end."""
    default = [index % 4 for index in reversed(range(layer_count(config)))]
    if "no_rope_layers" in config:
        family.refuse("no_rope_layers")
    config["no_rope_layers"] = listed(config, "layer_rope_theta") or default
    config.pop("layer_rope_theta", None)


_Rewrite = Callable[[Family, Config], None]
_BY_KEY: dict[str, _Rewrite] = {
    "initial_context_length": _gpt_oss,
    "yarn": _mistral,
    "use_scaled_rope": _llama,
    "n_activated_experts": _deepseek_demo,
}
_BY_FAMILY: dict[str, _Rewrite] = {
    "baichuan": _baichuan,
    "bamba chatglm": _half_rotated,
    "chatglm": _chatglm,
    "cohere2_moe": _cohere2_moe,
    "dbrx": _dbrx,
    "deepseek_v2": _without_latent_attention,
    "deepseek_v4 minimax_m2": _rotated_width_as_share,
    "dots3_note_text": _dots3,
    "ergo": _ergo,
    "internlm": _internlm,
    "mimo_v2_flash": _mimo,
    "mistral4": _mistral4,
    "muse_glimmer_text muse_spark_text": _muse,
    "olmo3": _olmo3,
    "olmo_hybrid": _olmo_hybrid,
    "zamba2": _zamba2,
}
