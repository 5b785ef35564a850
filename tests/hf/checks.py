"""What the tests of a patched model share."""

import copy

import torch
from torch.testing import assert_close

import ropekit as rk
from tests.hf import families

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
# The calls of a Qwen3 with two layers.
ALL_FUSED = {"rotation": 2, "rotation with norm": 2, "norm with add": 4, "norm": 1}


def calls(model, *inputs, **keywords):
    with families.counting() as counts:
        model(*inputs, **keywords)
    return counts


def gradients(model, ids):
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def check(stock, *inputs, **keywords):
    """Asserts that a patched copy has the same outputs and gradients. Counts ropekit's calls."""
    patched = copy.deepcopy(stock)
    report = rk.hf.patch(patched)

    def results(model):
        output = families.first_tensor(model(*inputs, **keywords))
        given = [x for x in inputs if isinstance(x, torch.Tensor)]
        wanted = [x for x in (*given, *model.parameters()) if x.requires_grad]
        return output, torch.autograd.grad(output.sin().sum(), wanted, allow_unused=True)

    expected = results(stock)
    with families.counting() as counts:
        assert_close(results(patched), expected, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        output = families.first_tensor(patched(*inputs, **keywords))
    assert_close(output, expected[0], **CLOSE)
    return report, counts


def agree(model, stock, ids):
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    with torch.no_grad():
        assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
