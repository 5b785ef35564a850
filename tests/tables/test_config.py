"""config.json as models publish it and as people save it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import ropekit as rk
from testing.arrays import assert_same_bits

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 64}
LINEAR = SIZES | {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
LONGROPE = {
    "head_dim": 4,
    "max_position_embeddings": 16384,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [4, 4]},
}
DYNAMIC = SIZES | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


def table_of(config, *arguments, **options):
    table = rk.Table.from_config(config, *arguments, **options)
    return np.stack([table.cos, table.sin])


def scaled(**parameters):
    return SIZES | {"rope_scaling": parameters}


@pytest.mark.parametrize(
    "config",
    [
        SIZES | {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2}},
        SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}},
        LINEAR | {"head_dim": None, "rope_parameters": None, "partial_rotary_factor": None},
        LINEAR | {"rope_theta": None, "rope_parameters": {"rope_theta": 5e5, "type": "default"}},
        LINEAR | {"rope_scaling": {"type": "linear", "rope_type": None, "factor": 2}},
        LINEAR | {"head_dim": 64.0, "hidden_size": 1000, "max_position_embeddings": 64.0},
        LINEAR | {"head_dim": 128, "partial_rotary_factor": 0.5},
        LINEAR | {"head_dim": 256, "rotary_pct": 0.25},
        LINEAR | {"head_dim": 192, "qk_rope_head_dim": 64},
        LINEAR | {"head_dim": 128, "rotary_dim": 64},
        {"hidden_size": 7, "text_config": LINEAR, "vision_config": {"rope_theta": 100}},
        LINEAR | {"rope_theta": None, "rope_base": 5e5, "rope_interleaved": True, "properties": 1},
        LINEAR | {"alibi": False, "position_embedding_type": "rope", "rope_position_scale": 1},
        LINEAR
        | {"rope_scaling": {"type": "linear", "factor": 2, "beta_fast": 9, "attn_factor": 1}},
        {"thinker_config": {"text_config": LINEAR}},
        SimpleNamespace(text_config=SimpleNamespace(**LINEAR)),
    ],
)
def test_spellings(config):
    assert_same_bits(table_of(config), table_of(LINEAR))
    assert table_of(config).shape == (2, 64, 32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files(tmp_path, encoding, newline):
    path = tmp_path / "config.json"
    text = json.dumps(LINEAR | {"name": "modèle"}, indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline=newline)
    for source in (path, str(path), tmp_path):
        assert_same_bits(table_of(source), table_of(LINEAR))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not valid JSON: Expecting value: line 1"),
        (b'{"head_dim": 64,\n"rope_th', "is not valid JSON: Unterminated string.*line 2"),
        (b'{"name": "\xe9"}', "is not valid JSON: 'utf-8' codec"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[1]", "must hold a JSON object, got list"),
    ],
    ids=range(5),
)
def test_invalid_files(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"config.json {message}") as raised:
        rk.Table.from_config(tmp_path)
    assert "\n" not in str(raised.value)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        rk.Table.from_config(tmp_path)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(ValueError, match=r"larger than a config may be \(64 MiB\)"):
        rk.Table.from_config(file.name)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (scaled(rope_type="magic"), "rope_type must be 'default', .* got 'magic'"),
        (scaled(type=7), "rope_type must be .* got '7'"),
        (scaled(factor=2), "have a factor but no rope_type"),
        (scaled(type="linear"), "factor is required"),
        (scaled(type="linear", factor=0), "factor must be a positive finite number, got 0"),
        (scaled(type="linear", factor="2"), "factor must be a positive finite number, got '2'"),
        (scaled(type="linear", factor=1e-45), "not finite"),
        (scaled(type="llama3", factor=8), "low_freq_factor is required"),
        (scaled(type="yarn", factor=8, truncate="no"), "truncate must be true or false"),
        (scaled(type="longrope", short_factor=[1]), "one value for each of the 32 pairs, got 1"),
        (scaled(type="longrope", short_factor=1), "short_factor must be a list, got 1"),
        (SIZES | {"rope_scaling": "linear"}, "rope_scaling must be an object, got 'linear'"),
        (SIZES | {"text_config": "llama"}, "text_config must be an object"),
        (SIZES | {"rope_theta": float("nan")}, "rope_theta must be a positive finite number"),
        (SIZES | {"rope_theta": True}, "rope_theta must be a positive finite number, got True"),
        (SIZES | {"head_dim": 64.5}, "head_dim must be a positive integer, got 64.5"),
        (SIZES | {"head_dim": 2**40}, r"head_dim must be in \[1, 32768\]"),
        (SIZES | {"partial_rotary_factor": 1.5}, "partial_rotary_factor must be at most 1"),
        (SIZES | {"max_position_embeddings": 2**30}, "rows must be at most 16777216"),
        (SIZES | {"model_type": "novel"}, "this novel model states no rotary base"),
        (SIZES | {"rope_alpha": 2}, "^rope_alpha bears on the rotation"),
        (SIZES | {"ropeTheta": 2}, "^ropeTheta bears on the rotation"),
        (SIZES | {"rope_type": "linear"}, "^rope_type bears on the rotation"),
        (SIZES | {"scaling_factor": 2}, "^scaling_factor bears on the rotation"),
        (SIZES | {"attn_config": {"rope_theta": 5e5}}, "^attn_config.rope_theta bears on"),
        (SIZES | {"per_layer_config": {"0": {"rope_theta": 9}}}, "^rope_theta bears on"),
        (SIZES | {"rope_theta": 1e4, "rope_base": 5e5}, "^rope_base is 500000.0, but .* of 10000"),
        (SIZES | {"model_type": "llama", "rope_base": 5e5}, "^rope_base is 500000.0, but"),
        (SIZES | {"model_type": "llama", "no_rope_layers": [1, 0]}, "^no_rope_layers bears on"),
        (SIZES | {"rotary_dim": 16, "rotary_pct": 0.5}, "share of head_dim is 32, but .* of 16"),
        (SIZES | {"rope_theta": [1e4, 1e6]}, "a list of rope_theta needs layer_types"),
        (SIZES | {"no_rope_layers": ["0"]}, "each of no_rope_layers must be a positive"),
        (SIZES | {"yarn": {"apply_scale": "false"}}, "apply_scale must be true or false"),
        (SIZES | {"num_hidden_layers": 10**9}, "at most 4096 layers"),
        (scaled(type="yarn", factor=4, attn_factor=0.88), "^attn_factor bears on the rotation"),
        (scaled(type="linear", factor=4, colour=1), "^colour bears on the rotation"),
        (scaled(type="linear", factor=4, alpha=8), "^alpha bears on the rotation"),
        ({"model_type": "t5gemma2", "decoder": LINEAR}, "pass the config's decoder$"),
        (SIZES | {"model_type": "qwen2_vl", "spatial_patch_size": 14}, "use Table.from_grid"),
        (SIZES | {"patch_size": 14}, "use Table.from_grid"),
        ({"head_dim": 4, "partial_rotary_factor": 0.75}, "rotated width must be even.* got 3"),
        ({"hidden_size": 64}, "needs head_dim, or hidden_size and num_attention_heads"),
        ({"head_dim": 64}, "rows is needed"),
    ],
)
def test_invalid_configs(config, message):
    with pytest.raises(ValueError, match=message):
        rk.Table.from_config(config)


def test_a_config_must_be_one():
    with pytest.raises(TypeError, match="config must be a dict, a config object or a path"):
        rk.Table.from_config(None)


def test_an_explicit_yarn_attention_factor_is_kept():
    assert table_of(scaled(type="yarn", factor=64, attention_factor=1))[0, 0, 0] == 1
    assert table_of(scaled(type="yarn", factor=64))[0, 0, 0] == pytest.approx(1.4159, abs=1e-4)


def angle_at_position_1(table):
    return np.arctan2(table[1, 1, 0], table[0, 1, 0])


def test_longrope_goes_by_length_and_not_by_capacity():
    with pytest.warns(UserWarning, match="4096 rows, not 16384"):
        short = table_of(LONGROPE, rows=16384, seq_len=100)
    assert (short.shape[1], angle_at_position_1(short)) == (4096, pytest.approx(1))
    assert angle_at_position_1(table_of(LONGROPE, seq_len=4096)) == pytest.approx(1)
    long = table_of(LONGROPE, seq_len=4097)
    assert (long.shape[1], angle_at_position_1(long)) == (16384, pytest.approx(0.25))


@pytest.mark.parametrize(("config", "context"), [(LONGROPE, 4096), (DYNAMIC, 64)])
def test_without_a_length_the_table_ends_where_its_frequencies_do(config, context):
    assert_same_bits(table_of(config), table_of(config, rows=context, seq_len=3))
    with pytest.warns(UserWarning, match=f"{context} rows, not 16384.*seq_len"):
        table = rk.Table.from_config(config, rows=16384)
    assert_same_bits(table.sin, table_of(config)[1])
    with pytest.raises(IndexError):
        rk.rope(np.ones((1, 1, 64), np.float32), None, table, np.array([context]))


def test_a_dynamic_table_ends_with_its_sequence():
    with pytest.warns(UserWarning, match="100 rows, not 200"):
        assert_same_bits(table_of(DYNAMIC, rows=200, seq_len=100), table_of(DYNAMIC, seq_len=100))


def test_the_config_is_not_changed():
    config = LINEAR | {"rope_local_base_freq": 100, "alibi": False}
    before = json.dumps(config)
    table_of(config, layer_type="full_attention")
    assert json.dumps(config) == before


def test_layer_numbers():
    config = SIZES | {"layer_types": ["a", "a", "a", "b"], "layer_rope_theta": [1e4, 100, 0, 100]}
    for choice in ({"layer": 1}, {"layer_type": "b"}, {"layer": 3, "layer_type": "b"}):
        assert_same_bits(table_of(config, **choice), table_of(SIZES | {"rope_theta": 100}))
    for choice, message in [
        ({"layer_type": "a"}, "differ: pass one's number as layer"),
        ({"layer": 2}, "layer 2 of this model does not rotate"),
        ({"layer": 4}, "layer must be less than 4, got 4"),
        ({"layer": -1}, "layer must not be negative"),
        ({"layer": 0, "layer_type": "b"}, "layer 0 is of type a, not b"),
    ]:
        with pytest.raises(ValueError, match=message):
            table_of(config, **choice)


def test_layer_types():
    layers = {"full_attention": LINEAR["rope_scaling"], "sliding_attention": {"rope_theta": 100}}
    config = SIZES | {"rope_theta": 5e5, "rope_parameters": layers | {"linear_attention": None}}
    older = LINEAR | {"rope_local_base_freq": 100}
    for source in (config, older):
        assert_same_bits(table_of(source, layer_type="full_attention"), table_of(LINEAR))
        local = table_of(source, layer_type="sliding_attention")
        assert_same_bits(local, table_of(SIZES | {"rope_theta": 100}))
        with pytest.raises(ValueError, match=r"layer_type must be one of full_attention.*got None"):
            table_of(source)
    with pytest.raises(ValueError, match="linear_attention layers of this model do not rotate"):
        table_of(config, layer_type="linear_attention")
    with pytest.raises(ValueError, match="layer_type must be one of full_attention, got 'ful'"):
        table_of(LINEAR | {"layer_types": ["full_attention"]}, layer_type="ful")
