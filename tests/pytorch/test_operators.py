"""The registered operators, and the public functions under torch's tracers."""

import io
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import ropekit as rk
from tests.pytorch.cases import Recorder, gradients, make_table, random

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Layer(torch.nn.Module):
    """Every functional call, on slices of one packed projection."""

    def __init__(self, device):
        super().__init__()
        self.weights = torch.nn.ParameterList(random(n, device=device) for n in (128, 16, 16))
        table = make_table(4, device)
        self.cos, self.sin = torch.nn.Buffer(table.cos), torch.nn.Buffer(table.sin)

    def forward(self, x, residual, positions):
        x, total = rk.rms_norm(x, self.weights[0], residual=residual)
        q, k, _ = x.unflatten(-1, (8, 16)).split([4, 2, 2], -2)
        norms = rk.Norm(self.weights[1]), rk.Norm(self.weights[2], unit_offset=True)
        q, k = rk.rope(q, k, rk.Table(self.cos, self.sin), positions, *norms, offset=8)
        return q, k, rk.rms_norm(total, None)


def layer_inputs(device, batch=2, tokens=5, grad=False):
    x, residual = (random(batch, tokens, 128, device=device, grad=grad) for _ in range(2))
    return x, residual, torch.randint(64, (batch, tokens), device=device)


def serve(packed, caches, table, positions, slots):
    """Every call that writes."""
    rk.rms_norm(packed, None, inplace=True)
    q, k, v = packed.split([4, 2, 2], -2)
    rk.rope(q, k, table, positions, inplace=True, inverse=True)
    cache = rk.Cache(caches[0], caches[1], slots)
    rk.rope_append(q, k, v, table, positions, cache, inplace=True)
    return rk.rope_append(q, k, v, table, positions, cache, v_norm=rk.Norm())


def serve_inputs(device, tokens=5):
    torch.manual_seed(tokens)
    caches = [torch.zeros(3, 4, 2, 16, device=device) for _ in range(2)]
    indices = (torch.randperm(12)[:tokens].to(device) for _ in range(2))
    return random(tokens, 8, 16, device=device), caches, make_table(8, device), *indices


def test_every_operator_passes_opcheck(device):
    layer, inputs = Layer(device), layer_inputs(device, grad=True)
    heads_first = random(2, 4, 5, 16, device=device, grad=True).transpose(1, 2)
    grid = rk.Positions(torch.randint(64, (2, 2, 5), device=device), axis_map=[0, 1] * 4)
    with Recorder() as recorder:
        gradients(layer(*inputs), [*inputs[:2], *layer.parameters()])
        gradients(rk.rope(heads_first, None, make_table(8, device), grid)[:1], [heads_first])
        serve(*serve_inputs(device))
    names = {function.name().split("::")[1] for function, _ in recorder.calls}
    assert names == {
        "rope", "rope_", "rope_append", "rope_append_", "rope_backward",
        "rms_norm", "add_rms_norm", "rms_norm_", "rms_norm_backward",
    }  # fmt: skip
    recorder.opcheck()


def test_plain_eager_calls_skip_the_dispatcher(device):
    layer, inputs = Layer(device), layer_inputs(device, grad=True)
    with torch.autograd.profiler.profile() as profile:
        gradients(layer(*inputs), inputs[:2])
        serve(*serve_inputs(device))
    names = {event.name for event in profile.function_events}
    assert "RopeBackward" in names
    assert not [name for name in names if name.startswith("ropekit::")]


def test_an_operator_is_seen_by_whatever_watches(device):
    x, operator = random(3, 16, device=device), torch.ops.ropekit.rms_norm.default
    rest = None, 1e-6, False, False, False

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments, keywords=None):
            return function

    with Watcher():
        assert operator(x, *rest) is operator
    with torch.autograd.profiler.profile() as profile:
        expected = operator(x, *rest)
    assert "ropekit::rms_norm" in {event.name for event in profile.function_events}
    traced = torch.fx.symbolic_trace(lambda weight: operator(x, weight, *rest[1:]))
    assert_close([operator(x, *rest), traced(None)], [expected] * 2, **EXACT)


def test_compiles_once_for_all_shapes_with_gradients(device):
    layer = Layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for index, (batch, tokens) in enumerate([(2, 5), (3, 7), (6, 19)]):
        inputs = layer_inputs(device, batch, tokens, grad=True)
        wanted = [*inputs[:2], *layer.parameters()]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = compiled(*inputs)
        expected = layer(*inputs)
        assert_close(actual, expected, **EXACT)
        assert_close(gradients(actual, wanted), gradients(expected, wanted))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_writes_reach_the_callers_tensors(device, mode):
    compiled = torch.compile(serve, fullgraph=True, mode=mode, dynamic=mode == "default")
    ours, theirs = serve_inputs(device), serve_inputs(device)
    for tensor in (ours[0], *ours[1]):
        torch._dynamo.mark_static_address(tensor)
    for _ in range(4):  # a CUDA graph is recorded on the second call
        for inputs in ours, theirs:
            inputs[3].add_(1)
        assert_close(compiled(*ours), serve(*theirs), **EXACT)
        assert_close(ours[:2], theirs[:2], **EXACT)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes_saves_and_loads(device, strict):
    layer, tokens = Layer(device), {1: torch.export.Dim("tokens")}
    program = torch.export.export(
        layer, layer_inputs(device), dynamic_shapes=[tokens] * 3, strict=strict
    )
    assert torch.ops.ropekit.rope.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    file.seek(0)
    inputs = layer_inputs(device, tokens=9)
    assert_close(torch.export.load(file).module()(*inputs), layer(*inputs), **EXACT)


def test_autocast_keeps_each_tensors_dtype_and_the_tables_precision(device):
    linear, weight = torch.nn.Linear(16, 16, device=device), random(16, device=device, grad=True)
    table, positions = make_table(8, device), torch.arange(5, device=device)
    with torch.autocast(device, torch.bfloat16):
        q = linear(random(5, 2, 16, device=device))
        inside = rk.rope(q, None, table, positions, rk.Norm(weight))[0]
    assert inside.dtype == torch.bfloat16
    outside = rk.rope(q, None, table, positions, rk.Norm(weight))[0]
    assert torch.equal(inside, outside)
    actual, expected = (gradients([y], [weight])[0] for y in (inside, outside))
    assert actual.dtype == torch.float32
    assert torch.equal(actual, expected)


def test_inference_mode(device):
    layer, inputs = Layer(device), layer_inputs(device)
    expected = layer(*inputs), serve(*serve_inputs(device))
    with torch.inference_mode():
        assert_close((layer(*inputs), serve(*serve_inputs(device))), expected, **EXACT)
        with Recorder():
            assert_close((layer(*inputs), serve(*serve_inputs(device))), expected, **EXACT)


def test_meta_tensors_and_negated_views():
    assert [y.shape for y in Layer("meta")(*layer_inputs("meta"))][:2] == [
        (2, 5, 4, 16),
        (2, 5, 2, 16),
    ]
    negated = torch.randn(3, 16, dtype=torch.complex64).conj().imag
    assert negated.is_neg()
    assert torch.equal(rk.rms_norm(negated, None), rk.rms_norm(negated.resolve_neg(), None))


@pytest.mark.parametrize(
    "script",
    [
        "import torch, ropekit; torch.ops.ropekit.rope",
        "import ropekit, torch; "
        "norm = torch.compile(ropekit.rms_norm, fullgraph=True, backend='eager'); "
        "assert norm(torch.full((1, 8), 2.0), None, 0.0).eq(1).all()",
    ],
    ids=["on import", "in a compiled first call"],
)
def test_operators_are_registered_in_either_order_of_imports(script):
    subprocess.run([sys.executable, "-c", script], check=True)
