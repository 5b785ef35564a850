"""diffusers' transformers, with tiny configs."""

import copy

import pytest
import torch
from torch.testing import assert_close

import ropekit as rk
from tests.hf import families
from tests.hf.checks import calls, check

diffusers = pytest.importorskip("diffusers")

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
TEXT = 5


def common(**more):
    return {"encoder_hidden_states": torch.randn(2, TEXT, 32), "timestep": torch.rand(2), **more}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, joint_attention_dim=32,
        pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), **HEADS,
    )  # fmt: skip
    ids = {"img_ids": torch.randn(12, 3), "txt_ids": torch.randn(TEXT, 3)}
    return model, common(
        hidden_states=torch.randn(2, 12, 4), pooled_projections=torch.randn(2, 8), **ids
    )


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, joint_attention_dim=32,
        timestep_guidance_channels=16, axes_dims_rope=(4, 4, 4, 4), **HEADS,
    )  # fmt: skip
    ids = {"img_ids": torch.randn(2, 12, 4), "txt_ids": torch.randn(2, TEXT, 4)}
    return model, common(hidden_states=torch.randn(2, 12, 4), guidance=torch.rand(2), **ids)


def wan():
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=32, freq_dim=16, ffn_dim=32, num_layers=2,
        rope_max_seq_len=32, **HEADS,
    )  # fmt: skip
    return model, common(hidden_states=torch.randn(2, 4, 2, 4, 6))


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, joint_attention_dim=32,
        axes_dims_rope=(8, 4, 4), **HEADS,
    )  # fmt: skip
    return model, common(hidden_states=torch.randn(2, 12, 16), img_shapes=[(1, 3, 4)] * 2)


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        cross_attention_dim=32,
        num_layers=2,
        caption_channels=32,
        **HEADS,
    )
    grid = {"num_frames": 2, "height": 2, "width": 3, "encoder_attention_mask": torch.ones(2, TEXT)}
    return model, common(hidden_states=torch.randn(2, 12, 4), **grid)


def hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_layers=1, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=32, pooled_projection_dim=8, rope_axes_dim=(4, 4, 8), **HEADS,
    )  # fmt: skip
    return model, common(
        hidden_states=torch.randn(2, 4, 2, 4, 6), encoder_attention_mask=torch.ones(2, TEXT).long(),
        pooled_projections=torch.randn(2, 8), guidance=torch.rand(2),
    )  # fmt: skip


def z_image():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2,
        cap_feat_dim=16, axes_dims=[8, 4, 4], axes_lens=[64, 16, 16],
    )  # fmt: skip
    for token in model.x_pad_token, model.cap_pad_token:  # which start uninitialised
        torch.nn.init.normal_(token)
    return model, {
        "x": list(torch.randn(2, 4, 1, 4, 6)),
        "t": torch.rand(2),
        "cap_feats": list(torch.randn(2, TEXT, 16)),
    }


# Calls that rotate q and k, and how many of them take in the norms.
MODELS = {
    flux: (5, 5),  # a double-stream block takes one for each stream of q and of k
    flux2: (5, 5),
    wan: (2, 2),
    qwen_image: (2, 2),
    ltx: (2, 2),
    hunyuan_video: (3, 1),  # a single-stream block rotates a slice of what it has normalised
    z_image: (3, 3),
}


def build(make, device, dtype=torch.float32):
    def move(name, value):
        if isinstance(value, list):
            return [move(name, each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() and "ids" not in name else None)

    torch.manual_seed(0)
    model, inputs = make()
    model = families.randomise(model).eval().to(device, dtype)
    return model, {name: move(name, value) for name, value in inputs.items()}


@pytest.mark.parametrize("make", MODELS)
def test_outputs_gradients_and_the_report(device, make):
    stock, inputs = build(make, device)
    report, counts = check(stock, **inputs)
    assert (counts["rotation"], counts["rotation with norm"]) == MODELS[make]
    rotations = [entry.detail for entry in report.replaced if entry.kind == "rotation"]
    assert rotations
    assert all("interleaved pairs" in detail for detail in rotations)
    assert all("LayerNorm" in entry.detail for entry in report.left)
    assert not report.fallbacks
    norms = {path for path, x in stock.named_modules() if type(x).__name__ == "RMSNorm"}
    assert norms == {entry.module for entry in report.replaced if entry.kind == "norm"}


@pytest.mark.parametrize("make", MODELS)
@torch.inference_mode()
def test_bfloat16(device, make):
    stock, inputs = build(make, device, torch.bfloat16)
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    assert any(entry.kind == "rotation" for entry in report.replaced)
    assert calls(model, **inputs)["rotation with norm"] == MODELS[make][1]
    ours, theirs = (families.first_tensor(each(**inputs)).float() for each in (model, stock))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert not report.fallbacks


def test_a_processor_exchanged_later_runs(device):
    class Silent:
        def __call__(self, attn, hidden_states, *rest):
            return hidden_states * 0

    stock, inputs = build(wan, device)
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    model(**inputs)
    for each in model, stock:
        each.blocks[0].attn1.set_processor(Silent())
    assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert report.fallbacks[0].startswith("processor: it has been replaced")
