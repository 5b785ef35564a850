"""The projections under autograd, the compiler, export and CUDA graphs."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ropekit as rk
from testing import projection
from testing.arrays import assert_same_bits
from tests.memory import Mirror
from tests.projection.cases import APPEND, APPEND_CASES, EVERYTHING, run


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = torch.nn.Linear(64, 256), torch.nn.Linear(128, 64, bias=False)
        self.up, self.gate = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
        self.norm = torch.nn.RMSNorm(64)
        self.register_buffer("angles", torch.randn(2, 50, 32))
        self.to(device, torch.bfloat16).requires_grad_(False)

    def forward(self, x, ids, k, v):
        norm = rk.Norm(self.norm.weight, 1e-5, unit_offset=True)
        weights, biases = (each.split([128, 64, 64]) for each in (self.qkv.weight, self.qkv.bias))
        table, cache = rk.Table(self.angles[0], self.angles[1]), rk.Cache(k, v, ids)
        q = rk.project_append(x, weights, table, ids, cache, norm, biases, k_norm=norm)
        x = rk.project(q.flatten(-2), self.out.weight, residual=x)
        y = rk.project(x, self.up.weight, norm, self.up.bias, self.gate.weight, "gelu_tanh")
        return rk.project(y, self.up.weight, residual=x, inplace=True)


def inputs(tokens, device):
    torch.manual_seed(tokens)
    x, k, v = torch.randn(tokens, 64), torch.zeros(4, 16, 1, 64), torch.zeros(4, 16, 1, 64)
    x, k, v = (each.to(device, torch.bfloat16) for each in (x, k, v))
    return x, torch.randperm(50, device=device)[:tokens], k, v


def assert_acts_as(layer, other, device):
    for tokens in 3, 16, 21:
        ours, theirs = inputs(tokens, device), inputs(tokens, device)
        assert_close((other(*ours), ours), (layer(*theirs), theirs), rtol=0, atol=0)


def test_one_compiled_graph_serves_every_token_count(device):
    layer = Layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(5, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_acts_as(layer, compiled, device)


@pytest.mark.filterwarnings("ignore")
def test_export(device):
    layer, tokens, file = Layer(device), {0: torch.export.Dim("tokens", max=50)}, io.BytesIO()
    shapes = tokens, tokens, None, None
    torch.export.save(torch.export.export(layer, inputs(5, device), dynamic_shapes=shapes), file)
    assert_acts_as(layer, torch.export.load(file).module(), device)


@pytest.mark.parametrize("tokens", [3, 21])
def test_the_operators_keep_torchs_rules(tokens):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "ropekit":
                calls.append((function, arguments))
            return function(*arguments, **keywords or {})

    layer, arguments = Layer("cpu"), inputs(tokens, "cpu")
    with Recorder():
        layer(*arguments)
    assert {call[0]._opname for call in calls} == {"project", "project_", "project_append"}
    for call in calls:
        torch.library.opcheck(*call, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("tokens", [3, 21])
@pytest.mark.parametrize("part", ["qkv", "out", "gate", "norm"])
def test_asking_for_a_gradient_is_an_error(part, tokens):
    layer = Layer("cpu")
    expected = layer(*inputs(tokens, "cpu"))
    getattr(layer, part).requires_grad_(True)
    with pytest.raises(RuntimeError, match="have no gradient"):
        layer(*inputs(tokens, "cpu"))
    with torch.no_grad():
        assert_same_bits(layer(*inputs(tokens, "cpu")), expected)


@pytest.mark.parametrize(
    "case",
    [EVERYTHING, APPEND, APPEND_CASES["across heads"], APPEND_CASES["transposed weights"]],
    ids=["project", "append", "append across heads", "append with transposed weights"],
)
def test_a_replayed_graph_reads_new_values(case, cuda):
    mirror, graph = Mirror(cuda), torch.cuda.CUDAGraph()
    arguments = mirror.of(case.build())
    with torch.cuda.graph(graph):
        result = run(case, arguments)
    for seed in 1, 2:
        new = case.but(seed=seed, then=case.then and case.then.but(seed=seed)).build()
        source = Mirror(cuda)
        source.of(new)
        for (_, to), (_, values) in zip(
            *(m.buffers.values() for m in (mirror, source)), strict=True
        ):
            to.copy_(values)
        graph.replay()
        if case.then:
            actual = result, arguments["cache"].k, arguments["cache"].v
            for pair in zip(actual, projection.project_append(**new), strict=True):
                assert_same_bits(*pair)
        else:
            assert_same_bits(result, projection.project(**new))


@pytest.mark.parametrize("tokens", [3, 21])
def test_a_negated_slice_of_a_packed_weight_keeps_its_sign(tokens, device):
    layer = Layer(device)
    wq, wk, wv = layer.qkv.weight.split([128, 64, 64])
    results = []
    for negated in torch._neg_view(wk), -wk:
        x, ids, k, v = inputs(tokens, device)
        rk.project_append(x, (wq, negated, wv), rk.Table(*layer.angles), ids, rk.Cache(k, v, ids))
        results.append(k)
    assert_close(*results)


@pytest.mark.parametrize("tokens", [3, 21])
def test_a_stream_from_inference_mode_is_written_at_any_token_count(tokens):
    x, weight = torch.ones(tokens, 8), torch.ones(4, 8)
    with torch.inference_mode():
        stream = torch.ones(tokens, 4)
    assert rk.project(x, weight, residual=stream, inplace=True) is stream
    assert stream.eq(9).all()
