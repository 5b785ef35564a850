"""Patches every family of the installed transformers that can be built small, and checks it.

    python -m tests.hf.sweep [--jobs N] [MODEL_TYPE ...]

A family is a directory of transformers.models. Exits with 1 if any gives a wrong result.
"""

import argparse
import collections
import copy
import functools
import multiprocessing
import statistics
import sys
import time
import timeit
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

import ropekit as rk
from tests.hf import families

STATES = ("wrong", "partly fused", "fully fused", "left alone", "not built")


def _untouched(model_type):
    """Most families have neither an RMS norm nor a rotation, which needs no weights to see."""
    try:
        with torch.device("meta"):
            model = families.model_class(model_type)(next(families.configs(model_type))())
    except Exception:
        return False
    return not rk.hf.patch(model).replaced


@torch.no_grad()
def _costs(model, parts):
    """The CPU seconds that `patch` takes, and that the first call takes more than the second."""

    def run():
        for path, arguments in parts:
            families.call(model.get_submodule(path), arguments)

    steps = functools.partial(rk.hf.patch, model), run, run
    patch, first, second = (timeit.timeit(x, timer=time.process_time, number=1) for x in steps)
    return patch, first - second


def _compare_decoding(stock, patched, parts):
    """Asserts that steps on a cache are the same, with each kind of cache that the family takes."""
    for cache in {}, {"cache_implementation": "static", "disable_compile": True}:
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, **cache}

        def logits(model, options=options):
            torch.manual_seed(0)
            ids = dict(parts)[""]["input_ids"]
            return model.generate(ids, return_dict_in_generate=True, **options).logits

        try:
            expected = logits(stock)
        except Exception:
            continue
        torch.testing.assert_close(logits(patched), expected, rtol=1e-3, atol=1e-3)


def examine(model_type, costs):
    """The state, whether a rotation was replaced, and a remark. Adds to `costs`."""
    if _untouched(model_type):
        return "left alone", False, "patch changes nothing"
    try:
        model, parts = families.build(model_type)
    except Exception as error:
        return "not built", False, f"{type(error).__name__}: {error}"
    stock = copy.deepcopy(model)
    try:
        costs.append(_costs(patched := copy.deepcopy(model), parts))
        _compare_decoding(stock, patched, parts)
        report, counts = families.compare(model, parts)
    except Exception as error:
        remark = f"{type(error).__name__}: {error}"
        try:
            families.results(stock, parts)
        except Exception:
            return "not built", False, f"its own backward pass fails with {remark}"
        return "wrong", False, remark
    # A LayerNorm is not ropekit's to replace, so it does not make a model partly fused.
    left = {
        e.detail for e in report.left if e.kind == "rotation" or "RMS" in e.detail.split(":")[0]
    }
    # Nor do an add or an append, which depend on what surrounds a norm or a rotation.
    others = "the residual add", "the cache append"
    left = sorted(left) + [note for note in report.fallbacks if not note.startswith(others)]
    if counts["rotation"] and not counts["rotation with norm"]:
        rotating = {entry.module for entry in report.replaced if entry.kind == "rotation"}
        for entry in report.replaced:
            parent, _, name = entry.module.rpartition(".")
            if parent in rotating and name in (
                "q_norm",
                "query_layernorm",
                "q_layernorm",
                "qk_norm",
            ):
                left = [*left, "its q and k norms are calls of their own"]
                break
    state = "left alone" if not counts else "partly fused" if left else "fully fused"
    return state, counts["rotation"] > 0, f"{dict(counts)} {'; '.join(left)}"


def _job(model_type):
    costs = []
    return model_type, *examine(model_type, costs), costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    model_types = arguments.model_types or sorted({
        *modeling_auto.MODEL_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    })  # fmt: skip
    families.build("llama")  # so that every worker inherits the imports
    states, rotated, costs = collections.defaultdict(list), set(), []
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=16) as pool:
        for model_type, state, rotation, remark, cost in pool.imap_unordered(_job, model_types):
            print(f"{model_type:32} {state:13} {' '.join(remark.split())[:260]}", flush=True)
            costs += cost
            family = model_type_to_module_name(model_type)
            states[family].append(state)
            rotated |= {family} if rotation else set()
    totals = collections.Counter(min(each, key=STATES.index) for each in states.values())
    print(f"\ntransformers {transformers.__version__}, {len(states)} families:")
    print(", ".join(f"{totals[state]} {state}" for state in STATES))
    print(f"{len(rotated)} ran with their rotation replaced")
    for name, times in zip(("patch", "the first call"), zip(*costs, strict=True), strict=False):
        print(f"{name} adds {statistics.median(times):.2f} s, and at most {max(times):.2f}")
    return int(totals["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
