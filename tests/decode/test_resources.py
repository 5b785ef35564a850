"""Reuse, memory, threads and failures."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ropekit as rk
from ropekit.hf._decode import graph, plans, program, replay, store
from tests.decode.models import Pair, assert_same, build, generate, prompt


@pytest.fixture
def captures(monkeypatch, device):
    lane = graph.CudaLane if device == "cuda" else graph.Lane
    made, capture = [], lane.capture
    monkeypatch.setattr(lane, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


def test_one_graph_serves_other_prompts(pair, traces, captures):
    for length in 9, 30, 2:
        pair.check(prompt(pair.device, [length], seed=length))
    assert len(traces) == 1
    assert len(captures) == 1 or pair.device == "cpu"


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_the_cache_grows_with_the_tokens(family, device):
    pair = Pair(family, device)
    for length, capacity in (9, 256), (250, 512), (9, 512):

        def stop(ids, _, end=length + 10):
            return torch.full((2,), ids.shape[1] == end, device=device)

        pair.check(prompt(device, [length, 4]), max_new_tokens=10**9, stopping_criteria=[stop])
        assert pair.plans.seats[0].store.capacity == capacity


@pytest.fixture
def _no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collections")
def test_a_large_cache_is_not_kept(pair, monkeypatch):
    stores, load = [], store.Store.load
    monkeypatch.setattr(replay, "_LEAST_SPARE", 0)
    monkeypatch.setattr(
        store.Store, "load", lambda x, *rest: stores.append(weakref.ref(x)) or load(x, *rest)
    )
    pair.check(prompt(pair.device, [60, 40, 9]))
    assert [each() for each in stores] == [None]


def test_what_is_kept_is_bounded_and_unpatch_frees_it(pair, monkeypatch):
    monkeypatch.setattr(plans, "MOST_SEATS", 2)
    for batch in 1, 2, 3:
        pair.check(prompt(pair.device, [4] * batch), max_new_tokens=3)
    buffers = [weakref.ref(seat.store.buffers[0][0]) for seat in pair.plans.seats]
    assert len(buffers) == 2
    rk.hf.unpatch(pair.model)
    assert all(each() is None for each in buffers)
    assert vars(pair.model).keys() == vars(pair.stock).keys()


@pytest.mark.usefixtures("_no_collections")
def test_no_weight_is_kept_alive(pair):
    pair.check()
    weight = weakref.ref(pair.model.lm_head.weight)
    pair.model.lm_head.weight = None
    assert weight() is None


def test_a_graph_outlives_the_cublas_workspaces(cuda):
    """torch.compile clears them whenever it records a graph. A long sum uses one."""
    pair = Pair(build("llama", intermediate_size=16_384).bfloat16(), cuda)
    inputs = prompt(cuda, [4] * 17)
    torch._C._cuda_clearCublasWorkspaces()
    for _ in range(2):
        rk.hf.patch(pair.model)
        gc.collect()
        expected = generate(pair.model, inputs)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.ones(8 << 20, device=cuda) for _ in range(8)]
    assert_same(generate(pair.model, inputs), expected)
    assert all(each.eq(1).all() for each in others)


def test_copies_run_their_own_weights(pair):
    pair.check()
    for twin in copy.deepcopy(pair.model), pickle.loads(pickle.dumps(pair.model)):
        for model in twin, (stock := copy.deepcopy(pair.stock)):
            model.lm_head.weight.data.neg_()
        assert_same(*(generate(model, prompt(pair.device)) for model in (twin, stock)))


def test_threads_generate_at_once(pair):
    barrier = threading.Barrier(3, timeout=60)

    def meet(_, scores):
        barrier.wait()
        return scores

    def run(model, seed, **options):
        # Sampling from one candidate uses the random generator, yet has one outcome.
        inputs = prompt(pair.device, [9 + seed], seed)
        return model.generate(**inputs, max_new_tokens=8, do_sample=True, top_k=1, **options)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: run(pair.model, x, logits_processor=[meet]), range(3)))
    assert [x.tolist() for x in found] == [run(pair.stock, seed).tolist() for seed in range(3)]
    assert not pair.reasons


def test_a_graph_outlives_the_thread_that_captured_it(device, captures):
    pair = Pair(build("gemma2", attn_logit_softcapping=None).bfloat16(), device)
    results = []
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(generate, pair.model, prompt(device)).result())
    assert not pair.reasons
    assert len(captures) == 1 or device == "cpu"
    assert_same(*results)


@pytest.mark.parametrize("length", [9, 252], ids=["first", "after growth"])
def test_a_failed_capture_leaves_all_usable(pair, monkeypatch, length):
    inputs, run = prompt(pair.device, [length]), program.Program.run
    pair.check(prompt(pair.device, [9]))
    pair.plans.seats.clear()

    def fail(self, state, tensors, access):
        outputs = run(self, state, tensors, access)
        if length == 9 or access.bound > 256:
            state.sum().item()  # no capture allows this
            raise RuntimeError("as on a GPU")
        return outputs

    with monkeypatch.context() as patched:
        patched.setattr(program.Program, "run", fail)
        pair.check(inputs, eager="could not be recorded", do_sample=True)
    pair.check(inputs, do_sample=True)
