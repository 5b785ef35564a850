"""Reads a model's rotation from its config, and accounts for every key that bears on it."""

from __future__ import annotations

from typing import Any

from ropekit._config import dialects, layers, sections, spellings
from ropekit._config.model import check_keys, text_model
from ropekit._config.parameters import Rotation, read_layer
from ropekit._config.source import load


def read_rotation(source: Any, layer_type: str | None, layer: int | None, seq_len: int) -> Rotation:
    """The rotation that all the chosen layers have, of those that rotate."""
    family, config = text_model(load(source))
    dialects.translate(family, config)
    sections.gather(family, config)
    read = {"rope_parameters", *spellings.BASE, *spellings.SHARE, *spellings.WIDTH}
    read |= {key for key, readers in spellings.LAYER_KEYS.items() if family.reads(readers)}
    if family.name == "qwen":
        read.add("use_dynamic_ntk")
    check_keys(family, config, read, spellings.BEARS)

    chosen, is_exact = layers.select(family, config, layer_type, layer)
    by_layer = sections.is_by_layer(config["rope_parameters"])
    distinct = [each for i, each in enumerate(chosen) if each and each not in chosen[:i]]
    rotations = [read_layer(family, each, by_layer, seq_len) for each in distinct]
    if not rotations:
        if layer is not None:
            raise ValueError(f"layer {layer} of {family} does not rotate")
        which = f"{layer_type} layers" if layer_type else "layers"
        raise ValueError(f"the {which} of {family} do not rotate: they have no rotary embedding")
    if all(each == rotations[0] for each in rotations) and (is_exact or all(chosen)):
        return rotations[0]
    kinds = layers.layer_types(family, config)
    if layer_type is None and len(kinds) > 1:
        raise ValueError(
            f"the layers of {family} differ: layer_type must be one of {', '.join(kinds)}, got None"
        )
    raise ValueError(f"the layers of {family} differ: pass one's number as layer")
