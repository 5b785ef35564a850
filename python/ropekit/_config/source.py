"""Loads a config, and checks the types of its values."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 64 << 20
MAX_LAYERS = 4096

Config = dict[str, Any]


def load(source: Any) -> Config:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        return dict(source)
    if hasattr(source, "to_dict"):
        return dict(source.to_dict())
    if hasattr(source, "__dict__"):
        values = {name: getattr(source, name, None) for name in dir(source) if name[0] != "_"}
        return {name: value for name, value in values.items() if not callable(value)}
    raise TypeError(
        f"config must be a dict, a config object or a path, got {type(source).__name__}"
    )


def _read_file(path: Path) -> Config:
    if path.is_dir():
        files = [path / "config.json", path / "params.json"]
        path = next(filter(Path.exists, files), files[0])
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
    return config


def layer_count(config: Config) -> int:
    count = find(config, ("num_hidden_layers", "n_layers"), whole=True) or 0
    if count > MAX_LAYERS:
        raise ValueError(f"a model may have at most {MAX_LAYERS} layers, got {count}")
    return count


def without_nulls(mapping: Mapping[str, Any]) -> Config:
    return {key: value for key, value in mapping.items() if value is not None}


def section(config: Mapping[str, Any], key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} must be an object, got {value!r:.60}")
    return dict(value)


def listed(config: Config, key: str) -> list[Any]:
    value = config.get(key, [])
    if not isinstance(value, list | tuple):
        raise ValueError(f"{key} must be a list, got {value!r:.60}")
    return list(value)


def number(name: str, value: Any, whole: bool = False) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < 2**63 or (whole and value != int(value)):
        kind = "integer" if whole else "finite number"
        raise ValueError(f"{name} must be a positive {kind}, got {value!r:.60}")
    return int(value) if whole else float(value)


def flag(config: Config, key: str, default: bool = False) -> bool:
    value = config.get(key, default)
    if value not in (True, False):
        raise ValueError(f"{key} must be true or false, got {value!r:.60}")
    return bool(value)


def find(config: Config, names: Iterable[str], whole: bool = False) -> Any:
    """The first of these keys' values, checked, or None."""
    return next((number(name, config[name], whole) for name in names if name in config), None)
