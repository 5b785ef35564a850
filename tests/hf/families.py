"""Builds any family of the installed transformers small, and compares it patched and not."""

import contextlib
import copy
import inspect
import itertools
import re
from collections import Counter
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import ropekit as rk
from ropekit import _native

VOCABULARY = 300
TOKENS = 12
MAX_PARAMETERS = 55_000_000

# Upper limits, by the name of a setting.
LIMITS = {
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"\w*(intermediate|ffn|ffn_hidden|mlp)_(size|dim)\w*|d_ff|n_inner|out_hidden_size": 64,
    r"(moe_)?(n|num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input": 32,
    r"linear_num_(key|value)_heads|index_n_heads": 2,
    r"mamba_chunk_size|chunk_size|mamba_d_state|ssm_state_size|state_size": 16,
}
LAYERS = r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
HEADS = r"(num_|n_)(attention_)?heads?|(en|de)coder_(num_)?attention_heads"
WIDTHS = r"hidden_size|d_model|n_embd|embed_dim|dim"
# For settings whose default of None does not build.
REQUIRED = {
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 3},
}
# For families whose other defaults do not build, or have no attention layer.
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_HALF_ROTATED = {"rope_parameters": {**_SECTIONS, "partial_rotary_factor": 0.5}, "head_dim": 128}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "esm": {"position_embedding_type": "rotary", "pad_token_id": 1},
    "glm4v_moe_text": _HALF_ROTATED,
    "glm4v_text": _HALF_ROTATED,
    "glm_image_text": _HALF_ROTATED,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "hunyuan_vl_text": {"head_dim": 64, "rope_parameters": _SECTIONS},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def _shrink(config, level):
    """Smaller settings. Head widths stay, since rotary sections are tied to them.

    Level 0 shrinks most, and each further level leaves more as it was.
    """
    values = {name: value for name, value in vars(config).items() if name[0] != "_"}
    sizes = {name: value for name, value in values.items() if type(value) is int}
    small = {name: value for name, value in REQUIRED.items() if values.get(name, 0) is None}
    if level < 2:  # None may also mean that the value is derived
        small.pop("head_dim", None)
        small.pop("num_key_value_heads", None)
    for name, value in sizes.items():
        for pattern, limit in LIMITS.items():
            if re.fullmatch(pattern, name):
                small[name] = min(value, limit)
        if re.search(r"token_(id|index)$|^padding_idx$", name) and value >= VOCABULARY:
            small[name] = VOCABULARY - 1 - len(small) % 40
    layers = next((value for name, value in sizes.items() if re.fullmatch(LAYERS, name)), 0)
    kinds = values.get("layer_types") or values.get("layers_block_type") or [None]
    first_of_each = {str(kinds.index(kind)) for kind in kinds} | {"0", "1"}
    kept = sorted(map(int, first_of_each))[:4] if level % 2 == 0 else range(min(layers, 6))
    if layers > len(kept):
        for name, value in values.items():
            if name in sizes and re.fullmatch(LAYERS, name):
                small[name] = min(value, len(kept))
            elif isinstance(value, list | tuple) and len(value) == layers:
                small[name] = [value[index] for index in kept]
    heads = next((value for name, value in sizes.items() if re.fullmatch(HEADS, name)), 0)
    if heads > 4 and level < 4:
        for name, value in sizes.items():
            if re.fullmatch(HEADS, name):
                small[name] = 4
            elif re.fullmatch(r"\w*(key_value|kv)_heads", name):
                small[name] = 4 if value == heads else 2
            elif re.fullmatch(WIDTHS, name):
                small[name] = 64 if "head_dim" in sizes and level < 2 else value // heads * 4
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, transformers.PreTrainedConfig):
            small[name] = {"model_type": part.model_type, **_settings(part, level)}
    parts = [part for part in small.values() if isinstance(part, dict)]
    for part, name in itertools.product(parts, ["out_hidden_size", "text_hidden_size"]):
        if name in part and "hidden_size" in small.get("text_config", ()):
            part[name] = small["text_config"]["hidden_size"]
    return small | SPECIAL.get(config.model_type, {})


def _settings(config, level):
    settings = config.to_dict() | _shrink(config, level)
    settings.pop("per_layer_config", None)  # is derived again, for the layers that remain
    return settings


def configs(model_type):
    kind = CONFIG_MAPPING[model_type]
    for level in range(5):
        yield lambda level=level: kind(**_shrink(kind(), level))


def _inputs(model):
    """Arguments for the model's forward, and for that of each vision tower inside it."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if not isinstance(module, transformers.PreTrainedModel):
            continue
        names, config = list(inspect.signature(module.forward).parameters), module.config
        size = getattr(config, "image_size", None)
        if "input_ids" in names and module is model:
            ids = torch.randint(3, 200, (2, TOKENS), generator=generator)
            arguments = {"input_ids": ids}
            if getattr(config, "is_encoder_decoder", False):
                arguments["decoder_input_ids"] = ids[:, :7]
            yield module, arguments
        elif names[1:2] == ["grid_thw"] and hasattr(config, "patch_size"):
            width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
            patches = torch.randn(24, width, generator=generator)
            yield module, {names[0]: patches, "grid_thw": torch.tensor([[1, 4, 6]])}
        elif names[:1] == ["pixel_values"] and type(size) is int and size <= 384:
            yield module, {"pixel_values": torch.randn(1, 3, size, size, generator=generator)}
        elif (
            module is model and names[:1] == ["input_features"] and hasattr(config, "num_mel_bins")
        ):
            yield module, {names[0]: torch.randn(1, 64, config.num_mel_bins, generator=generator)}
        elif module is model and names[:1] == ["input_values"]:
            yield module, {"input_values": torch.randn(1, 4000, generator=generator)}


def first_tensor(output):
    while not isinstance(output, torch.Tensor):
        output = output[0]
    return output


def call(module, arguments):
    weight = next(module.parameters())
    torch.manual_seed(0)
    return module(**{
        name: x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)
        for name, x in arguments.items()
    })  # fmt: skip


def randomise(model):
    """Fresh norm weights are all ones and fresh attention is nearly uniform, which hides faults."""
    with torch.no_grad():
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if isinstance(module, torch.nn.Linear) and weight.ndim == 2:
                    weight.normal_(0, weight.shape[1] ** -0.5)
                elif "Norm" in type(module).__name__:
                    weight.add_(0.2 * torch.randn_like(weight))
    return model


def model_class(model_type):
    for names in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ):
        if model_type in names:
            name = names[model_type]
            return getattr(transformers, name if isinstance(name, str) else name[0])
    raise LookupError(model_type)


def build(model_type):
    """A small model, and the (path, arguments) of its parts that run. Raises if there are none."""
    kind, failure = model_class(model_type), None
    for make_config in configs(model_type):
        try:
            with torch.device("meta"):
                count = sum(weight.numel() for weight in kind(make_config()).parameters())
            if count > MAX_PARAMETERS:
                raise MemoryError(f"{count:,} parameters")
            torch.manual_seed(0)
            model = randomise(kind(make_config()).float().eval())
            paths = {module: path for path, module in model.named_modules()}
            parts = []
            for module, arguments in _inputs(model):
                try:
                    with torch.no_grad():
                        assert first_tensor(call(module, arguments)).isfinite().all()
                except Exception:
                    if module is model:
                        raise
                else:
                    parts.append((paths[module], arguments))
            if not parts:
                raise LookupError("no generic input fits it")
            return model, parts
        except Exception as error:
            failure = failure or error
    raise failure


def results(model, parts):
    """Every part's output and every parameter's gradient, by name."""
    model.zero_grad()
    found = {}
    for path, arguments in parts:
        output = first_tensor(call(model.get_submodule(path), arguments))
        found[f"output of {path or 'the model'}"] = output.detach().float()
        if output.requires_grad:
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            output.backward(upstream.to(output))
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            found[name] = weight.grad.float().clone()
    return found


def errors(actual, expected):
    """Relative errors. Gradients that are zero but for rounding are measured against the others."""
    assert actual.keys() == expected.keys()
    norms = {name: float(value.norm()) for name, value in expected.items()}
    floor = 1e-2 * sorted(norms.values())[len(norms) * 3 // 4] + 1e-30
    return {
        name: float((actual[name] - value).norm()) / max(norms[name], floor)
        for name, value in expected.items()
    }


@contextlib.contextmanager
def counting():
    """Counts ropekit's calls by kind."""
    counts = Counter()

    def counted(name, kinds):
        function = getattr(_native, name)

        def call(*named, **keywords):
            result = function(*named, **keywords)
            counts.update(kinds({key: x for each in named for key, x in each._asdict().items()}))
            return result

        return mock.patch.object(_native, name, call)

    def rotation(given):
        appends = "k_cache" in given
        has_norm = given["k_form" if appends else "q_form"] >= 0
        return ["rotation", *["rotation with norm"] * has_norm, *["append"] * appends]

    def norm(given):
        extras = {"residual": "norm with add", "gate": "norm with gate"}
        return [kind for name, kind in extras.items() if given[name] is not None] or ["norm"]

    with (
        counted("flat_rope", rotation),
        counted("flat_rope_append", rotation),
        counted("flat_rms_norm", norm),
    ):
        yield counts


def compare(model, parts):
    """Asserts that patching changes no output or gradient, and returns the report and counts."""
    half = copy.deepcopy(model).bfloat16()
    expected = results(model, parts)
    try:
        stock_half = errors(results(half, parts), expected)
    except (RuntimeError, AssertionError):  # the family itself does not run in bf16
        stock_half = None

    report = rk.hf.patch(model)
    with counting() as counts:
        found = errors(results(model, parts), expected)
    wrong = {name: error for name, error in found.items() if not error < 2e-3}
    assert not wrong, f"fp32: {dict(list(wrong.items())[:3])}"
    with torch.no_grad():  # takes the direct path
        for path, arguments in parts:
            name = f"output of {path or 'the model'}"
            output = first_tensor(call(model.get_submodule(path), arguments)).float()
            assert (output - expected[name]).norm() <= 1e-4 * expected[name].norm(), name

    if stock_half is not None:
        found = errors(results(model.bfloat16(), parts), expected)
        ours, theirs = (sum(each.values()) / len(each) for each in (found, stock_half))
        assert not ours > 2 * theirs + 0.01, f"bf16: mean error {ours:.3f}, stock {theirs:.3f}"
    return report, +counts
