"""A patched model computes what the unpatched one would compute now, and the report says how."""

import copy
import functools
import types

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import ropekit as rk
from tests.hf.checks import ALL_FUSED, CLOSE, agree, calls, check


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("wraps", [True, False])
def test_a_wrapped_rotation_runs_on_real_data_only(stock, ids, monkeypatch, patch_first, wraps):
    original, seen, state = qwen3.apply_rotary_pos_emb, [], {"zero": False}

    def wrapper(q, k, cos, sin):
        seen.append(q)
        q, k = original(q, k, cos, sin)
        return q * 0 if state["zero"] else q, k

    model = copy.deepcopy(stock)
    if patch_first:
        report = rk.hf.patch(model)
        model(ids)
    wrapper = functools.wraps(original, updated=())(wrapper) if wraps else wrapper
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", wrapper)
    if not patch_first:
        report = rk.hf.patch(model)
    assert not seen
    model(ids), stock(ids)
    assert_close(seen[:2], seen[2:], **CLOSE)
    state["zero"] = True
    agree(model, stock, ids)
    assert "apply_rotary_pos_emb: it " in str(report.fallbacks if patch_first else report.left)


def test_a_flag_that_a_pure_wrapper_reads_is_followed(stock, ids, monkeypatch):
    original, flags = qwen3.apply_rotary_pos_emb, types.SimpleNamespace(zero=False)

    def wrapper(q, k, cos, sin):
        q, k = original(q, k, cos, sin)
        return (q * 0, k) if flags.zero or q.shape[2] > 9 else (q, k)

    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", wrapper)
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    assert calls(model, ids) == ALL_FUSED
    assert not report.fallbacks
    agree(model, stock, ids.repeat(1, 2))
    assert report.fallbacks
    flags.zero = True
    agree(model, stock, ids)


def halved(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords) * 0.5


def silent(self, hidden_states, **keywords):
    return hidden_states * 0, None


@pytest.mark.parametrize(
    ("owner", "name", "change", "note"),
    [
        (qwen3.Qwen3Attention, "forward", lambda _: silent, "Qwen3Attention.forward"),
        (qwen3.Qwen3DecoderLayer, "forward", halved, "Qwen3DecoderLayer.forward"),
        (qwen3.Qwen3RMSNorm, "forward", halved, "Qwen3RMSNorm"),
        (qwen3, "rotate_half", halved, "apply_rotary_pos_emb"),
        (qwen3.rotate_half, "__code__", lambda _: (lambda x: x).__code__, "apply_rotary_pos_emb"),
        (qwen3, "apply_rotary_pos_emb", torch.no_grad(), "apply_rotary_pos_emb"),
        (torch, "rsqrt", halved, "Qwen3RMSNorm"),
        (torch.Tensor, "mean", halved, "Qwen3RMSNorm: Tensor.mean has been replaced"),
    ],
)
def test_code_replaced_later_runs(
    model, report, stock, ids, monkeypatch, owner, name, change, note
):
    model(ids)
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, change(getattr(owner, name)))
        agree(model, stock, ids)
        assert any(each.startswith(note) for each in report.fallbacks)
    assert calls(model, ids) == ALL_FUSED


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_every_call_of_a_module_can_be_wrapped(model, stock, ids, monkeypatch, name):
    call, seen = getattr(nn.Module, name), []

    def wrapper(module, *arguments, **keywords):
        seen.append(type(module))
        return call(module, *arguments, **keywords)

    model(ids)
    monkeypatch.setattr(nn.Module, name, wrapper)
    model(ids), stock(ids)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize("kind", [qwen3.Qwen3RMSNorm, nn.Linear])
def test_a_weight_that_becomes_a_property_is_followed(model, stock, ids, monkeypatch, kind):
    model(ids)
    doubled = property(lambda module: 2 * module._parameters["weight"])
    monkeypatch.setattr(kind, "weight", doubled, raising=False)
    agree(model, stock, ids)


def test_what_a_wrapped_product_changes_is_seen_when_it_should_be(model, stock, ids, monkeypatch):
    linear, results = nn.functional.linear, []
    for each in model, stock:
        attention = each.model.layers[0].self_attn

        def wrapper(x, weight, bias, attention=attention):
            if weight is attention.k_proj.weight:  # q's norm has run by now
                attention.q_norm.weight.data.neg_()
            return linear(x, weight, bias)

        monkeypatch.setattr(nn.functional, "linear", wrapper)
        results.append(each(ids).logits)
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("path", ["", "self_attn.q_norm", "input_layernorm"])
def test_a_forward_wrapped_on_the_instance_runs(model, report, stock, ids, path):
    model(ids)
    for each in model, stock:
        module = each.model.layers[1].get_submodule(path)
        module.forward = functools.wraps(module.forward)(halved(module.forward))
    agree(model, stock, ids)
    assert "wrapped its forward" in str(report.fallbacks)


def test_a_wrapped_forward_is_copied_with_its_module(model, stock, ids):
    for each in model, stock:
        norm = each.model.norm
        norm.before = norm.forward
        norm.forward = types.MethodType(lambda self, x: self.before(x) * 2, norm)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.model.norm.weight)
    agree(twin, stock, ids)


def test_an_add_that_a_hook_keeps_from_the_next_layer_is_reported(model, report, ids):
    model(ids)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert calls(model, ids)["norm with add"] == 3
    assert report.fallbacks[0].startswith("the residual add before the next norm: a hook")


class OnInstancesOnly:
    def __get__(self, instance, _):
        return instance.compiled


class Scripted(nn.Module):
    """As in TorchScript's modules, the class has no forward to show."""

    forward = OnInstancesOnly()

    def __init__(self, module):
        super().__init__()
        self.forward = self.compiled = module.forward


def test_a_scripted_part_runs(model, stock, ids):
    for each in model, stock:
        layer = each.model.layers[0]
        layer.mlp.up_proj, layer.mlp.act_fn = Scripted(layer.mlp.up_proj), Scripted(nn.Tanh())
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


def test_a_class_exchanged_later_runs(model, stock, ids):
    class Halved(qwen3.Qwen3RMSNorm):
        def forward(self, x):
            return super().forward(x) * 0.5

    class Called(qwen3.Qwen3RMSNorm):
        def __call__(self, x):
            return super().__call__(x) + 1

    model(ids)
    for each in model, stock:
        each.model.layers[0].self_attn.q_norm.__class__ = Halved
        each.model.layers[1].input_layernorm.__class__ = Called
    agree(model, stock, ids)


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.eps, self._scale = 1e-6, scale

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self._scale


def test_each_norm_has_its_own_private_attributes(device):
    stock = nn.Sequential(Scaled(1.0), nn.Linear(8, 8), Scaled(3.0)).to(device)
    x = torch.randn(3, 8, device=device)
    assert check(stock, x)[1] == {"norm": 1}
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    model(x)
    model[0]._scale = stock[0]._scale = 2.0
    assert_close(model(x), stock(x))
    assert report.fallbacks == ["Scaled: it is not an RMS norm"]


class Choosy(nn.RMSNorm):
    def forward(self, x):
        y = nn.RMSNorm.forward(self, x)
        return -y if self.part is None or self.function is halved else y


@pytest.mark.parametrize("change", [{"part": None}, {"function": halved}])
def test_which_object_an_attribute_holds_is_followed(device, change):
    model, x = Choosy(8, device=device), torch.randn(3, 8, device=device)
    model.part, model.function = nn.Tanh(), silent
    rk.hf.patch(model)
    assert calls(model, x) == {"norm": 1}
    expected = -model(x)
    for name, value in change.items():
        setattr(model, name, value)
    assert_close(model(x), expected)


def test_a_rotation_keeps_its_clamp(stock, ids, monkeypatch):
    def clamped(q, k, cos, sin):
        cos, sin = cos[:, None], sin[:, None]
        q, k = q * cos + qwen3.rotate_half(q) * sin, k * cos + qwen3.rotate_half(k) * sin
        return q.clamp(-16, 16), k.clamp(-16, 16)

    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", clamped)
    stock.model.layers[0].self_attn.q_norm.weight.data[::7] = 40
    report, _ = check(stock, ids)
    assert {entry.detail for entry in report.left} == {"apply_rotary_pos_emb: it uses Tensor.clamp"}


def by_hand(attributes):
    def shallow(module):
        twin = object.__new__(type(module))
        twin.__dict__ = attributes(vars(module))
        return twin

    return shallow


@pytest.mark.parametrize(
    "shallow",
    [
        copy.copy,
        nn.Module._replicate_for_data_parallel,
        *map(by_hand, [dict, copy.copy, copy.deepcopy, lambda x: {**x}, lambda x: dict(x.items())]),
    ],
)
def test_a_shallow_copy_runs_on_its_own_parts(model, stock, ids, shallow):
    norms = []
    for each in model, stock:
        layer = each.model.layers[1] = shallow(each.model.layers[1])
        layer._modules = dict(layer._modules, mlp=nn.Tanh())
        norm = layer.input_layernorm = shallow(layer.input_layernorm)
        norm._parameters = {"weight": nn.Parameter(each.model.norm.weight.detach() * 3)}
        norms.append(norm)
    x = torch.randn(3, len(norm.weight), device=ids.device)
    assert_close(norms[0](x), norms[1](x))
    assert_close(norms[0].forward(x), norms[1](x))
    agree(model, stock, ids)


@pytest.mark.parametrize("attributes", [dict, lambda shared: shared])
def test_a_class_that_takes_over_a_modules_attributes_runs(model, stock, ids, attributes):
    class Halved(qwen3.Qwen3RMSNorm):
        def __init__(self, module):
            self.__dict__ = attributes(vars(module))

        def forward(self, x):
            return super().forward(x) * 0.5

    for each in model, stock:
        layer = each.model.layers[1]
        layer.self_attn.q_norm = Halved(layer.self_attn.q_norm)
        each.model.norm = Halved(each.model.norm)
    agree(model, stock, ids)
    x = torch.randn(3, len(stock.model.norm.weight), device=ids.device)
    assert_close(model.model.norm(x), stock.model.norm(x))


@torch.inference_mode()
def test_what_a_hook_changes_in_place_is_seen_when_it_should_be(model, stock, ids):
    for each in model, stock:
        kept, (first, second) = [], each.model.layers
        first.self_attn.q_proj.register_forward_hook(lambda m, x, y, kept=kept: kept.append(y))
        first.self_attn.v_proj.register_forward_pre_hook(
            lambda m, x, kept=kept: (kept[0].zero_(), x)[1]
        )
        first.register_forward_hook(lambda m, x, y: y.data.add_(1))
        norm = second.self_attn.q_norm
        second.self_attn.k_proj.register_forward_hook(
            lambda m, x, y, norm=norm: (norm.weight.neg_(), y)[1]
        )
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


def test_it_survives_the_kernels_package(template, ids, tmp_path):
    kernels = pytest.importorskip("kernels")
    template.save_pretrained(tmp_path)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), ids.cpu()
    report = rk.hf.patch(model)
    for change in (
        model.train,
        model.eval,
        lambda: kernels.kernelize(model, mode=kernels.Mode.INFERENCE),
    ):
        change()
        assert calls(model, ids) == ALL_FUSED
        assert calls(model.model.norm, torch.ones(2, model.config.hidden_size)) == {"norm": 1}
    assert not report.fallbacks
    rk.hf.unpatch(model)
    assert not calls(model.train(), ids)
