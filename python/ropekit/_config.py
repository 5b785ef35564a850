"""Finds a model's rotary parameters in its config, under the names that models publish."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ropekit import _families

MAX_CONFIG_BYTES = 64 << 20

_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_HIDDEN_SIZE = ("hidden_size", "d_model", "n_embd")
_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len")
_THETA = ("rope_theta", "rotary_emb_base", "rotary_embedding_base")
_FRACTION = ("partial_rotary_factor", "rope_pct", "rotary_pct")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
# Where 0 means "absent" to transformers too.
_MAY_BE_ZERO = ("alpha", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
_POSITIVE = (
    "factor", "attention_factor", "low_freq_factor", "high_freq_factor",
    "short_mscale", "long_mscale",
)  # fmt: skip

Config = dict[str, Any]


def read_parameters(source: Any, layer_type: str | None) -> tuple[str, dict[str, Any]]:
    """Returns the scaling type, and the fields of the C API's rk_rope_parameters."""
    config = _text_model(_load(source))
    config = _families.complete(config)
    rope = _rope_parameters(config, layer_type)
    config |= _layer_overrides(config, layer_type)

    theta = _find(rope, _THETA) or _find(config, _THETA) or _families.default_theta(config)
    fields: dict[str, Any] = {"rope_theta": theta, **_widths(config, rope)}
    fields["max_position_embeddings"] = _find(config, _POSITIONS, whole=True) or 0
    original = ("original_max_position_embeddings",)
    fields[original[0]] = _find(config, original, True) or _find(rope, original, True) or 0
    for name in _POSITIVE + _MAY_BE_ZERO:
        if name in rope and not (name in _MAY_BE_ZERO and rope[name] == 0):
            fields[name] = _number(name, rope[name])
    for name in ("short_factor", "long_factor"):
        if not isinstance(values := rope.get(name, []), list | tuple):
            raise ValueError(f"{name} must be a list of numbers, got {values!r:.60}")
        fields[name] = [_number(f"each of {name}", value) for value in values]
    if rope.get("truncate", True) not in (True, False):
        raise ValueError(f"truncate must be true or false, got {rope['truncate']!r:.60}")
    fields["no_truncate"] = not rope.get("truncate", True)
    return _scaling(rope), fields


def _load(source: Any) -> Config:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        return _without_nulls(source)
    if hasattr(source, "to_dict"):
        return _without_nulls(source.to_dict())
    if hasattr(source, "__dict__"):
        names = [name for name in dir(source) if not name.startswith("_")]
        return _without_nulls({name: getattr(source, name, None) for name in names})
    raise TypeError(
        f"config must be a dict, a config object or a path, got {type(source).__name__}"
    )


def _read_file(path: Path) -> Config:
    path = path / "config.json" if path.is_dir() else path
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than a config may be ({MAX_CONFIG_BYTES >> 20} MiB)")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return _without_nulls(config)


def _without_nulls(mapping: Mapping[str, Any]) -> Config:
    return {key: value for key, value in mapping.items() if value is not None}


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{key} must be an object, got {section!r:.60}")
    return section


def _text_model(config: Config) -> Config:
    """The language model's part of a multimodal config."""
    for key in _NESTED:
        if key in config:
            if isinstance(config[key], str | list | numbers.Number):
                raise ValueError(f"{key} must be an object, got {config[key]!r:.60}")
            return _text_model(_load(config[key]))
    return config


def _is_by_layer(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())


def _rope_parameters(config: Config, layer_type: str | None) -> Config:
    base = _section(config, "rope_parameters")
    rope = _section(config, "rope_scaling") or base
    if _is_by_layer(rope):
        by_layer = {k: v for k, v in rope.items() if v is None or isinstance(v, Mapping)}
    elif _is_by_layer(base):
        raise ValueError("rope_parameters differ by layer type: move rope_scaling into them")
    else:
        by_layer = _families.parameters_by_layer(config, _without_nulls(rope))
    if not by_layer:
        known = config.get("layer_types")
        if layer_type is not None and isinstance(known, list) and layer_type not in known:
            choices = ", ".join(sorted(set(map(str, known))))
            raise ValueError(f"layer_type must be one of {choices}, got {layer_type!r}")
        # Both may be present: a user adds rope_scaling to a file that has rope_parameters.
        kept = {key: base[key] for key in _THETA + _FRACTION if base.get(key) is not None}
        return kept | _without_nulls(rope)
    if layer_type is None and len(by_layer) == 1:
        (layer_type,) = by_layer
    if layer_type is None or layer_type not in by_layer:
        raise ValueError(
            f"this model's layers differ: layer_type must be one of {', '.join(sorted(by_layer))},"
            f" got {layer_type!r}"
        )
    parameters = by_layer[layer_type]
    if parameters is None:
        raise ValueError(f"this model's {layer_type} layers have no rotary embedding")
    return _without_nulls(parameters)


def _layer_overrides(config: Config, layer_type: str | None) -> Config:
    """The sizes that the layers of this type have in place of the model's."""
    if layer_type == "full_attention" and "global_head_dim" in config:
        return {"head_dim": config["global_head_dim"]}
    layers = {str(k).lstrip("0") or "0": v for k, v in _section(config, "per_layer_config").items()}
    keys = ("head_dim", "qk_rope_head_dim")
    kinds = config.get("layer_types", []) if layers else []
    if not isinstance(kinds, list | tuple):
        raise ValueError(f"layer_types must be a list, got {kinds!r:.60}")
    found = [
        {key: value for key, value in _section(layers, str(index)).items() if key in keys}
        for index, kind in enumerate(kinds)
        if layer_type in (kind, None)
    ]
    if any(overrides != found[0] for overrides in found):
        raise ValueError(f"layers of layer_type {layer_type!r} differ in their head width")
    return found[0] if found else {}


def _widths(config: Config, rope: Config) -> Config:
    if latent := _find(config, ("qk_rope_head_dim",), whole=True):
        return {"head_dim": latent}
    fraction = _find(rope, _FRACTION) or _find(config, _FRACTION)
    head_dim = _find(config, _HEAD_DIM, whole=True)
    if not fraction and (rotated := _find(config, ("rotary_dim",), whole=True)):
        if "rope_parameters" in config and head_dim not in (None, rotated):
            raise ValueError(
                f"rotary_dim is {rotated}, but rope_parameters rotate all {head_dim} channels: give"
                " them a partial_rotary_factor"
            )
        return {"head_dim": rotated}
    if head_dim is None:
        hidden, heads = _find(config, _HIDDEN_SIZE, True), _find(config, _HEADS, True)
        if hidden is None or heads is None:
            raise ValueError("the config needs head_dim, or hidden_size and num_attention_heads")
        head_dim = hidden // heads
    return {"head_dim": head_dim, "partial_rotary_factor": fraction or 1.0}


def _scaling(rope: Config) -> str:
    name = rope.get("rope_type", rope.get("type"))
    if name == "axial":
        raise ValueError("axial is the rope_type of a grid: use Table.from_grid for its table")
    if name is None and "factor" in rope:
        raise ValueError("the rope parameters have a factor but no rope_type")
    # Phi-3 was first published with these names for LongRoPE.
    if name in ("su", "yarn") and "long_factor" in rope:
        return "longrope"
    # These two name a layout of multi-axis positions, not a scaling.
    if name == "xdrope" and "alpha" in rope:
        return "dynamic"
    return "default" if name in (None, "mrope") else str(name)


def _find(config: Config, names: tuple[str, ...], whole: bool = False) -> Any:
    """The first of these keys' values, checked, or None."""
    return next((_number(name, config[name], whole) for name in names if name in config), None)


def _number(name: str, value: Any, whole: bool = False) -> float | int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < 2**63 or (whole and value != int(value)):
        kind = "integer" if whole else "finite number"
        raise ValueError(f"{name} must be a positive {kind}, got {value!r:.60}")
    return int(value) if whole else float(value)
