"""The pass writes k and v into transformers' caches."""

import copy
import inspect

import pytest
import torch
import transformers
from torch.testing import assert_close

import ropekit as rk
from tests.hf import families
from tests.hf.checks import CLOSE, calls

WINDOW = 6


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(model_type, device, **settings):
    stock = families.build(model_type)[0]
    stock.config.update(settings)
    stock = families.randomise(type(stock)(stock.config)).eval().to(device)
    model = copy.deepcopy(stock)
    return model, stock, rk.hf.patch(model)


def make_cache(kind, model):
    if kind == "static":
        return transformers.StaticCache(model.config, 24)
    return transformers.DynamicCache(config=model.config)


def step(models, caches, ids):
    """Runs the patched and the stock model, compares all they hold, and counts the appends."""
    with families.counting() as counts:
        logits = [x(ids, past_key_values=c).logits for x, c in zip(models, caches, strict=True)]
    assert_close(*logits, **CLOSE)
    ours, theirs = ([(x.keys, x.values) for x in cache.layers] for cache in caches)
    assert_close(ours, theirs, check_stride=True, **CLOSE)
    return counts["append"]


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {}),
        ("llama", {"num_key_value_heads": 1}),
        ("olmo2", {}),
        ("phi3", {}),
        ("mistral", {"sliding_window": WINDOW}),
        ("gemma3_text", {"sliding_window": WINDOW}),
    ],
)
def test_every_step_is_appended_by_the_pass(device, ids, kind, model_type, settings):
    *models, report = pair(model_type, device, **settings)
    caches = [make_cache(kind, each) for each in models]
    for part in ids.split([2, 2, 1, 1, 1, 1, 1], 1):  # the last three slide the window
        assert step(models, caches, part) == len(caches[0].layers)
    assert "cache append" in {entry.kind for entry in report.replaced}
    assert not report.fallbacks
    step(models, caches, ids)  # more than a window at once


def test_cropping_copying_and_reordering(model, stock, ids):
    models = model, stock
    caches = [make_cache("dynamic", each) for each in models]
    step(models, caches, ids)
    copies, kept = copy.deepcopy(caches), caches[0].layers[0].keys
    before = kept.clone()
    for cache in caches:
        cache.crop(-4)
    assert step(models, caches, ids[:, :2]) == 2
    assert torch.equal(kept, before)
    assert step(models, copies, ids[:, 3:4]) == 2
    for cache in caches:
        cache.reorder_cache(torch.tensor([1, 1, 0], device=ids.device))
    assert step(models, caches, ids[[0, 1, 1], :1]) == 2


def test_a_full_static_cache_is_an_error(template):
    model = copy.deepcopy(template)
    rk.hf.patch(model)
    with pytest.raises(IndexError):
        model(
            torch.ones(1, 5, dtype=torch.long),
            past_key_values=transformers.StaticCache(model.config, 4),
        )


class Halving(transformers.DynamicCache):
    def update(self, keys, values, *rest, **keywords):
        return super().update(keys.mul_(0.5), values, *rest, **keywords)


def test_an_unknown_cache_keeps_its_own_update(model, report, stock, ids):
    assert step((model, stock), (Halving(), Halving()), ids) == 0
    assert report.fallbacks == ["the cache append: Halving stored k and v in a way of its own"]


def test_an_update_replaced_later_runs(model, stock, ids, monkeypatch):
    assert calls(model, ids)["append"] == 2
    update = transformers.DynamicLayer.update
    monkeypatch.setattr(
        transformers.DynamicLayer, "update", lambda x, k, v, *_, **__: update(x, -k, v)
    )
    assert step((model, stock), [make_cache("dynamic", model) for _ in range(2)], ids) == 0


def test_gradients_flow_through_a_cache(model, stock, ids):
    def gradient(each):
        cache = each(ids[:, :5]).past_key_values
        loss = each(ids[:, 5:], past_key_values=cache).logits.square().mean()
        return torch.autograd.grad(loss, each.model.layers[0].self_attn.k_proj.weight)

    with torch.enable_grad():
        assert_close(gradient(model), gradient(stock), **CLOSE)


def test_the_paged_cache_of_continuous_batching(template, ids):
    stock, model = copy.deepcopy(template), copy.deepcopy(template)
    report = rk.hf.patch(model)
    prompts = [ids[0].tolist(), ids[1, :4].tolist()]

    def generate(each):
        settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8)
        outputs = each.generate_batch(prompts, settings, batching, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    with families.counting() as counts:
        tokens = generate(model)
    assert tokens == generate(stock)
    assert list(map(len, tokens)) == [5, 5]
    assert "Paged" not in str(report.fallbacks)
    # Older releases store k and v inside the attention function, after the rotation has run.
    from transformers.generation.continuous_batching import PagedAttentionCache

    if "read_index" not in inspect.signature(PagedAttentionCache.update).parameters:
        assert counts["append"] >= 2 * 5
