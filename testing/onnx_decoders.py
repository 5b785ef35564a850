"""Exports transformers decoders to ONNX, for the ONNX Runtime benchmarks and tests."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# The exporter (TorchScript or torch.export) and the opset.
ROUTES = {"ts17": (False, 17), "dynamo18": (True, 18), "dynamo23": (True, 23)}

TINY = {
    "vocab_size": 200,  # genai's builder takes any layer of this width for the output layer
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
QWEN3_06B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def random_decoder(family: str, dtype: torch.dtype = torch.float32, **sizes: Any) -> Any:
    """A model of a transformers `model_type` with seeded weights; tiny unless `sizes` are given."""
    import transformers

    sizes = TINY | sizes
    if family == "gemma3_text":
        kinds = ("sliding_attention", "full_attention")
        sizes["layer_types"] = [kinds[i % 2] for i in range(sizes["num_hidden_layers"])]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # exporters fold a weight of all ones away
            weight.data += torch.randn_like(weight) / 8
        weight.data = weight.data.to(dtype)  # the rotary frequencies stay fp32
    return model


class Step(torch.nn.Module):
    """One decoder step with the cache as plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> list[torch.Tensor]:
        import transformers

        cache: Any = transformers.DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            cache.layers.append(transformers.cache_utils.DynamicLayer())
            cache.layers[-1].lazy_initialization(keys, values)
            cache.layers[-1].keys, cache.layers[-1].values = keys, values
        logits = self.model(
            input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True
        ).logits
        return [logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))]


def cache_names(config: Any, prefix: str) -> list[str]:
    layers = range(config.num_hidden_layers)
    return [f"{prefix}.{layer}.{kind}" for layer in layers for kind in ("key", "value")]


def step_inputs(
    config: Any, dtype: str, batch: int, tokens: int, cached: int
) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(0)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    shape = (batch, config.num_key_value_heads, cached, width)
    return {
        "input_ids": rng.integers(0, config.vocab_size, (batch, tokens)),
        "attention_mask": np.ones((batch, cached + tokens), np.int64),
        "position_ids": cached + np.arange(tokens) + np.arange(batch)[:, None],
        **{
            name: rng.standard_normal(shape, np.float32).astype(dtype)
            for name in cache_names(config, "past_key_values")
        },
    }


def torch_arguments(inputs: dict[str, NDArray[Any]]) -> tuple[Any, ...]:
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    return (*tensors[:3], tensors[3:])


def export_module(
    module: torch.nn.Module,
    arguments: tuple[Any, ...],
    axes: dict[str, dict[int, str]],
    outputs: list[str],
    route: str,
    path: Path,
) -> Path:
    """`axes` names the inputs and their dynamic axes. The last argument is a list of tensors."""
    dynamo, opset = ROUTES[route]
    each, fixed = list(axes.values()), len(arguments) - 1
    options: dict[str, Any] = (
        {"dynamic_shapes": (*each[:fixed], each[fixed:]), "verbose": False}
        if dynamo
        else {"dynamic_axes": axes}
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            arguments,
            str(path),
            dynamo=dynamo,
            opset_version=opset,
            input_names=list(axes),
            output_names=outputs,
            **options,
        )
    return path


def export(model: Any, route: str, path: Path) -> Path:
    """Writes `model` with dynamic batch, token and cache sizes, traced at 2, 5 and 3."""
    inputs = step_inputs(model.config, str(model.dtype).removeprefix("torch."), 2, 5, 3)
    axes = {name: {0: "batch", 2: "cached"} for name in inputs}
    axes["input_ids"] = axes["position_ids"] = {0: "batch", 1: "tokens"}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    outputs = ["logits", *cache_names(model.config, "present")]
    return export_module(Step(model), torch_arguments(inputs), axes, outputs, route, path)


def build_with_genai(model: Any, folder: Path, precision: str, provider: str) -> Path:
    """Runs onnxruntime-genai's builder. For "dml" it rotates outside GroupQueryAttention."""
    import tokenizers
    import transformers

    builder = importlib.import_module("onnxruntime_genai.models.builder")
    source = folder / "source"
    model.save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    arguments = (None, str(source), str(folder), precision, provider, str(folder / "cache"))
    options = builder.parse_extra_options(*arguments, ["hf_token=false", "windowed_kv_cache=false"])
    config = options["hf_details"]["hf_config"]
    if config.model_type == "gemma3_text":  # the builder reads transformers 4's fields
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    builder.create_model(*arguments, **options)
    return folder / "model.onnx"
