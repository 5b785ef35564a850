"""`generate`'s options, with replayed steps and with eager ones."""

import queue

import pytest
import torch
import transformers

import ropekit as rk
from ropekit.hf import _decode
from tests.decode import models
from tests.decode.models import Pair, assert_same, cache_of, generate, prompt


class Streamer(queue.SimpleQueue):
    def end(self):
        self.put(torch.tensor(-1))

    def all(self):
        return [self.get().tolist() for _ in range(self.qsize())]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 5, "min_p": 0.05, "num_return_sequences": 2},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 9]], "suppress_tokens": [11]},
        {"eos_token_id": list(range(40)), "min_new_tokens": 3},
        {"prefill_chunk_size": 4},
        {"guidance_scale": 1.5},
        {"max_new_tokens": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(pair, options):
    pair.check(prompt(pair.device, [9] if "guidance_scale" in options else [9, 5]), **options)


def test_an_early_stop_leaves_no_trace_of_the_step_that_ran_ahead(device):
    pair, inputs = Pair("mistral", device), prompt(device, [9, 5])
    found = []
    for model in pair:
        streamer, seen = Streamer(), []

        def stop(ids, _, seen=seen):
            seen.append(ids.tolist())
            return torch.full((2,), ids.shape[1] == 14, device=device)

        result = generate(
            model, inputs, do_sample=True, streamer=streamer, stopping_criteria=[stop]
        )
        keys = cache_of(result).layers[0].keys
        found.append((streamer.all(), seen, torch.rand(1, device=device).item(), keys))
    assert not pair.reasons
    assert found[0][:3] == found[1][:3]
    torch.testing.assert_close(found[0][3], found[1][3], rtol=1e-3, atol=1e-4)


def test_embeddings_as_the_prompt(pair):
    pair.check({"inputs_embeds": torch.randn(2, 5, 64).to(pair.device)})


def test_padding_inside_a_row(pair):
    inputs = prompt(pair.device, [9, 7])
    inputs["attention_mask"][0, 5:7] = 0
    pair.check(inputs)
    Pair("mistral", pair.device).check(inputs, eager="padding follows a token")


def test_modes_may_differ_between_calls(pair):
    with torch.inference_mode():
        pair.check()
    pair.check()
    with torch.autocast(pair.device, torch.float16):
        ours, stock = (generate(model, prompt(pair.device)).logits[1] for model in pair)
    assert not pair.reasons
    assert (ours - stock).norm() < 0.01 * stock.norm()
    pair.check()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "another kind"),
        ({"output_hidden_states": True}, "hidden states"),
    ],
)
def test_what_takes_eager_steps(pair, options, reason):
    pair.check(eager=reason, **options)
    pair.check()


def test_frequencies_that_follow_the_length(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = models.build("llama", rope_parameters=rope, max_position_embeddings=12)
    Pair(model, device).check(eager="reads a value back")


def test_longrope_on_either_side_of_its_switch(device):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    pair = Pair(
        models.build("phi3", rope_parameters=rope, original_max_position_embeddings=20), device
    )
    for length in 16, 5, 25:
        assert_same(*(generate(model, prompt(device, [length])) for model in pair))
    # Older versions of transformers choose the frequencies in Python.
    assert pair.plans.seats or pair.reasons == ["a step reads a value back from the device"]


def test_a_callback_may_read_the_cache(pair):
    results = []
    for model in pair:
        cache = transformers.DynamicCache()

        def process(ids, scores, cache=cache):
            assert cache.get_seq_length() == ids.shape[1]
            return scores + cache.layers[1].values.sum() if ids.shape[1] > 12 else scores

        options = {"cache": cache, "logits_processor": [process]}
        results.append(generate(model, prompt(pair.device), **options))
    assert_same(*results)
    assert pair.reasons == ["something reads the cache between steps"]


def test_an_error_in_a_callback_leaves_the_cache_whole(pair):
    def stop(ids, _):
        return torch.tensor([1 / (12 - ids.shape[1]) < 0], device=ids.device)

    caches = transformers.DynamicCache(), transformers.DynamicCache()
    for model, cache in zip(pair, caches, strict=True):
        with pytest.raises(ZeroDivisionError):
            generate(model, prompt(pair.device), cache=cache, stopping_criteria=[stop])
    torch.testing.assert_close(*(cache.layers[1].keys for cache in caches), rtol=1e-3, atol=1e-4)
    pair.check()


def test_graphs_can_be_turned_off(pair):
    report = rk.hf.patch(pair.model, graphs=False)
    assert_same(*(generate(model, prompt(pair.device)) for model in pair))
    assert "decode step" not in str(report)
    assert pair.model not in _decode.PLANS
