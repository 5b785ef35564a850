"""Replayed steps give what the unpatched model gives, and are fused as far as they can be."""

import copy
from collections import Counter

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from ropekit.hf._decode import attention
from tests.decode import models
from tests.decode.models import FAMILIES, Pair, assert_same, cache_of, generate, prompt
from tests.hf import families


def calls(pair):
    nodes = pair.plans.seats[0].plan.program.nodes
    return Counter(node.op.__name__.partition(".")[0] for node in nodes)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_sampled_padded_and_continued(family, device):
    pair = Pair(family, device)
    pair.check(prompt(device, [3]))
    made = calls(pair)
    rotated = 1 if family == "smollm3" else 2
    assert (made["project_append"], made["project"]) == (rotated, 7 + 3 * (2 - rotated))
    assert not made.keys() & {"mm", "addmm", "silu", "gelu", "rope", "rope_append"}

    inputs = prompt(device, [9, 2, 7])
    options = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.3}
    results = pair.check(inputs, **options)
    ids = torch.cat([results[0].sequences, inputs["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    again = (
        generate(model, {"input_ids": ids, "attention_mask": mask}, cache=cache_of(result))
        for model, result in zip(pair, results, strict=True)
    )
    assert_same(*again)
    assert not pair.report.fallbacks


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_no_further_from_fp32_than_stock(family, device):
    exact = models.build(family).bfloat16().float().to(device)
    pair = Pair(copy.deepcopy(exact).bfloat16(), device)
    inputs = prompt(device, [9, 2, 7, 9])
    forced = torch.randint(3, 90, (24,), generator=torch.Generator().manual_seed(0)).tolist()
    options = {"prefix_allowed_tokens_fn": lambda _, ids: [forced[len(ids)]], "max_new_tokens": 12}
    truth, ours, stock = (
        torch.stack(generate(model, inputs, **options).logits[1:]) for model in (exact, *pair)
    )
    assert not pair.reasons
    assert (ours - truth).norm() < 1.1 * (stock - truth).norm()


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("cudnn", [True, False])
def test_each_attention_kernel(kv_heads, cudnn, device, monkeypatch):
    if not cudnn:
        monkeypatch.setattr(attention, "_has_cudnn", lambda *_: False)
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(3, 4, 1, 64, generator=generator).to(device, torch.float16)
    k, v = torch.randn(2, 3, kv_heads, 768, 64, generator=generator).to(q)
    start, count = torch.tensor([[0, 200, 3], [1, 312, 130]], device=device)
    actual = attention.attend(q, k, v, attention.Span(start, count, 512, k), 0.2, None)
    for row, (first, end) in enumerate(zip(start, start + count, strict=True)):
        keys, values = (x[row, :, first:end].repeat_interleave(4 // kv_heads, 0) for x in (k, v))
        expected = (0.2 * q[row].double() @ keys.double().mT).softmax(-1) @ values.double()
        assert_close(actual[row, 0].double(), expected[:, 0], rtol=0, atol=2e-3)


def test_the_returned_cache_is_transformers_own(device):
    ours, theirs = map(cache_of, Pair("gemma3_text", device).check())
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        assert (type(a), a.get_seq_length()) == (type(b), b.get_seq_length())
        assert_close((a.keys, a.values), (b.keys, b.values), rtol=1e-3, atol=1e-4)


def test_a_window_over_a_cache_that_keeps_everything(device):
    pair, inputs = Pair("mistral", device), prompt(device, [9, 3])
    assert_same(*(generate(x, inputs, cache=transformers.DynamicCache()) for x in pair))
    assert not pair.reasons


def test_learned_positions_up_to_their_last(device):
    config = transformers.GPT2Config(vocab_size=96, n_positions=10, n_embd=32, n_layer=1, n_head=2)
    torch.manual_seed(0)
    pair = Pair(transformers.GPT2LMHeadModel(config).eval(), device)
    pair.check(prompt(device, [9, 4]), max_new_tokens=2, pad_token_id=0)


def test_a_large_batch_takes_torchs_products(pair):
    pair.check(prompt(pair.device, [5, 4] * 9))
    made = calls(pair)
    assert (made["rope_append"], made["mm"], made["project"]) == (2, 15, 0)


def test_the_language_model_of_a_vision_model(device):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=models.SMALL | models.MIXED,
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    torch.manual_seed(0)
    model = families.randomise(transformers.Gemma3ForConditionalGeneration(config)).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    inputs = prompt(device, [9, 8])
    inputs["input_ids"][:, 3:7] = 95
    inputs["token_type_ids"] = (inputs["input_ids"] == 95).long()
    inputs["pixel_values"] = torch.randn(2, 3, 8, 8).to(device)
    Pair(model, device).check(inputs)


def test_adapters_run_in_the_step_and_may_be_switched(device, traces):
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    pair = Pair(peft.get_peft_model(models.build("qwen3"), config).eval(), device)
    adapted = pair.check()[0]
    with pair.model.disable_adapter(), pair.stock.disable_adapter():
        assert not torch.allclose(pair.check()[0].logits[1], adapted.logits[1])
    for model in pair:
        model.merge_adapter()
    pair.check()
    count = len(traces)
    pair.check()
    assert len(traces) == count
