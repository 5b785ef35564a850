"""Times transformers' `generate` with and without the patch, for `ropekit generate`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from ropekit import hf

QWEN3: dict[str, Any] = {
    "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    "tie_word_embeddings": True,
}  # fmt: skip
COLUMNS = "{:<12}{:>14}{:>12}{:>12}"


def random_model(settings: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the call's tokens are on the host, and those."""
    start = time.perf_counter()
    tokens = call().tolist()
    return time.perf_counter() - start, tokens


def run(name: str | None, prompt: str, tokens: int) -> None:
    if tokens < 2:
        raise ValueError(f"--tokens must be at least 2, since the prompt gives one, got {tokens}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if name is None:
        tokenizer, model = None, random_model(QWEN3, device, dtype)
        ids = torch.tensor([list(prompt.encode())])
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    if not ids.numel():
        raise ValueError("--prompt is empty")
    model, ids = model.to(device), ids.to(device)
    place = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{name or 'Qwen3-0.6B with random weights'}, {dtype} on {place}, {tokens} new tokens\n")
    print(COLUMNS.format("", "first token ms", "ms a token", "tokens/s"))

    def measure(label: str) -> tuple[float, list[int]]:
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
        generate = partial(model.generate, ids, num_beams=1, **options)
        generate(max_new_tokens=tokens)  # warms up
        first = timed(partial(generate, max_new_tokens=1))[0]
        whole, (text,) = timed(partial(generate, max_new_tokens=tokens))
        step = (whole - first) / (tokens - 1)
        print(COLUMNS.format(label, f"{first * 1e3:.1f}", f"{step * 1e3:.2f}", f"{1 / step:.0f}"))
        return step, text[-tokens:]

    before, theirs = measure("stock")
    report = hf.patch(model)
    after, ours = measure("patched")
    same = next((i for i in range(tokens) if ours[i] != theirs[i]), tokens)
    print(f"\n{before / after:.1f} times as fast. The first {same} of {tokens} tokens agree.")
    if device == "cpu":
        print("Steps are replayed as a CUDA graph only on a GPU.")
    for note in report.fallbacks:
        print(note)
    if tokenizer is not None:
        print(f"\n{prompt}{tokenizer.decode(ours)}")
