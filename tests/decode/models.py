"""Small models of each family, and a comparison of `generate` with and without the patch."""

import copy
import functools
import inspect

import torch
import transformers
from torch.testing import assert_close

import ropekit as rk
from ropekit.hf import _decode
from tests.hf.families import randomise

VOCABULARY, WINDOW = 96, 6
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"attn_logit_softcapping": 1.0, "attn_implementation": "eager", **MIXED},
    "gemma3_text": MIXED,
    "phi3": {"num_key_value_heads": 4},
    "olmo2": {"num_key_value_heads": 4},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0},
}
_PARAMETERS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"  # transformers renamed it
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def build(family, **settings):
    config = transformers.AutoConfig.for_model(
        family, **SMALL | FAMILIES.get(family, {}) | settings
    )
    torch.manual_seed(0)
    return randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()


_template = functools.cache(build)


def prompt(device, lengths=(9,), seed=0):
    """Padded on the left."""
    shape, generator = (len(lengths), max(lengths)), torch.Generator().manual_seed(seed)
    mask = torch.arange(shape[1], 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY - 4, shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, **options):
    if "cache" in options:
        options[CACHE] = options.pop("cache")
    torch.manual_seed(1)
    return model.generate(**inputs, **{"max_new_tokens": 8, **DETAILS, **options})


def cache_of(outputs):
    return next(x for x in outputs.values() if isinstance(x, transformers.Cache))


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for name in "scores", "logits":
        assert_close(actual[name], expected[name], rtol=1e-3, atol=2e-4)


class Pair:
    """A model and its patched copy."""

    def __init__(self, model, device):
        self.stock = copy.deepcopy(_template(model) if isinstance(model, str) else model).to(device)
        self.model = copy.deepcopy(self.stock)
        self.report, self.device = rk.hf.patch(self.model), device

    def __iter__(self):
        return iter((self.model, self.stock))

    @property
    def reasons(self):
        return [note.partition(": ")[2] for note in self.report.fallbacks if "generate" in note]

    @property
    def plans(self):
        return next(filter(None, map(_decode.PLANS.get, self.model.modules())))

    def check(self, inputs=None, eager=None, **options):
        """Both generate the same: by replays, or by eager steps for a reason with these words."""
        self.report._journal.fallbacks.clear()
        inputs = inputs or prompt(self.device)
        actual, expected = (generate(each, inputs, **options) for each in self)
        assert_same(actual, expected)
        if eager:
            assert any(eager in reason for reason in self.reasons), self.reasons
        else:
            assert not self.reasons, self.reasons
            assert any(entry.kind == "decode step" for entry in self.report.replaced)
        return actual, expected
