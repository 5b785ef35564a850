"""Compiled and exported calls that write views of their inputs, such as one layer of a pool."""

import uuid

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import ropekit as rk
from tests.pytorch.cases import make_table

EXACT = {"rtol": 0, "atol": 0}
TOKENS, HEADS, WIDTH, FP8 = 3, 2, 16, torch.float8_e4m3fn
LAYERS = 1, 0, 2  # in the order of the calls

# A layer's shape, and how it splits into k and v.
LAYOUTS = {
    "halves": ((2, 8, 4, HEADS, WIDTH), lambda x: x.unbind(0)),
    "by block": ((8, 2, 4, HEADS, WIDTH), lambda x: x.unbind(1)),
    "side by side": ((8, HEADS, 4, 2 * WIDTH), lambda x: x.transpose(1, 2).chunk(2, -1)),
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):  # nothing from earlier runs
        yield


class Append(torch.nn.Module):
    def __init__(self, device, split=lambda *x: x, scale=None):
        super().__init__()
        self.split, self.scale, self.table = split, scale, make_table(WIDTH // 2, device)
        self.qkv = [torch.randn(TOKENS, HEADS, WIDTH, device=device) for _ in "qkv"]
        self.slots = torch.tensor([5, 6, 20], device=device)

    def forward(self, *given):
        k, v = self.split(*given)
        cache = rk.Cache(k, v, self.slots, k_scale=self.scale, v_scale=self.scale)
        return rk.rope_append(*self.qkv, self.table, self.slots, cache)


def check_each_layer(compiled, function, pool, parts=lambda x: [x]):
    ours, theirs = pool.clone(), pool.clone()
    for layer in LAYERS:
        assert_close(compiled(*parts(ours[layer])), function(*parts(theirs[layer])), **EXACT)
        assert_close(ours, theirs, **EXACT)


def without_copies(compiled):
    def call(*arguments):
        result, codes = run_and_get_code(compiled, *arguments)  # which compiles anew
        (code,) = codes
        for copy in "async_compile.cpp", "async_compile.triton", ".copy_(":
            assert copy not in code
        return result

    return call


@pytest.mark.parametrize("inside", [True, False], ids=["split inside", "split outside"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layer_of_a_pool_is_written_in_place(layout, inside, device):
    shape, split = LAYOUTS[layout]
    append, pool = Append(device), torch.randn(3, *shape, device=device)

    def step(*given):
        k, v = split(*given) if inside else given
        return rk.rms_norm(v, None), append(k, v), rk.rms_norm(k, None), rk.rms_norm(v, None)

    parts = (lambda x: [x]) if inside else split
    compiled = torch.compile(step, fullgraph=True)
    check_each_layer(compiled, step, pool, parts)
    check_each_layer(without_copies(compiled), step, pool, parts)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("first", ["view", "split"])
def test_bytes_viewed_as_fp8_are_written_in_place(first, inference, device):
    shape, split = LAYOUTS["side by side"]

    def as_fp8(x):
        return split(x.view(FP8)) if first == "view" else [part.view(FP8) for part in split(x)]

    append = Append(device, as_fp8, scale=0.1)
    with torch.inference_mode(inference):
        pool = torch.randint(100, (3, *shape), dtype=torch.uint8, device=device)
        check_each_layer(without_copies(torch.compile(append, fullgraph=True)), append, pool)


def test_bytes_viewed_as_a_wider_type(device):
    append = Append(device, lambda x: x.view(torch.float32).view(LAYOUTS["halves"][0]).unbind())
    pool = torch.randint(100, (3, 8192), dtype=torch.uint8, device=device)
    check_each_layer(without_copies(torch.compile(append, fullgraph=True)), append, pool)


def test_k_and_v_detached_from_one_tensor(device):
    append = Append(device, lambda x: (x.detach()[0], x.detach()[1]))
    pool = torch.randn(3, *LAYOUTS["halves"][0], device=device)
    check_each_layer(without_copies(torch.compile(append, fullgraph=True)), append, pool)


@pytest.mark.parametrize(("layout", "dynamic"), [("halves", False), ("by block", True)])
def test_after_a_write_by_torch(layout, dynamic, device):
    shape, split = LAYOUTS[layout]
    append, pool = Append(device), torch.randn(3, *shape, device=device)

    def step(x):
        k, v = split(x)
        rk.rms_norm(v[0], None, inplace=True)
        v[1].mul_(2)
        return append(k, v)

    check_each_layer(torch.compile(step, fullgraph=True, dynamic=dynamic), step, pool)


@pytest.mark.parametrize(
    "options", [{"dynamic": True}, {"backend": "aot_eager"}, {"mode": "reduce-overhead"}], ids=str
)
@pytest.mark.parametrize("layout", ["halves", "by block"])
def test_other_ways_to_compile(layout, options, device):
    shape, split = LAYOUTS[layout]
    pool = torch.randn(3, *shape, device=device)
    for append, parts in (Append(device, split), lambda x: [x]), (Append(device), split):
        compiled = torch.compile(append, fullgraph=True, **options)
        check_each_layer(compiled, append, pool, parts)


def test_all_layers_of_a_pool_in_one_graph(device):
    append, pool = Append(device), torch.randn(3, 4, *LAYOUTS["halves"][0], device=device)

    def step(*layers):
        return [append(k, v) for k, v in layers]

    compiled = without_copies(torch.compile(step, fullgraph=True))
    check_each_layer(compiled, step, pool, lambda x: [layer.unbind() for layer in x])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("inside", [True, False], ids=["split inside", "split outside"])
def test_the_other_writes_while_the_old_values_are_still_needed(inside, dynamic, device):
    table, ids = make_table(WIDTH // 2, device), torch.arange(TOKENS, device=device)
    weight = torch.randint(-2, 3, (WIDTH, WIDTH), device=device).float()

    def step(*given):
        q, k = given[0].unbind() if inside else given
        old = [x.clone() for x in given]
        rk.project(weight[: TOKENS * HEADS].view(q.shape), weight, residual=k, inplace=True)
        rk.rope(q, k, table, ids, inplace=True)
        rk.rms_norm(q, None, residual=k, inplace=True)
        return [new - x for new, x in zip(given, old, strict=True)]

    pool = torch.randn(4, 2, TOKENS, HEADS, WIDTH, device=device)
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    check_each_layer(compiled, step, pool, (lambda x: [x]) if inside else torch.unbind)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("traced", [0, 1])
def test_a_decomposed_program_writes_the_layer_that_it_is_given(traced, device):
    shape, split = LAYOUTS["halves"]
    append, pool = Append(device, split), torch.randn(3, *shape, device=device)
    program = torch.export.export(append, (pool[traced],)).run_decompositions()
    check_each_layer(program.module(), append, pool)
