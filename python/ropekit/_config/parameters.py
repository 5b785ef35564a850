"""Reads one layer's config into the fields of the C API's rk_rope_parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ropekit._config import families, spellings
from ropekit._config.model import Family, check_agreement, check_keys
from ropekit._config.source import Config, find, flag, listed, number, without_nulls

_ORIGINAL = "original_max_position_embeddings"
_LISTS = ("short_factor", "long_factor")
_ANY_KEY = re.compile("")
_KNOWN = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate"),
    *("max_position_embeddings", _ORIGINAL, *_LISTS),
    *(name for names in spellings.SCALINGS.values() for name in names),
} - set(spellings.OWN_PARAMETERS)


class Rotation(NamedTuple):
    scaling: str
    fields: Config
    max_seq_len: int = 0  # A longer sequence has other frequencies, which the fields do not tell.


def read_layer(family: Family, config: Config, by_layer: bool, seq_len: int) -> Rotation:
    rope = without_nulls(config["rope_parameters"])
    scaling = _scaling(family, rope)
    names = [
        name
        for name in spellings.SCALINGS[scaling]
        if name in _KNOWN or family.reads(spellings.OWN_PARAMETERS[name])
    ]
    rope = {k: v for k, v in rope.items() if not (k in spellings.MAY_BE_ZERO and v == 0)}
    check_keys(family, rope, {*_KNOWN, *names}, _ANY_KEY)

    for key, needed_by in families.NEED_IN_EACH_ENTRY.items():
        if family.among(needed_by) and key not in rope:
            raise ValueError(f"each entry of the rope_parameters of {family} must have a {key}")

    fields = {name: number(name, rope[name]) for name in names if name in rope}
    fields |= {"rope_theta": _base(family, config, rope, by_layer), "seq_len": seq_len}
    fields |= _widths(family, config, rope, scaling, by_layer)
    # Unscaled, this is only the default number of rows, for which any spelling will do.
    own = spellings.POSITIONS if scaling == "default" else family.spellings(spellings.POSITIONS)
    fields["max_position_embeddings"] = find(config, own, whole=True) or 0
    if scaling in ("yarn", "llama3", "longrope"):
        # Phi-3's top-level key comes first, but has no effect on parameters by layer type.
        stated = rope if by_layer else rope | config
        fields[_ORIGINAL] = find(stated, [_ORIGINAL], whole=True) or 0
    if scaling == "yarn":
        fields["no_truncate"] = not _truncate(family, config["rope_parameters"], by_layer)
    if scaling == "longrope":
        fields |= {k: [number(f"each of {k}", v) for v in listed(rope, k)] for k in _LISTS}
        _check_phimoe(family, fields)
    if flag(config, "use_dynamic_ntk"):
        return _qwen_ntk(config, fields)
    return Rotation(scaling, fields)


def _scaling(family: Family, rope: Config) -> str:
    name = rope.get("rope_type", rope.get("type"))
    if name is None:
        if stray := [key for key in ("factor", *_LISTS) if key in rope]:
            raise ValueError(f"the rope parameters have a {stray[0]} but no rope_type")
        return "default"
    if name == "axial":
        raise ValueError("axial is the rope_type of a grid: use Table.from_grid for its table")
    if name == "yarn" and (
        family.among("phi3 phi4_multimodal") or (family.is_open and "long_factor" in rope)
    ):
        return "longrope"  # Phi-3 was first published with this name for it.
    if name == "deepseek_yarn" and family.name == "sarvam_mla":
        return "yarn"
    scaling = spellings.SCALING_ALIASES.get(str(name), str(name))
    if scaling not in spellings.SCALINGS:
        choices = ", ".join(map(repr, spellings.SCALINGS))
        raise ValueError(f"rope_type must be {choices}, got {scaling!r:.60}")
    return scaling


def _claims(config: Config, names: tuple[str, ...], skip: tuple[str, ...] = ()) -> Config:
    return {name: number(name, config[name]) for name in names if name in config.keys() - skip}


def _base(family: Family, config: Config, rope: Config, by_layer: bool) -> float:
    own = family.spellings(spellings.BASE)
    inner = find(rope, ["rope_theta"])
    base: float = inner or find(config, own) or _default_base(family, config)
    if not (inner and by_layer):
        # The parameters' own base replaces the top-level key that the family would read.
        replaced = (*own[:1], "rope_theta") if inner else ()
        check_agreement(family, "a base", base, _claims(config, spellings.BASE, replaced))
    return base


def _default_base(family: Family, config: Config) -> float:
    if not family.name or family.among(families.OPEN_WITH_BASE_10000):
        return 1e4
    if base := family.lookup(families.BASES):
        return float(base)
    parts = [
        key
        for key, part in config.items()
        if isinstance(part, Mapping) and re.search("'rope_(theta|parameters)'", repr(part))
    ]
    if parts := [key for key in parts if key != "rope_parameters"]:
        raise ValueError(f"{family} rotates in its parts: pass the config's {' or '.join(parts)}")
    raise ValueError(
        f"the config of {family} states no rotary base: either the model does not rotate, or its"
        " code holds the frequencies, for Table.from_frequencies"
    )


def _widths(family: Family, config: Config, rope: Config, scaling: str, by_layer: bool) -> Config:
    stated = {key: config[key] for key in spellings.WIDTH if key in config}
    if stated.get("qk_rope_head_dim") == 0:
        family.refuse_unrotated(", as qk_rope_head_dim is 0")
    defaults = family.merged(families.DEFAULTS)
    own = [key for key in spellings.WIDTH if family.is_open or key in defaults]
    if not family.is_open and own and own[0] not in stated:
        family.refuse(f"a null {own[0]}")
    width = find(config, own, whole=True)
    head_dim = _head_dim(family, config, width)
    share = _share(family, config, rope, scaling, by_layer)
    if width and (family.is_open or family.among("codegen dots3_note_text gptj")):
        if scaling == "proportional":
            family.refuse(f"{own[0]} beside proportional scaling")
        if share not in (None, 1) and family.name != "dots3_note_text":
            stated["the rotated share of head_dim"] = int(head_dim * share) if head_dim else share
        head_dim, share = width, 1
    if head_dim is None:
        raise ValueError("the config needs head_dim, or hidden_size and num_attention_heads")
    share = share or 1.0
    rotated = head_dim if scaling == "proportional" else int(head_dim * share)
    check_agreement(family, "a rotated width", rotated, stated)
    return {"head_dim": head_dim, "partial_rotary_factor": share}


def _head_dim(family: Family, config: Config, latent: int | None) -> int | None:
    names = () if family.among(families.IGNORE_HEAD_DIM) else family.spellings(spellings.HEAD_DIM)
    head_dim: int | None = find(config, names, whole=True)
    if head_dim is None and latent and not family.is_open:
        return latent
    if head_dim is None:
        own = family.merged(spellings.OWN_SPELLINGS).get(spellings.HEADS[0], spellings.HEADS)
        hidden, heads = find(config, spellings.HIDDEN_SIZE, True), find(config, own, True)
        return hidden // heads if hidden and heads else None
    return head_dim


def _share(
    family: Family, config: Config, rope: Config, scaling: str, by_layer: bool
) -> float | None:
    """The rotated share of a head, or None if nothing states it."""
    own = family.spellings(spellings.SHARE)
    inner = find(rope, ["partial_rotary_factor"])
    claims = _claims(config, spellings.SHARE, (*own[:1], spellings.SHARE[0]) if inner else ())
    if by_layer and not family.reads("deepseek_v4 ergo"):
        own = ()
    share: float | None = inner or find(config, own)
    if scaling == "default" and not family.reads(families.PARTIAL):
        claims |= {"partial_rotary_factor": inner} if inner else _claims(config, own)
        share = None
    check_agreement(family, "a rotated share", share or 1, claims)
    return share


def _truncate(family: Family, rope: Config, by_layer: bool) -> bool:
    truncate = flag(rope, "truncate", True)
    if by_layer and not truncate and not family.is_open:  # transformers reads it only when flat.
        family.refuse("truncate in one layer type's parameters")
    return truncate


def _check_phimoe(family: Family, fields: Config) -> None:
    context = fields[_ORIGINAL] or fields["max_position_embeddings"]
    differ = fields["long_factor"] != fields["short_factor"]
    if family.name == "phimoe" and fields["seq_len"] > context and differ:
        raise ValueError(
            f"past {context} tokens {family} takes long_factor in its published code, and"
            " short_factor in transformers: use Table.from_frequencies"
        )


def _qwen_ntk(config: Config, fields: Config) -> Rotation:
    """The first Qwen stretches its base by 1, 3, 7, ... each time that the sequence doubles."""
    context = number("seq_length", config.get("seq_length"), whole=True)
    doublings = (max(fields["seq_len"] - 1, 0) // context).bit_length()
    return Rotation("dynamic", fields | {"alpha": 2.0 ** (doublings + 1) - 1}, context << doublings)
