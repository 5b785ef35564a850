"""A patched model trains under gradient checkpointing and offloading."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.hf.checks import ALL_FUSED, CLOSE, calls, gradients


def test_offloaded_activations_stay_fused(model, ids):
    with torch.autograd.graph.save_on_cpu():
        assert calls(model, ids) == ALL_FUSED


@contextlib.contextmanager
def hook_on_a_norm(model):
    with model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda *_: None):
        yield


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize(
    "watch",
    [
        lambda _: FlopCounterMode(display=False),
        hook_on_a_norm,
        lambda _: nn.modules.module.register_module_forward_hook(lambda *_: None),
    ],
    ids=["flops", "hook", "global hook"],
)
def test_checkpointing_with_one_pass_watched(model, stock, ids, watch, during):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with watch(model) if during == "forward" else contextlib.nullcontext():
        loss = model(ids, labels=ids, use_cache=False).loss
    with watch(model) if during == "backward" else contextlib.nullcontext():
        loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    assert_close(found, gradients(stock.train(), ids), **CLOSE)


def test_selective_checkpointing_stays_fused(model, stock, ids):
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    model.train().gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert calls(model, ids, use_cache=False) == {**ALL_FUSED, "norm with add": 2, "norm": 3}
    assert_close(gradients(model, ids), gradients(stock.train(), ids), **CLOSE)
