"""Finds the language model in a config, and what its family implies."""

from __future__ import annotations

import numbers
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from ropekit._config import families, spellings
from ropekit._config.source import Config, load, without_nulls

T = TypeVar("T")

_ATTENTION_SECTION = re.compile(r"(attn|attention)_(config|cfg)")


@dataclass(frozen=True)
class Family:
    name: str  # model_type, or empty

    def __str__(self) -> str:
        return f"this {self.name} model" if self.name else "this model"

    def among(self, names: str) -> bool:
        return self.name in names.split()

    def lookup(self, table: Mapping[T, str]) -> T | None:
        return next((value for value, names in table.items() if self.among(names)), None)

    def merged(self, rows: Iterable[tuple[Mapping[str, T], str]]) -> dict[str, T]:
        return {k: v for values, names in rows if self.among(names) for k, v in values.items()}

    @property
    def is_open(self) -> bool:
        """Whether its code is unknown, so that its keys are taken at their word."""
        return self.lookup(families.BASES) is None

    def reads(self, readers: str) -> bool:
        return self.is_open or self.among(readers)

    def spellings(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Which of these names of one value the family reads."""
        own = self.merged(spellings.OWN_SPELLINGS)
        return own.get(names[0], names if self.is_open else names[:1])

    def refuse(self, key: str) -> NoReturn:
        raise ValueError(
            f"{key} bears on the rotation, and what {self} makes of it is not known:"
            " use Table.from_frequencies"
        )

    def refuse_unrotated(self, reason: str = "") -> NoReturn:
        raise ValueError(f"{self} does not rotate: it has no rotary embedding{reason}")


def text_model(config: Config) -> tuple[Family, Config]:
    """The language model's part of a config, with its family's defaults and without nulls."""
    family = Family(str(config.get("model_type") or ""))
    for key in spellings.TEXT_MODEL:
        if (part := config.get(key)) is not None:
            if isinstance(part, str | list | numbers.Number):
                raise ValueError(f"{key} must be an object, got {part!r:.60}")
            part = family.merged(families.TEXT_DEFAULTS) | load(part)
            return text_model(part | {"model_type": part.get("model_type") or _text_family(family)})
    _check_not_vision(family, config)
    inner = Family(_text_family(family))
    if not inner.is_open and {"hidden_size", "head_dim"} & set(config):
        family = inner  # Early multimodal configs were flat.
    if family.among(families.OWN_FREQUENCIES) or inner.among(families.OWN_FREQUENCIES):
        raise ValueError(f"{family} has frequencies of its own: use Table.from_frequencies")
    for key, names in families.NEVER_NULL.items():
        if family.among(names) and config.get(key, ...) is None:
            family.refuse(f"a null {key}")
    # A null turns a default off: a null head_dim is hidden_size / num_attention_heads.
    config = family.merged(families.DEFAULTS) | _with_attention_keys(config)
    config["layer_types"] = config.get("layer_types") or config.get("layers_block_type")
    _take_switches(family, config)
    return family, {k: v for k, v in without_nulls(config).items() if not isinstance(v, list) or v}


def _text_family(parent: Family) -> str:
    return parent.lookup(families.TEXT_FAMILIES) or (parent.name and f"{parent.name}_text")


def _with_attention_keys(config: Config) -> Config:
    """Adds the rotary keys of a section such as attn_config, as "attn_config.rope_theta"."""
    return config | {
        f"{name}.{key}": value
        for name, part in config.items()
        if isinstance(part, Mapping) and _ATTENTION_SECTION.fullmatch(str(name))
        for key, value in part.items()
        if spellings.BEARS.search(str(key))
    }


def _check_not_vision(family: Family, config: Config) -> None:
    has_patches = any(config.get(key) for key in ("patch_size", "spatial_patch_size"))
    if family.is_open and "vocab_size" not in config and (has_patches or "vision" in family.name):
        raise ValueError("this is a vision model's config: if it rotates, use Table.from_grid")


def _take_switches(family: Family, config: Config) -> None:
    """Removes the keys that turn rotation on or off, and raises if it is off."""
    defaults, turned_on = family.merged(families.DEFAULTS), False
    for key in list(config):
        on = spellings.SWITCHES.get(str(key).rpartition(".")[2])
        if on is None or isinstance(config[key], Mapping):
            continue
        value = config.pop(key)
        value = defaults.get(key) if value is None else value
        if value is not None and (family.is_open or key in defaults):
            if value not in on:
                family.refuse_unrotated(f", as {key} is {value!r:.60}")
            turned_on |= bool(value)
    # Published code adds rotation to some of these families, and then says so.
    if family.among(families.UNROTATED) and not turned_on:
        family.refuse_unrotated()


def check_keys(
    family: Family, keys: Config, read: Container[str], pattern: re.Pattern[str]
) -> None:
    """Refuses any key that matches the pattern, and is neither read nor known to have no effect."""
    for key, value in without_nulls(keys).items():
        is_known = key in read or spellings.HARMLESS.search(str(key))
        if (
            pattern.search(str(key))
            and not is_known
            and value not in ({}, spellings.NEUTRAL.get(key))
        ):
            family.refuse(key)


def check_agreement(family: Family, what: str, used: Any, claims: Config) -> None:
    """Keys that the family does not read, or reads second, must say what the others do."""
    for key, value in claims.items():
        if value != used:
            raise ValueError(
                f"{key} is {value!r:.60}, but {family} otherwise has {what} of {used:g}:"
                " use Table.from_frequencies"
            )
