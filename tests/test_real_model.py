"""A real model's q, k and v go through `rope_append` and come out as the model's own."""

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import ropekit as rk
from testing.arrays import assert_same_bits

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in two sentences why the sky is blue, and why a sunset is red."
BLOCK_SIZE = 16


def published():
    try:
        model = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model, inputs["input_ids"]


def random_weights():
    """The first layers of the same architecture, for machines with no network."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 1000}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(num_hidden_layers=3, **sizes, **heads)
    return LlamaForCausalLM(config).bfloat16(), torch.randint(1000, (1, 45))


@torch.no_grad()
@pytest.mark.parametrize("load", [published, random_weights])
def test_every_layer_has_the_same_bits(device, monkeypatch, load):
    model, ids = (x.to(device) for x in load())
    rotate, rotations, values = modeling_llama.apply_rotary_pos_emb, [], []

    def recording(q, k, cos, sin):
        result = rotate(q, k, cos, sin)
        rotations.append([x.transpose(1, 2) for x in (q, k, result[0])])
        return result

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", recording)
    for layer in model.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, v: values.append(v))
    cached = model(ids, use_cache=True).past_key_values.layers
    assert len(rotations) == model.config.num_hidden_layers

    positions = torch.arange(ids.shape[1], device=device)[None]
    table = rk.Table(*(x[0, :, :32] for x in model.model.rotary_emb(values[0], positions)))
    slots = torch.randperm(8 * BLOCK_SIZE, device=device)[positions]
    for (q, k, rotated_q), v, layer in zip(rotations, values, cached, strict=True):
        caches = q.new_zeros(2, 8, BLOCK_SIZE, 3, 64)
        cache = rk.Cache(*caches, slots)
        result = rk.rope_append(q, k, v.view_as(k), table, positions, cache, rounding="stepwise")
        assert_same_bits(result, rotated_q, "q")
        keys, stored_values = caches.flatten(1, 2)[:, slots].transpose(2, 3)
        assert_same_bits(keys, layer.keys, "k")
        assert_same_bits(stored_values, layer.values, "v")
