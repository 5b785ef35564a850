"""Every family of the installed transformers, with each rotary key in turn removed and changed.

    python -m tests.tables.sweep [FAMILY ...]

A case is one config, layer type and sequence length that transformers' rotary module accepts. Its
table must equal the module's, or be refused. A model without such a module must be refused, also
with a rope_theta added. Prints each one that differs, and the counts.
"""

import collections
import copy
import itertools
import sys
import warnings

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import ropekit as rk
from tests.tables import modules

ORIGINAL = "original_max_position_embeddings"
LENGTHS = (3, 3_000_000)  # Within every context, and past it.
SIZES = ("hidden_size", "num_attention_heads", "max_position_embeddings", "kv_channels")
SCALINGS = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, ORIGINAL: 512, "beta_fast": 16.0, "beta_slow": 2.0},
    "llama3": {"factor": 8.0, ORIGINAL: 512, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {ORIGINAL: 512},
    "proportional": {"partial_rotary_factor": 0.5},
}
# Keys that some family reads, tried on all of them.
TOP_KEYS = {
    "rope_theta": 7e4, "rotary_emb_base": 7e4, "rope_local_base_freq": 7e4, "swa_rope_theta": 7e4,
    "global_rope_theta": 7e4, "local_rope_theta": 7e4, "compress_rope_theta": 7e4,
    "partial_rotary_factor": 0.75, "rotary_pct": 0.75, "rotary_dim": 16, "qk_rope_head_dim": 16,
    "head_dim": 48, "global_head_dim": 48, "swa_head_dim": 48, "attention_head_dim": 48,
    "kv_channels": 48, ORIGINAL: 256, "rope_scaling": {"rope_type": "linear", "factor": 5.0},
}  # fmt: skip
INNER_KEYS = {
    "partial_rotary_factor": 0.75, "factor": 5.0, "attention_factor": 0.9, "alpha": 50.0,
    "truncate": False, "mscale": 0.7, "short_mscale": 1.2, ORIGINAL: 256,
}  # fmt: skip
# Where the default config does not rotate, or transformers cannot run it.
STARTS = {
    "esm": {"position_embedding_type": "rotary"},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["attention"] * 32},
    "zamba2": {"use_mem_rope": True},
    "seamless_m4t": {"position_embeddings_type": "rotary"},
    "wav2vec2-bert": {"position_embeddings_type": "rotary"},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary"},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "minimax_m3_vl_text": {"partial_rotary_factor": 0.5},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": {"mrope_section": [16] * 4}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 5e4}}},
}


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception:  # transformers refuses a config in many ways.
        return None


def default_file(family):
    kind = CONFIG_MAPPING[family]
    config = attempt(kind, **copy.deepcopy(STARTS.get(family, {})))
    if config is not None and kind.model_type == family:
        return modules.saved(config)
    return None


def text_path(file):
    """The keys that lead to the language model's config."""
    key = next(
        (key for key in ("text_config", "thinker_config", "vlm_config") if file.get(key)), ""
    )
    return (key, *text_path(file[key])) if key else ()


def bears(key):
    return bool(modules.SPEAKS_OF_ROTATION.search(key)) or "head_dim" in key


def entries(file):
    """The paths of the dicts that hold rope parameters."""
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := file.get(name), dict):
            nested = [(name, key) for key, value in rope.items() if isinstance(value, dict)]
            yield from nested or [(name,)]


def at(file, path):
    for key in path:
        file = file[key]
    return file


def edited(file, path, key, *value):
    """A copy with the key set to the value, or without it."""
    head, *rest = (*path, key)
    if rest:
        return file | {head: edited(file[head], rest[:-1], key, *value)}
    return file | {key: value[0]} if value else {k: v for k, v in file.items() if k != key}


def changed(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, list) and value and not isinstance(value[0], str):
        return [changed(key, item) for item in value]
    if isinstance(value, int | float):
        return value / 2 if "partial" in key else value * 2
    return None


def flat(file):
    """The form that transformers 4 saved, with the base and the share at the top level."""
    rope = dict(at(file, next(entries(file))))
    top = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {"rope_scaling": rope} if rope.get("rope_type") != "default" else {}
    rest = {k: v for k, v in file.items() if k not in ("rope_parameters", "per_layer_config")}
    return rest | top | scaling


def scaled(file, name, pairs):
    scaling = {"rope_type": name} | SCALINGS[name]
    if name == "longrope":
        scaling |= {"short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs}
        if file["model_type"] == "phimoe":
            scaling |= {"short_mscale": 1.1, "long_mscale": 1.3}
    for path in list(entries(file)):
        kept = {k: v for k, v in at(file, path).items() if k.startswith(("rope", "part", "mrope"))}
        file = edited(file, path[:-1], path[-1], kept | scaling)
    return file


def edits(file, top_keys):
    yield "as it is", file
    own = [key for key in file if bears(key) or key in (*SIZES, "layer_types", "per_layer_config")]
    places = [((), own, top_keys)]
    places += [(path, list(at(file, path)), INNER_KEYS) for path in entries(file)]
    for path, keys, others in places:
        for key in keys:
            name = ".".join((*path, key))
            yield f"without {name}", edited(file, path, key)
            yield f"null {name}", edited(file, path, key, None)
            if (value := changed(key, at(file, path)[key])) is not None:
                yield f"changed {name}", edited(file, path, key, value)
        for key, value in others.items():
            if at(file, path).get(key) is None:
                yield f"with {'.'.join((*path, key))}", edited(file, path, key, value)


def parent_variants(file, path):
    """The language model has a sweep of its own. This one is of what a parent adds to it."""
    yield "saved, as it is", file
    for key, value in TOP_KEYS.items():
        yield f"saved, with {key}", file | {key: value}
    unnamed = edited(file, path, "model_type")
    for form, start in (("saved", file), ("unnamed", unnamed)):
        for key in (*SIZES, *filter(bears, at(file, path))):
            yield f"{form}, without {'.'.join(path)}.{key}", edited(start, path, key)


def variants(file):
    if path := text_path(file):
        yield from parent_variants(file, path)
        return
    forms = {"saved": file}
    if any(entries(file)):
        turns = their_turns(file, LENGTHS[:1]).values()
        pairs = next((len(turn) for each in turns for turn in each), 1)
        forms |= {"flat": flat(file)} | {name: scaled(file, name, pairs) for name in SCALINGS}
        forms["flat yarn"] = flat(forms["yarn"])
    for form, start in forms.items():
        is_plain = form in ("saved", "flat", "yarn", "flat yarn")
        for edit, variant in edits(start, TOP_KEYS if is_plain else {}):
            yield f"{form}, {edit}", variant


def their_turns(file, lengths):
    """For each layer type and length, the turns of the model's layers."""
    config = attempt(modules.parse, file)
    for key in text_path(file):
        config = getattr(config, key, None)
    found = {}
    for layer_type, each in (attempt(modules.rotary_modules, config) or {}).items():
        for length in lengths:
            turns = [attempt(modules.first_turn, module, length) for module in each]
            if turns and all(turn is not None for turn in turns):
                found[layer_type, length] = turns
    return found


def outcome(file, turns, layer_type=None, length=None):
    try:
        table = rk.Table.from_config(file, 2, layer_type, seq_len=length)
    except ValueError as error:
        return str(error)
    is_equal = turns and all(modules.same_turn(table, turn) for turn in turns)
    return "equal" if is_equal else "differs"


def has_table(file):
    """Whether the model turns its channels by a position along one axis."""
    text = at(file, text_path(file))
    is_grid = "axial" in str(text.get("rope_parameters")) or (
        "patch_size" in text and "vocab_size" not in text
    )
    speaks = any(map(modules.SPEAKS_OF_ROTATION.search, text))
    family = text.get("model_type")
    return speaks and not is_grid and (family in modules.SINUSOIDS or modules.module_class(family))


def cases(family, limit=None):
    """Yields a description of each case, and "equal", "differs" or the refusal."""
    file = default_file(family)
    if file is None or family == "roformer":  # It has no rotary module: test_transformers.py.
        return
    if not has_table(file):
        yield f"{family}, saved, as it is, None, no table", outcome(file, [])
        stale = edited(file, text_path(file), "rope_theta", 1e4)
        yield f"{family}, saved, with rope_theta, None, no table", outcome(stale, [])
        return
    for name, variant in itertools.islice(variants(file), limit):
        varies = any(word in str(variant) for word in ("dynamic", "longrope"))
        for (layer_type, length), turns in their_turns(variant, LENGTHS[: 1 + varies]).items():
            case = f"{family}, {name}, {layer_type}, {length} tokens"
            yield case, outcome(variant, turns, layer_type, length)


def main(families):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts, swept = collections.Counter(), set()
    for family in families or CONFIG_MAPPING:
        for case, result in cases(family):
            swept.add(family)
            counts[result if result in ("equal", "differs") else "refused"] += 1
            if result == "differs":
                print("differs:", case)
    print(f"transformers {transformers.__version__}: {len(swept)} families,", end=" ")
    print(f"{counts.total()} cases:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return bool(counts["differs"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
