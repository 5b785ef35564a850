"""A sample of the sweep, and which layers of running models rotate."""

import collections
import functools

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import ropekit as rk
from tests.tables import modules, sweep

pytestmark = pytest.mark.filterwarnings("ignore")


def need(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt_neox", "gptj", "deepseek_v3", "gemma3_text", "voxtral"],
)
def test_each_key_removed_and_changed(family):
    need(family)
    results = dict(sweep.cases(family))
    assert [case for case, result in results.items() if result == "differs"] == []
    assert collections.Counter(results.values())["equal"] > len(results) / 3


def test_every_familys_default_config():
    results = dict(case for family in CONFIG_MAPPING for case in sweep.cases(family, limit=1))
    differing = {case.split(",")[0] for case, result in results.items() if result == "differs"}
    # transformers 5.17 put this family's frequencies in ERNIE's order, which it has since undone.
    is_old = transformers.__version__.startswith("5.17.")
    assert differing == ({"cohere_compass_text"} if is_old else set())
    assert collections.Counter(results.values())["equal"] > 200


TINY = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8,
    "intermediate_size_mlp": 32, "num_hidden_layers": 6, "num_attention_heads": 2, "head_dim": 16,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("afmoe", {}),
        ("beam", {}),
        ("cohere2", {}),
        ("cohere2_moe", {"first_k_dense_replace": 1}),
        ("ergo", {}),
        ("exaone4", {}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 6}),
        ("exaone_moe", {}),
        ("flint", {}),
        ("granite_swa", {"layer_rope_theta": [1e4, 0, 1e6] * 2}),
        ("kolibri1", {}),
        ("lfm2", {"full_attn_idxs": [1, 4]}),
        ("llama4_text", {}),
        ("minimax", {}),
        ("muse_glimmer_text", {}),
        ("smollm3", {}),
    ],
)
def test_a_layer_has_a_table_if_it_rotates(monkeypatch, family, options):
    need(family)
    config = CONFIG_MAPPING[family](**TINY | options)
    model = transformers.AutoModel.from_config(config)
    entered, rotated = [], set()
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda layer, _: entered.append(layer))

    def record(rotate, *arguments, **keywords):
        rotated.add(len(entered) - 1)
        return rotate(*arguments, **keywords)

    modeling = modules.modeling(family)
    for name in [name for name in vars(modeling) if name.startswith("apply_rotary")]:
        monkeypatch.setattr(modeling, name, functools.partial(record, getattr(modeling, name)))
    with torch.no_grad():
        model(torch.ones(1, 3, dtype=torch.long), use_cache=False)

    assert rotated
    for index in range(len(model.layers)):
        if index in rotated:
            assert rk.Table.from_config(config, 2, layer=index).cos.shape == (2, 8)
        else:
            with pytest.raises(ValueError, match="does not rotate"):
                rk.Table.from_config(config, 2, layer=index)
