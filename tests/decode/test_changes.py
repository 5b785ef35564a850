"""Nothing that happens to a model between calls, and no Python in a step, is missed."""

import functools
import sys
import threading
from contextvars import ContextVar

import numpy as np
import pytest
import torch
from torch import nn

from tests.decode import models
from tests.decode.models import Pair, assert_same, generate, prompt

SCALE = 1.0
LOCAL, VARIABLE = threading.local(), ContextVar("scale", default=1.0)


class Extra(nn.Module):
    """Follows an MLP with `function(self, x)`."""

    def __init__(self, mlp, function):
        super().__init__()
        self.mlp, self.function, self.count = mlp, function, 0
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.function(self, self.mlp(x)) * SCALE


def with_extra(function, device):
    model = models.build("qwen3")
    model.model.layers[0].mlp = Extra(model.model.layers[0].mlp, function)
    return Pair(model, device)


def mlp(model):
    return model.model.layers[1].mlp


CHANGES = {
    "in place": lambda model: mlp(model).up_proj.weight.data.mul_(2),
    "data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "parameter": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "module": lambda model: setattr(mlp(model), "act_fn", nn.GELU()),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(pair, change, traces):
    pair.check()
    for model in pair:
        CHANGES[change](model)
    pair.check()
    assert len(traces) == (1 if change in ("in place", "data", "buffer") else 2)


@pytest.mark.parametrize("kind", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("change", ["hook", "data", "parameter", "module", "attribute", "buffer"])
def test_a_change_between_steps(pair, change, kind):
    hook = {"hook": lambda model: mlp(model).register_forward_hook(lambda _, __, y: -y)}
    results = []
    for model in pair:

        def callback(ids, scores, model=model):
            if ids.shape[1] == 12:
                (CHANGES | hook)[change](model)
            return scores if kind == "logits_processor" else ids[:, 0] < 0

        results.append(generate(model, prompt(pair.device), **{kind: [callback]}))
    assert_same(*results)
    assert pair.reasons == ["the model changes between steps"]


def test_values_that_python_keeps_out_of_sight(device):
    def scaled(self, x):
        return x * float(self.count) * float(self.array[0]) * LOCAL.scale * VARIABLE.get()

    pair, LOCAL.scale = with_extra(scaled, device), 1.0
    extras = [model.model.layers[0].mlp for model in pair]
    for extra in extras:
        extra.array = np.ones(1)
    for value in 1, 2, 3:  # the third may well have the first's address
        for extra in extras:
            extra.count = np.float32(value)
        pair.check(max_new_tokens=2)
    for extra in extras:
        extra.array[0] = 0.5
    pair.check(max_new_tokens=2)
    LOCAL.scale = -1.0
    pair.check(max_new_tokens=2)
    token = VARIABLE.set(0.25)
    pair.check(max_new_tokens=2)
    VARIABLE.reset(token)


def test_a_branch_on_the_length(pair):
    for model in pair:

        class Late(type(model.model)):
            def forward(self, attention_mask, **options):
                outputs = super().forward(attention_mask=attention_mask, **options)
                if attention_mask.shape[1] > 14:
                    outputs.last_hidden_state = -outputs.last_hidden_state
                return outputs

        model.model.__class__ = Late
    pair.check(prompt(pair.device, [9, 4]), eager="different operators")


def test_changed_code_and_globals(device, monkeypatch):
    pair = with_extra(lambda _, x: x, device)
    pair.check()
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    pair.check()
    monkeypatch.setattr(nn.functional, "silu", lambda x, inplace=False: x.tanh())
    pair.check()
    monkeypatch.setattr(type(mlp(pair.model)), "forward", lambda self, x: x)
    pair.check()


def test_hooks_come_and_go(pair, traces):
    pair.check()
    hooks = [mlp(model).register_forward_hook(lambda _, __, y: -y) for model in pair]
    pair.check(eager="a Qwen3MLP has a hook")
    for hook in hooks:
        hook.remove()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        pair.check(eager="all modules have a hook")
    pair.check()
    assert len(traces) == 1
    for model in pair:
        mlp(model).forward = lambda x: x
    pair.check(eager="wrapped")


def count(self, x):
    self.count += 1
    return x * self.count


def out_of_sight(_, x):
    with torch._C._DisableTorchDispatch():
        x.mul_(2)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (count, "changes Python state"),
        (lambda self, x: x * self.steps.add_(1), "changes a tensor that outlasts it"),
        (lambda _, x: x if x.sum() > 0 else -x, "reads a value back"),
        (lambda _, x: x + x[x > 0].sum(), "reads a value back"),
        (lambda _, x: x * x.flatten().tolist()[0], "cuda: reads a value back, cpu: different"),
        (lambda _, x: nn.functional.dropout(x), "random numbers"),
        (out_of_sight, "other logits"),
    ],
)
def test_what_a_replay_would_miss(function, reason, device):
    if "cpu" in reason:
        reason = dict(each.split(": ") for each in reason.split(", "))[device]
    with_extra(function, device).check(eager=reason)


def test_inputs_that_were_not_foreseen(pair):
    for model in pair:

        @functools.wraps(model.prepare_inputs_for_generation)
        def prepare(ids, own=model.prepare_inputs_for_generation, **options):
            inputs = own(ids, **options)
            inputs["position_ids"] = inputs["position_ids"] + 5 * (ids.shape[1] > 12)
            return inputs

        model.prepare_inputs_for_generation = prepare
    pair.check(eager="do not follow")
