"""Gathers a config's bases and scaling in `rope_parameters`, by layer type where those differ."""

from __future__ import annotations

from collections.abc import Mapping

from ropekit._config import families, spellings
from ropekit._config.model import Family
from ropekit._config.source import Config, find, layer_count, listed, section, without_nulls


def gather(family: Family, config: Config) -> None:
    if family.reads("step3p5 ultrabert"):
        _lists_by_layer(family, config)
    if family.reads("llama4_text smollm3"):
        _unrotated_interval(config)
    _split(family, config)
    _one_section(family, config)


def is_by_layer(rope: Config) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())


def shares(config: Config) -> Config:
    return {key: config[key] for key in spellings.SHARE if key in config}


def _unrotated_interval(config: Config) -> None:
    names = ("no_rope_layer_interval", "nope_layer_interval")
    if interval := find(config, names, whole=True):
        default = [(index + 1) % interval for index in range(layer_count(config) or 1)]
        config.setdefault("no_rope_layers", default)
        for name in names:
            if config.get(name) == interval:
                del config[name]
    if "attention_chunk_size" in config and (rotates := listed(config, "no_rope_layers")):
        kinds = ["chunked_attention" if each else "full_attention" for each in rotates]
        config.setdefault("layer_types", kinds)


def _lists_by_layer(family: Family, config: Config) -> None:
    """A base, and perhaps a share, for each layer. Layers of one type must agree."""
    if family.name != "step3p5" and not isinstance(config.get("rope_theta"), list | tuple):
        return
    kinds = [str(kind) for kind in listed(config, "layer_types")]
    lists = {"rope_theta": config.pop("rope_theta", 1e4)}
    if "partial_rotary_factors" in config:
        lists["partial_rotary_factor"] = config.pop("partial_rotary_factors")
    if all(listed(config, "use_rope_layers")):
        config.pop("use_rope_layers", None)
    if is_by_layer(section(config, "rope_parameters")):
        return
    scaled = ["full_attention"] if family.name == "step3p5" else kinds
    if config.get("yarn_only_types") == scaled or "rope_scaling" not in config:
        config.pop("yarn_only_types", None)
    scaling = section(config, "rope_scaling")
    if "rope_parameters" in config or (scaling and family.name == "ultrabert"):
        family.refuse("rope_scaling" if scaling else "a flat rope_parameters")
    config.pop("rope_scaling", None)
    by_type: dict[str, Config] = {kind: {} for kind in kinds or ["full_attention"]}
    for name, values in lists.items():
        if not isinstance(values, list | tuple):
            values = [values] * (len(kinds) or 1)
        elif not 0 < len(kinds) <= len(values):
            raise ValueError(f"a list of {name} needs layer_types, and a value for each of them")
        for kind, value in zip(kinds or by_type, values, strict=False):
            if by_type[kind].setdefault(name, value) != value:
                raise ValueError(f"{kind} layers differ in {name}: use Table.from_frequencies")
    config["rope_parameters"] = {k: v | scaling if k in scaled else v for k, v in by_type.items()}


def _split(family: Family, config: Config) -> None:
    """Gives each layer type its parameters, where a flat config has a base for each."""
    for types, names in spellings.SPLITS:
        keys = [key for key, _ in types.values()]
        if family.among(names) or (family.is_open and keys[-1] in config):
            break
    else:
        return
    bases = {key: config.pop(key) for key in keys if key in config}
    bases.setdefault("rope_theta", family.lookup(families.BASES))
    stated, scaling = section(config, "rope_parameters"), section(config, "rope_scaling")
    if is_by_layer(stated) or is_by_layer(scaling):
        by_type = stated or config.pop("rope_scaling")
        if missing := [kind for kind in types if kind not in by_type and not family.is_open]:
            raise ValueError(f"the rope_parameters of {family} have no {missing[0]}")
        for kind, (key, _) in types.items():
            if by_type.get(kind) is not None or not family.is_open:
                if family.among("deepseek_v4 dots3_note_text"):  # As in any other family.
                    key = "rope_theta"
                by_type[kind] = {"rope_theta": bases.get(key)} | section(by_type, kind)
        config["rope_parameters"] = by_type
        return
    if stated and (scaling or not family.reads("deepseek_v4")):
        family.refuse("a flat rope_parameters")
    config.pop("rope_scaling", None)
    rope, by_type = without_nulls(scaling or stated), {}
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    for kind, (key, scaled) in types.items():
        if scaled is None and rope and (is_scaled or not family.is_open):
            family.refuse(f"{key} beside rope_scaling")
        base = bases.get(key, bases.get("global_rope_theta"))  # ModernBERT's local one may be null.
        shared = rope if scaled else {name: rope[name] for name in shares(rope) if family.is_open}
        by_type[kind] = {"rope_theta": base} | shared
    if "compress" in by_type:
        claims = {name: rope[name] for name in ("rope_theta", *spellings.SHARE) if name in rope}
        if claims:
            family.refuse(f"{next(iter(claims))} in flat rope parameters")
        if rope.get("rope_type", rope.get("type")) == "yarn":
            by_type["compress"].setdefault("attention_factor", 1)
    config["rope_parameters"] = by_type


def _one_section(family: Family, config: Config) -> None:
    """Leaves rope_parameters alone of the two sections. Users add rope_scaling beside it."""
    stated, scaling = section(config, "rope_parameters"), section(config, "rope_scaling")
    config.pop("rope_scaling", None)
    if scaling and is_by_layer(stated) and not is_by_layer(scaling):
        raise ValueError("rope_parameters differ by layer type: move rope_scaling into them")
    if scaling and not is_by_layer(scaling):
        kept = {k: stated[k] for k in ("rope_theta", "partial_rotary_factor") if stated.get(k)}
        usual = {"rope_theta": family.lookup(families.BASES), "partial_rotary_factor": 1}
        lost = [k for k in kept if k not in scaling and config.get(k, usual[k]) != kept[k]]
        if lost and not family.is_open:
            raise ValueError(
                f"in transformers rope_scaling replaces rope_parameters, whose {lost[0]} is then"
                " lost: move the scaling into rope_parameters"
            )
        scaling |= {key: value for key, value in kept.items() if scaling.get(key) is None}
    rope = scaling or stated or family.merged(families.PARAMETERS)
    if not rope and family.among(families.NEED_PARAMETERS):
        raise ValueError(f"the config of {family} has no rope_parameters")
    if rope and family.among(families.UNSCALED):
        family.refuse("rope_scaling" if scaling else "rope_parameters")
    if family.among(families.BY_LAYER_TYPE) and not is_by_layer(rope):
        raise ValueError(f"the rope_parameters of {family} must have an entry for each layer type")
    config["rope_parameters"] = rope
