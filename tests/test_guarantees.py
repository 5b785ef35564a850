"""What a result must not depend on, and what a call must not allocate."""

import gc
import subprocess
import sys

import pytest
import torch

import ropekit as rk
from testing.arrays import assert_same_bits
from tests.cases import Form, Pass, Rows
from tests.catalogue import FUSED, WIDE_ROWS
from tests.checks import check, run
from tests.memory import to_device

NORMS = {"q_norm": Form(), "k_norm": Form(across_heads=True)}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("chunk", [1, 7, 255])
def test_a_token_does_not_depend_on_its_batch(device, dtype, chunk):
    arguments = to_device(Pass(dtype, tokens=600, heads=16, **NORMS).build(), device)
    whole = rk.rope(**arguments)
    names = "q", "k", "positions"
    for parts in zip(*(arguments[name].split(chunk) for name in names), strict=True):
        rk.rope(**arguments | dict(zip(names, parts, strict=True)), inplace=True)
    assert_same_bits(arguments["q"], whole[0])
    assert_same_bits(arguments["k"], whole[1])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_do_not_depend_on_the_thread_count(threads):
    rk.set_num_threads(threads)
    try:
        for backward in (False, True):
            check(FUSED.but(library="numpy", tokens=701, backward=backward), "cpu")
            check(Rows(library="numpy", shape=(301, 3000), backward=backward), "cpu")
    finally:
        rk.set_num_threads(0)


@pytest.mark.parametrize("case", [FUSED.but(tokens=900), WIDE_ROWS.but(shape=(900, 2048))], ids=str)
def test_weight_gradients_are_the_same_on_every_run(device, case):
    case = case.but(dtype="float32", backward=True)
    arguments = to_device(case.build(), device)
    first, *others = (run(case, arguments) for _ in range(4))
    for other in others:
        for name, gradient in other.items():
            assert_same_bits(gradient, first[name], name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "case", [Pass(tokens=500), FUSED, WIDE_ROWS.but(shape=(200, 256))], ids=str
)
def test_flush_to_zero_in_the_host_changes_nothing(cpu_target, case, dtype):
    case = case.but(dtype=dtype, values="spread")
    arguments = to_device(case.build(), "cpu")
    expected = run(case, arguments)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        actual = run(case, arguments)
        assert (torch.tensor(1e-30) * 1e-10).item() == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    for name, result in actual.items():
        assert_same_bits(result, expected[name], name)


def test_inputs_may_be_broadcast(device):
    arguments = to_device(Pass(batch=3, **NORMS).build(), device)
    views = {
        "q": arguments["q"][:1].expand(3, -1, -1, -1),
        "k": arguments["k"][..., :1, :].expand(-1, -1, 2, -1),
    }
    copies = {name: view.contiguous() for name, view in views.items()}
    for pair in zip(rk.rope(**arguments | views), rk.rope(**arguments | copies), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("case", [FUSED, FUSED.but(cache="paged"), WIDE_ROWS], ids=str)
def test_no_gpu_memory_beyond_the_outputs(cuda, case, inplace):
    case = case.but(inplace=inplace)
    arguments = to_device(case.build(), cuda)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outputs = run(case, arguments)
    new = [] if inplace else [x for name, x in outputs.items() if not name.startswith("cache")]
    # torch's allocator deals in multiples of 512 bytes.
    assert torch.cuda.max_memory_allocated() - before == sum(-(-x.nbytes // 512) * 512 for x in new)


PEAK_GROWTH = """
import resource
import numpy as np
import ropekit as rk

def call(tokens):
    q, k, v = np.split(qkv[:tokens], [32, 40], axis=1)
    cache = rk.Cache(*caches, ids[:tokens])
    norms = rk.Norm(weight), rk.Norm(across_heads=True)
    rk.rope_append(q, k, v, table, ids[:tokens], cache, *norms, inplace=True)
    rk.rms_norm(qkv[:tokens].reshape(tokens, -1), None, inplace=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

qkv, caches = np.ones((8192, 48, 128), "f2"), np.ones((2, 512, 16, 8, 128), "f2")
table, ids, weight = rk.Table(*np.ones((2, 8192, 64), "f4")), np.arange(8192), np.ones(128, "f2")
rk.set_num_threads(2)
print(-call(256) + call(8192))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
def test_no_host_memory_beyond_the_outputs():
    """100 MB go through the pass in place, and the process's peak grows by under 1 MB."""
    # A shell forks first, or Python would inherit this process's higher peak.
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, PEAK_GROWTH]
    assert int(subprocess.check_output(command)) < 1024
