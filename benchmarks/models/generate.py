"""Decoding through `generate`: stock, patched, on transformers' compiled static cache, and vLLM.

    python -m benchmarks generate [--only REGEX] [--contenders NAME ...] [--json FILE]

bf16, random weights in published shapes, 256 new tokens. A token's time is the whole call's, less
that of a call which stops after the prompt, over 255. Each contender has a process of its own.
vLLM's go first, with the GPU to themselves. The others share their weights. All cases together
need 80 GB on the GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import inspect
import itertools
import json
import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.common.harness import default_device, describe, in_brief, print_table
from benchmarks.common.workers import new_process
from ropekit import hf
from ropekit._generate import QWEN3, random_model, timed

_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_FIELDS = "model_type", *_SIZES, "num_key_value_heads", "head_dim", "vocab_size"


def _shape(*values: Any, tied: bool, **others: Any) -> dict[str, Any]:
    return dict(zip(_FIELDS, values, strict=True), tie_word_embeddings=tied, **others)


MODELS = {
    "Qwen3-0.6B": QWEN3,
    "Qwen3-8B": _shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, tied=False),
    "Llama-3.2-1B": _shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, tied=True),
    "Gemma-2-2B": _shape("gemma2", 2304, 9216, 26, 8, 4, 256, 256000, tied=True),
    "OLMo-2-1B": _shape("olmo2", 2048, 8192, 16, 16, 16, 128, 100352, tied=False),
}
STOCK, OURS, STATIC, VLLM = CONTENDERS = "stock", "ropekit", "static", "vLLM"
NEW_TOKENS, LONGEST, END = 256, 8192 + 512, 2
ROUNDS, ENOUGH_SECONDS = 3, 2.0
TOKEN, CALL, PEAK = "ms a token", "ms a call", "peak MiB"
FIRST, FIRST_PROMPT = "first call, ms more", "of that, in the prompt"


class Case(NamedTuple):
    model: str
    batch: int = 1
    prompt: int = 512
    top_p: float | None = None

    def __str__(self) -> str:
        sampling = ", top-p" if self.top_p else ""
        return f"{self.model}, batch {self.batch}, prompt {self.prompt}{sampling}"

    def ids(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(END + 1, 90, (self.batch, self.prompt), generator=generator)


_VARIANTS: list[Any] = [(), (8,), (32,), (1, 8192), (1, 512, 0.9)]
CASES = [Case(name, *each) for name in MODELS for each in _VARIANTS if "Qwen" in name or not each]
Generate = Callable[[Case, int], Any]  # gives that many new tokens for each row
Figures = dict[str, float]


def _settings(name: str) -> dict[str, Any]:
    return MODELS[name] | {"max_position_embeddings": LONGEST}


def _transformers(model: Any, cache: Any = None) -> Generate:
    # transformers has renamed the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def generate(case: Case, tokens: int) -> Any:
        ids = case.ids().to(model.device)
        options: dict[str, Any] = {"eos_token_id": END, "pad_token_id": 0, "max_new_tokens": tokens}
        if case.top_p:
            options |= {"do_sample": True, "top_p": case.top_p, "top_k": 0}
            torch.manual_seed(0)
        if cache is not None:
            cache.reset()
            options[name] = cache
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, case.prompt :]

    return generate


def _vllm(cases: list[Case]) -> Generate:
    """Its defaults, but with just the length and memory needed, and no reuse of prompts."""
    vllm = importlib.import_module("vllm")
    config = transformers.AutoConfig.for_model(**_settings(cases[0].model))
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    length = cases[0].prompt + NEW_TOKENS + 32
    slots = length * max(case.batch for case in cases)
    slot_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        engine = vllm.LLM(
            folder, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True,
            max_num_seqs=32, enable_prefix_caching=False, gpu_memory_utilization=0.05,
            max_model_len=length, kv_cache_memory_bytes=(slots + 64) * slot_bytes,
        )  # fmt: skip

    def generate(case: Case, tokens: int) -> Any:
        sampling = {"top_p": case.top_p} if case.top_p else {"temperature": 0}
        options = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling)
        prompts = [{"prompt_token_ids": row} for row in case.ids().tolist()]
        results = engine.generate(prompts, options, use_tqdm=False)
        return torch.tensor([each.outputs[0].token_ids for each in results])

    return generate


class Contender:
    """One way to generate, for cases of one model."""

    def __init__(self, name: str, cases: list[Case], model: Any) -> None:
        self.name, self.model, cache = name, model, None
        if name == STATIC:  # with one cache for all calls, its graph is recorded once
            cache = transformers.StaticCache(model.config, cases[0].prompt + NEW_TOKENS)
        self.generate = _vllm(cases) if name == VLLM else _transformers(model, cache)
        if name != OURS:  # whose first call is measured
            for case in cases * 2:
                self.generate(case, 8)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def seconds(self, case: Case, tokens: int) -> float:
        seconds, rows = timed(partial(self.generate, case, tokens))
        assert len(rows[0]) == tokens, "it met the end token"
        return seconds

    def measure(self, case: Case) -> Figures:
        counts_memory = self.name != VLLM and self.model.device.type == "cuda"
        if self.name == OURS:
            report = hf.patch(self.model)  # which frees the last case's graphs
        if counts_memory:
            torch.cuda.reset_peak_memory_stats()
        if self.name == OURS:
            cold = self.seconds(case, 1), self.seconds(case, NEW_TOKENS)
        calls: list[float] = []
        while len(calls) < ROUNDS and sum(calls) < ENOUGH_SECONDS:
            calls.append(self.seconds(case, NEW_TOKENS))
        call, prompt = statistics.median_low(calls), min(self.seconds(case, 1) for _ in range(2))
        result = {TOKEN: (call - prompt) / (NEW_TOKENS - 1) * 1e3, CALL: call * 1e3}
        if self.name == OURS:
            assert not report.fallbacks, report
            result[FIRST] = (sum(cold) - prompt - call) * 1e3
            result[FIRST_PROMPT] = (cold[0] - prompt) * 1e3
        if counts_memory:  # another process has allocated the weights
            peak = torch.cuda.max_memory_allocated() + self.model.get_memory_footprint()
            result[PEAK] = peak / 2**20
        return result


_contender: Contender


def _start(name: str, cases: list[Case], model: Any) -> None:
    global _contender
    _contender = Contender(name, cases, model)


def _measure(case: Case) -> Figures:
    return _contender.measure(case)


def _stop_engine() -> None:
    """vLLM's is a child process, whose memory the later contenders need."""
    for child in multiprocessing.active_children():
        child.terminate()
        child.join()


def _jobs(cases: list[Case], names: list[str]) -> list[tuple[str, list[Case]]]:
    """A process's contender and cases."""
    jobs: dict[Any, list[Case]] = {}
    for name, case in itertools.product(names, cases):
        built_for = {STATIC: (case.batch, case.prompt), VLLM: case.prompt}.get(name)
        jobs.setdefault((name, case.model, built_for), []).append(case)
    return [(key[0], each) for key, each in jobs.items()]


def _turns(cases: list[Case], names: list[str]) -> Iterator[tuple[str, Case, Figures | Exception]]:
    """The contenders compile and start at once, and are then timed one at a time."""
    build = functools.cache(
        lambda shape: random_model(_settings(shape), default_device(), torch.bfloat16)
    )
    workers, starts = [], []
    for name, its_cases in _jobs(cases, names):
        process, model = new_process(), None if name == VLLM else build(its_cases[0].model)
        start = functools.cache(partial(process.submit, _start, name, its_cases, model))
        workers.append((name, its_cases, process, start))
        if name != OURS:  # which has nothing to prepare
            starts.append(start())
    wait(starts)
    for name, its_cases, process, start in workers:
        for case in its_cases:
            try:
                start().result()
                yield name, case, process.submit(_measure, case).result()
            except Exception as error:
                yield name, case, error
        if name == VLLM:
            with contextlib.suppress(BrokenExecutor):  # which has been reported
                process.submit(_stop_engine).result()


def main() -> None:
    installed = [name for name in CONTENDERS if name != VLLM or importlib.util.find_spec("vllm")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases that match")
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the figures")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, str(case))]
    if not cases:
        parser.error(f"no case matches {options.only!r}")
    print(f"{describe(default_device())}, transformers {transformers.__version__}", flush=True)

    results: dict[str, dict[str, Figures]] = {str(case): {} for case in cases}
    failures = []
    for shift in [VLLM], [STATIC, OURS, STOCK]:
        for name, case, outcome in _turns(cases, [x for x in shift if x in options.contenders]):
            if isinstance(outcome, Exception):
                failures.append(f"{case}, {name}")
                print(f"{failures[-1]}: FAILED: {outcome!r:.600}", flush=True)
            else:
                results[str(case)][name] = outcome
                print(f"{case}, {name}: {in_brief(outcome)}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    for figure in TOKEN, CALL, PEAK:
        rows = [
            [case, *(row.get(name, {}).get(figure) for name in options.contenders)]
            for case, row in results.items()
        ]
        print_table(figure, ["", *options.contenders], rows)
    if failures:
        raise SystemExit(f"\nFailed: {'; '.join(failures)}")
