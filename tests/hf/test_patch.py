"""What must keep working around a patched model."""

import copy
import gc
import inspect
import pickle
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import ropekit as rk
from ropekit.hf import _tables
from tests.hf import families
from tests.hf.checks import ALL_FUSED, CLOSE, calls, gradients


def test_only_this_model_changes_and_unpatch_undoes_it(model, stock, ids):
    assert calls(model, ids) == ALL_FUSED
    assert not calls(stock, ids)
    first, second = rk.hf.patch(model), rk.hf.patch(model)
    assert first == second
    assert calls(model, ids) == ALL_FUSED
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
    attention = model.model.layers[0].self_attn, stock.model.layers[0].self_attn
    assert inspect.signature(attention[0].forward) == inspect.signature(attention[1].forward)
    rk.hf.unpatch(model)
    rk.hf.unpatch(model)
    assert not calls(model, ids)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


def test_the_report_reads_well(model):
    lines = [" ".join(line.split()) for line in str(rk.hf.patch(model)).splitlines()]
    assert lines[0] == "ropekit replaced 13 operations and left 0"
    assert "2 x model.layers.*.self_attn.q_norm norm: (x / rms) * w" in lines
    assert (
        "2 x model.layers.*.self_attn rotation: "
        "apply_rotary_pos_emb, half pairs, in one pass with q_norm and k_norm"
    ) in lines


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        rk.hf.patch("Qwen/Qwen3-8B")


def test_saved_files_are_the_same(model, stock, ids, tmp_path):
    model(ids), stock(ids)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for name, each in ("patched", model), ("stock", stock):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    pickled = pickle.dumps(model)
    assert b"ropekit" not in pickled
    restored = pickle.loads(pickled)
    assert torch.equal(restored(ids).logits, stock(ids).logits)
    rk.hf.patch(restored)
    assert calls(restored, ids) == ALL_FUSED


def test_a_copy_runs_on_its_own_weights(model, stock, ids):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert calls(twin, ids) == ALL_FUSED
    assert_close(twin(ids).logits, stock(ids).logits, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_it_survives_a_change_of_dtype(model, stock, ids, dtype):
    model(ids)
    assert calls(model.to(dtype), ids) == ({} if dtype == torch.float64 else ALL_FUSED)
    assert_close(model(ids).logits, stock.to(dtype)(ids).logits, rtol=0.02, atol=0.05)


def test_it_can_be_patched_before_it_has_weights(stock, ids):
    with torch.device("meta"):
        model = type(stock)(stock.config).eval()
        rk.hf.patch(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb
    assert calls(model, ids) == ALL_FUSED
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}],
    ids=["dynamic", "static", "beams"],
)
def test_generate_with_left_padding(model, stock, ids, options):
    rk.hf.patch(model, graphs=False)  # a replayed step makes no calls to count
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"max_new_tokens": 6, "output_logits": True, "pad_token_id": 0, **options}
    with torch.inference_mode(), families.counting() as counts:
        ours, theirs = (
            each.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
            for each in (model, stock)
        )
    assert counts["rotation with norm"] >= 12
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, stock, ids, reentrant):
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, ids), gradients(stock.train(), ids), **CLOSE)
    runs = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    gradients(model, ids)
    assert len(runs) == 2


def test_autocast_with_fp32_weights(model, stock, ids, device):
    exact = gradients(copy.deepcopy(stock), ids)
    with torch.autocast(device, torch.bfloat16):
        assert calls(model, ids)["rotation with norm"] == 2
        ours, theirs = (families.errors(gradients(each, ids), exact) for each in (model, stock))
    assert sum(ours.values()) < 1.5 * sum(theirs.values())


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft_adapters(stock, ids, patch_first):
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"],
            modules_to_save=["input_layernorm"],
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    model = copy.deepcopy(stock)
    if patch_first:
        rk.hf.patch(model)
    model, stock = adapt(model), adapt(stock)
    if not patch_first:
        rk.hf.patch(model)
    assert calls(model, ids)["rotation with norm"] == 2
    assert_close(gradients(model, ids), gradients(stock, ids), **CLOSE)
    assert_close(
        model.merge_and_unload()(ids).logits, stock.merge_and_unload()(ids).logits, **CLOSE
    )


@pytest.mark.parametrize("patch_first", [True, False])
def test_offloading_by_accelerate(stock, ids, patch_first):
    model = copy.deepcopy(stock).cpu()
    if patch_first:
        rk.hf.patch(model)
    accelerate.cpu_offload(model, ids.device)
    if not patch_first:
        rk.hf.patch(model)
    assert calls(model, ids) == {"rotation": 2, "norm": 9}
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    rk.hf.unpatch(model)
    assert not calls(model, ids)


def test_hooks_on_norms_still_run(model, stock, ids):
    for each in model, stock:
        layer = each.model.layers[0]
        layer.self_attn.q_norm.register_forward_hook(lambda module, inputs, output: output * 3)
        layer.post_attention_layernorm.register_forward_pre_hook(lambda module, x: x[0] + 1)
    ours, theirs = (each(ids, output_hidden_states=True) for each in (model, stock))
    assert_close(ours.hidden_states, theirs.hidden_states, **CLOSE)


def test_later_changes_to_a_norm_are_followed(model, stock, ids):
    model(ids)
    for each in model, stock:
        attention = each.model.layers[0].self_attn
        attention.q_norm.variance_epsilon = 0.5
        attention.k_norm = torch.nn.Tanh()
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_torch_compile(model, stock, ids, fullgraph):
    torch.compiler.reset()
    if not fullgraph:
        hook = torch.compiler.disable(lambda *_: None)
        model.model.layers[0].self_attn.k_proj.register_forward_hook(hook)
    model.compile(fullgraph=fullgraph, backend="aot_eager")
    assert_close(gradients(model, ids), gradients(stock, ids), **CLOSE)
    cache = transformers.StaticCache(model.config, 16)
    with torch.no_grad():
        model.forward(ids[:, :-1], past_key_values=cache)
        last = model(ids[:, -1:], past_key_values=cache).logits
    assert_close(last, stock(ids).logits[:, -1:], **CLOSE)


def test_export_gives_the_stock_graph(model, stock, ids):
    ours, theirs = (
        [
            node.target
            for node in torch.export.export(each, (ids,), {"use_cache": False}).graph.nodes
        ]
        for each in (model, stock)
    )
    assert list(map(str, ours)) == list(map(str, theirs))


def test_a_captured_layer_follows_its_inputs(template, cuda):
    stock = copy.deepcopy(template).to(cuda).model
    layer = copy.deepcopy(stock.layers[0])
    rk.hf.patch(layer)
    x, positions = torch.randn(1, 3, 64, device=cuda), torch.arange(3, device=cuda)[None]

    @torch.no_grad()
    def run(layer):
        return layer(x, position_embeddings=stock.rotary_emb(x, positions))

    run(layer)
    graph = torch.cuda.CUDAGraph()
    with families.counting() as counts, torch.cuda.graph(graph):
        output = run(layer)
    assert counts["rotation with norm"] == 1
    positions *= 5
    graph.replay()
    assert_close(output, run(stock.layers[0]), **CLOSE)


def test_tables_are_not_kept(model, ids):
    seen = []
    model.model.rotary_emb.register_forward_hook(lambda m, x, y: seen.append(weakref.ref(y[0])))
    gc.collect()
    before = len(_tables._known)
    model(ids)
    assert seen[0]() is None
    assert len(_tables._known) == before
