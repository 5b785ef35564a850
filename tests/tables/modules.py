"""transformers' own rotary modules, as the reference for tables."""

import copy
import functools
import importlib
import json
import re

import numpy as np
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING

# Where a file has several rotary modules and the names do not pair them with the configs.
MODULES = {
    "cohere_asr_v2_decoder": "CohereAsrV2",
    "deepseek_ocr2_encoder": "DeepseekOcr2Vision",
    "granite4_vision_text": "Granite4VisionText",
    "qwen3_omni_moe_talker_code_predictor": "Qwen3OmniMoe",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerText",
}
# Not every version of transformers has a rotary module for these.
SINUSOIDS = ("codegen", "gptj")
SPEAKS_OF_ROTATION = re.compile(r"(?<!p)rope|rotary")


def saved(config):
    return json.loads(json.dumps(config.to_dict(), default=str))


def parse(file):
    return CONFIG_MAPPING[file["model_type"]].from_dict(copy.deepcopy(file))


def modeling(family):
    kind = CONFIG_MAPPING[family]
    try:
        return importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    except ModuleNotFoundError:  # The family runs on another's code.
        return importlib.import_module(MODEL_MAPPING[kind].__module__)


@functools.cache
def module_class(family):
    """The rotary module whose name shares most with the config's, or None."""
    found = {
        match[1]: value
        for name, value in vars(modeling(family)).items()
        if (match := re.fullmatch(r"(\w+?)Rotary(Positional)?Embedding", name))
    }
    if MODULES.get(family) in found:
        return found[MODULES[family]]
    name = CONFIG_MAPPING[family].__name__
    names = [stem for stem in found if "Vision" not in stem]
    return found.get(max(names, key=lambda s: (name.startswith(s), len(s)), default=None))


def rotary_modules(config):
    """For each layer type, a function from positions to what the model's layers receive."""
    if config.model_type in SINUSOIDS:
        return {None: [functools.partial(_sinusoids, config)]}
    kind = module_class(config.model_type)
    module, x = kind(config), torch.zeros(1)
    if config.model_type in ("granite_swa", "granitemoe_swa"):
        return {
            layer_type: [functools.partial(kind(_with_base(config, base)), x) for base in bases]
            for layer_type, bases in _bases_by_type(config).items()
        }
    if config.model_type == "molmo2_text":
        scaled = {i in config.rope_scaling_layers for i in range(config.num_hidden_layers)}
        return {None: [functools.partial(kind(config, scaled=each), x) for each in scaled]}
    if isinstance(getattr(module, "rope_type", None), dict):
        return {t: [functools.partial(module, x, layer_type=t)] for t in module.rope_type}
    if not hasattr(module, "config"):  # The conformers' module takes a length.
        return {None: [lambda _: module(torch.zeros(1, 2, 1))[:, None, :, 0, 0]]}
    return {None: [functools.partial(module, x)]}


def _sinusoids(config, _):
    create = modeling(config.model_type).create_sinusoidal_positions
    sin, cos = create(2, config.rotary_dim or config.hidden_size)[None].chunk(2, -1)
    return cos, sin


def _bases_by_type(config):
    layers = list(zip(config.layer_types, config.layer_rope_theta, strict=True))
    return {t: {base for other, base in layers if other == t and base} for t, _ in layers}


def _with_base(config, base):
    config = copy.copy(config)
    config.rope_parameters = config.rope_parameters | {"rope_theta": base}
    return config


def first_turn(module, length):
    """cos + i sin of position 1 in a sequence of that length, with each column once."""
    positions = torch.tensor([[0, 1, length - 1]])
    try:
        result = module(positions)
    except (IndexError, RuntimeError):  # Some versions want an id for each of three axes.
        result = module(positions.expand(3, 1, -1))
    if not (torch.is_tensor(result) and result.is_complex()):
        result = torch.complex(result[0], result[1])
    row = result[0, 1].detach().numpy().astype(np.complex128)
    half = len(row) // 2
    if np.array_equal(row[:half], row[half:]):
        return row[:half]
    return row[::2] if np.array_equal(row[::2], row[1::2]) else row


def same_turn(table, turn):
    """Position 1 turns each pair by its frequency, and scales it by the attention factor."""
    ours = table.cos[1].astype(np.float64) + 1j * table.sin[1]
    return (
        ours.shape == turn.shape
        and np.allclose(np.angle(ours), np.angle(turn), 2e-6, 0)
        and np.allclose(abs(ours), abs(turn), 1e-6, 0)
    )
