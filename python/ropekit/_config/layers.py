"""Picks out the layers that a table is for, each as a config with flat rope_parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ropekit._config import families, spellings
from ropekit._config.model import Family, check_keys
from ropekit._config.sections import is_by_layer
from ropekit._config.source import Config, layer_count, listed, number, section, without_nulls

_LISTS = ("layer_rope_theta", "no_rope_layers")


def select(
    family: Family, config: Config, layer_type: str | None, layer: int | None
) -> tuple[list[Config | None], bool]:
    """The layers that may be meant, with None for one that does not rotate, and whether all are."""
    by_index = [str(kind) for kind in listed(config, "layer_types")]
    kinds = layer_types(family, config)
    if layer_type is not None and kinds and layer_type not in kinds:
        raise ValueError(f"layer_type must be one of {', '.join(kinds)}, got {layer_type!r}")
    count = len(by_index) or _count(config)
    if layer is not None and layer >= (count or layer + 1):
        raise ValueError(f"layer must be less than {count}, got {layer}")
    indices = range(count or 1) if layer is None else [layer]
    meant: list[str | None] = [layer_type] if layer_type or not kinds else [*kinds]
    if not by_index:
        if layer is not None and any(key in config for key in spellings.LAYER_PATTERNS):
            raise ValueError(f"the config of {family} has no layer_types to tell a layer's type by")
        is_exact = layer_type is None and layer is None
        return [_layer(family, config, k, i) for k in meant for i in indices], is_exact
    pairs: list[tuple[str | None, int | None]]
    pairs = [(by_index[i], i) for i in indices if by_index[i] in meant]
    if layer is None:
        pairs += [(kind, None) for kind in meant if kind not in by_index]
    elif not pairs:
        raise ValueError(f"layer {layer} is of type {by_index[layer]}, not {layer_type}")
    return [_layer(family, config, *pair) for pair in pairs], True


def layer_types(family: Family, config: Config) -> list[str]:
    kinds = {str(kind) for kind in listed(config, "layer_types")}
    if not kinds and (family.among(families.ONLY_SLIDING) or _has_layer_sizes(config)):
        kinds = {"full_attention", "sliding_attention"}
    entries = _entries(config["rope_parameters"])
    if "layer_types" not in config and "main" in entries:
        kinds |= {alias for alias, name in spellings.LAYER_ALIASES.items() if name in entries}
    return sorted(kinds | set(entries))


def _has_layer_sizes(config: Config) -> bool:
    return any(key in config for sizes in spellings.LAYER_SIZES.values() for key in sizes)


def _count(config: Config) -> int:
    lengths = [len(listed(config, key)) for key in _LISTS]
    return max(lengths) or layer_count(config)


def _entries(rope: Config) -> Config:
    """Each layer type's parameters, or nothing if all share them."""
    if not is_by_layer(rope):
        return {}
    shared = ("rope_theta", "rope_type", "type", "partial_rotary_factor")
    return {k: v for k, v in rope.items() if isinstance(v, Mapping) or not (v or k in shared)}


def _layer(family: Family, config: Config, kind: str | None, index: int | None) -> Config | None:
    rope = _parameters(family, config["rope_parameters"], kind)
    if rope is None or not _type_rotates(family, config, kind, index):
        return None
    if index is not None:
        values = {key: _item(config, key, index) for key in _LISTS if key in config}
        if any(value in (0, None) for value in values.values()):
            return None
        if values.get("no_rope_layers", 1) != 1:
            number("each of no_rope_layers", values["no_rope_layers"])
        if "layer_rope_theta" in values:
            rope["rope_theta"] = number("each of layer_rope_theta", values["layer_rope_theta"])
        if "rope_scaling_layers" in config and index not in listed(config, "rope_scaling_layers"):
            rope["rope_type"] = "default"
    return config | _sizes(family, config, kind, index) | {"rope_parameters": rope}


def _item(config: Config, key: str, index: int) -> Any:
    values = listed(config, key)
    if index >= len(values):
        raise ValueError(f"{key} must have a value for each layer, got {len(values)}")
    return values[index]


def _parameters(family: Family, rope: Config, kind: str | None) -> Config | None:
    entries = _entries(rope)
    if not entries:
        return None if kind in spellings.UNROTATED_LAYERS else dict(rope)
    name = str(kind) if kind in entries else spellings.LAYER_ALIASES.get(str(kind), "")
    if name not in entries and kind not in spellings.UNROTATED_LAYERS:
        raise ValueError(f"rope_parameters have no entry for {kind} layers")
    if entries.get(name) is None:
        return None
    entry = section(entries, name)
    for key, value in without_nulls(rope).items():
        # Saved configs repeat these beside the entries, where they have no effect.
        if key not in entries and key not in entry and value != "default":
            family.refuse(f"{key} beside the entries of rope_parameters")
    return entry


def _type_rotates(family: Family, config: Config, kind: str | None, index: int | None) -> bool:
    if not family.among(families.ONLY_SLIDING):
        return True
    if "sliding_window" not in config and "sliding_window" in family.merged(families.DEFAULTS):
        if family.among("exaone4 exaone_moe"):
            return True
    elif kind == "sliding_attention":
        return True
    if family.name == "cohere2_moe" and config.get("prefix_dense_sliding_window_pattern", 1) == 1:
        if "mlp_layer_types" in config:
            return index is not None and _item(config, "mlp_layer_types", index) == "dense"
        key = "first_k_dense_replace"
        return index is not None and bool(config.get(key)) and index < number(key, config[key])
    return False


def _sizes(family: Family, config: Config, kind: str | None, index: int | None) -> Config:
    """The sizes that a layer has in place of the model's."""
    if "per_layer_config" not in config:
        names = spellings.LAYER_SIZES.get(str(kind), {})
        return {name: config[key] for key, name in names.items() if key in config}
    layers = section(config, "per_layer_config")
    if not all(str(key).isdecimal() for key in layers):
        raise ValueError("the keys of per_layer_config must be layer numbers")
    sizes = next((section(layers, key) for key in layers if int(key) == index), {})
    check_keys(family, sizes, spellings.WIDTH, spellings.BEARS)
    return without_nulls(sizes)
