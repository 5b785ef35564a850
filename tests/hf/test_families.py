"""A quick part of `python -m tests.hf.sweep`."""

import re

import pytest
import torch

import ropekit as rk
from tests.hf import families

# Whether each layer's q and k norms join its rotation, and whether a residual add joins a norm.
FAMILIES = {
    "llama": (False, True),
    "qwen3": (True, True),
    "qwen3_5_text": (True, True),
    "gemma3_text": (True, True),
    "deepseek_v3": (False, True),
    "olmo2": (True, True),
    "glm4": (False, True),
    "phi3": (False, True),
    "cohere": (False, False),
    "qwen3_vl": (True, True),
    "gpt_oss": (False, True),
    "llama4_text": (True, True),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_outputs_and_gradients_stay_the_same(device, model_type):
    model, parts = families.build(model_type)
    report, counts = families.compare(model.to(device), parts)
    assert not report.fallbacks
    assert all(re.search("LayerNorm|l2norm", entry.detail) for entry in report.left)
    assert counts["rotation"] > 0
    assert (counts["rotation with norm"] > 0, counts["norm with add"] > 0) == FAMILIES[model_type]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["cohere", "gpt_neox", "gptj"])
def test_a_model_with_no_rms_norm_keeps_its_bits(device, model_type, dtype):
    model = families.build(model_type)[0].to(device, dtype)
    ids = torch.randint(200, (4, 70), device=device)
    with torch.no_grad():
        expected = model(ids).logits
        rk.hf.patch(model)
        with families.counting() as counts:
            assert torch.equal(model(ids).logits, expected)
    assert counts["rotation"] > 0
