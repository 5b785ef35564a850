"""The benchmarks compare like with like. No test here depends on how long anything takes."""

from functools import partial

import pytest
import torch

from benchmarks.common import harness, in_model
from benchmarks.common.report import Report
from benchmarks.common.timing import ERROR, FLOOR, OURS, Setting
from benchmarks.interfaces import cases
from benchmarks.interfaces.calls import INTERFACES
from benchmarks.kernels import compare, project
from benchmarks.kernels.sweep_cases import WORKLOADS
from benchmarks.operators import gpu, peers
from benchmarks.operators.cases import all_cases
from benchmarks.peers import EAGER, formulas, pytorch
from benchmarks.workloads import Hidden, HiddenBuffers, Layer, assert_near, verify
from benchmarks.workloads.projections import PARTS, Model

TOKENS = 128


@pytest.fixture(params=["flipped", "halves"])
def _either_form(request, device, monkeypatch):
    monkeypatch.setattr(
        formulas, "FLIPPING_DEVICES", [device] if request.param == "flipped" else []
    )


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("tokens", [1, TOKENS])
def test_ropekit_and_the_peer_give_the_reference_result(name, tokens, device):
    buffers = WORKLOADS[name].build(tokens, device)
    verify(buffers, buffers.run, exact=True)
    verify(buffers, pytorch.eager(buffers), exact=False)


def test_a_peer_that_skips_the_cache_is_refused(monkeypatch):
    monkeypatch.setattr(formulas.Destination, "write", lambda *_: None)
    buffers = Layer(inplace=False).build(TOKENS, "cpu")
    with pytest.raises(AssertionError, match="not close"):
        verify(buffers, pytorch.eager(buffers), exact=False)


def test_a_wrong_weight_gradient_is_refused():
    buffers = Hidden(backward=True).build(TOKENS, "cpu")
    dx, dweight = buffers.run()
    with pytest.raises(AssertionError, match="the error is"):
        verify(buffers, lambda: (dx, dweight / 2), exact=False)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_operators_peers_agree_with_them(dtype, device):
    for case in all_cases(70, dtype, device):
        inputs = case.make()
        theirs = [x.clone() for x in peers.eager(case, inputs)()]
        for actual, wanted in zip(theirs, case.run(*inputs), strict=True):
            assert_near(actual, wanted)


@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_passes_its_own_checks(interface, monkeypatch):
    if interface == "ONNX Runtime":
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr(
        pytorch, "compile_once", lambda f, *_: torch.compile(f, backend="aot_eager")
    )
    workloads = (cases.on("cpu", case) for case in cases.CASES.values())
    calls = [INTERFACES[interface](workload.build(3, "cpu")) for workload in workloads]
    assert sum("ropekit" in each for each in calls) >= 4


@pytest.fixture
def _small_model(monkeypatch):
    monkeypatch.setattr(in_model, "LAYERS", 2)
    monkeypatch.setattr(in_model, "LAYER_WEIGHTS", 1 << 20)
    monkeypatch.setattr(in_model, "ROUNDS_PER_BATCH", 2)
    yield
    in_model._weights.cache_clear()


@pytest.mark.usefixtures("_small_model")
@pytest.mark.parametrize(
    "name",
    [
        "append",
        "append, unaligned",
        "append, fp32",
        "rope, as transformers",
        "rope, backward",
        "rms_norm 4096, residual",
    ],
)
def test_workloads_run_between_two_products(name, device):
    task = compare.Task(name, "", WORKLOADS[name], 3, [EAGER], Setting(device, "model", 0))
    assert list(compare.measure(task)) == [OURS, EAGER, FLOOR, ERROR]


@pytest.mark.usefixtures("_small_model")
def test_operators_run_between_two_products(device):
    for case in gpu.cases("bfloat16", 1, device):
        task = gpu.Task(case, "", "bfloat16", 1, False, Setting(device, "model", 0))
        assert list(gpu.measure(task)) == [OURS, FLOOR, ERROR]


@pytest.mark.usefixtures("_small_model")
def test_each_call_reads_what_its_own_projection_has_just_written():
    seen = {}

    def spoil(layer, x):
        seen[layer] = x.clone()
        return x.fill_(torch.nan)

    rows = torch.zeros(2, 3, 64, dtype=torch.bfloat16)
    sites = [in_model.Site(partial(spoil, i, x), [x]) for i, x in enumerate(map(torch.clone, rows))]
    in_model.added_times({"spoiler": sites}, 3, 0)
    assert all(0.5 < x.float().std() < 2 for x in seen.values())
    assert not torch.equal(seen[0], seen[1])


@pytest.mark.usefixtures("_small_model")
def test_the_time_is_what_a_call_adds_to_each_layer(monkeypatch):
    def durations(replays, device):
        cost = {True: 50 + 2 * 1.25, False: 50}
        return [cost[replay.__self__.calling] for replay in replays]

    monkeypatch.setattr(in_model, "_durations", durations)
    sites = [in_model.elementwise([torch.ones(1, 64)]) for _ in range(2)]
    assert in_model.added_times({"floor": sites}, 1, 60) == {"floor": (1.25, 0)}


@pytest.mark.parametrize("part", [*PARTS, project.LAYER])
def test_the_projections_agree_with_their_peers(part, device, monkeypatch):
    model = Model(128, 2, 1, 64, 192, biases=True, activation="gelu_tanh")
    monkeypatch.setattr(project, "MODELS", {"small": model})
    monkeypatch.setattr(project, "STREAMED_BYTES", 1 << 18)
    setting = project.Setting(model, 3, torch.bfloat16, device, torch.get_num_threads(), 1)
    assert {OURS, project.PRODUCT, FLOOR} <= project.measure(project.Task("", part, setting)).keys()
    assert project.in_layers(setting, True)[part].keys() == set(project.CONTENDERS)
    project._pool.cache_clear()


def test_layers_share_their_positions_and_nothing_else():
    first = Layer().build(3, "cpu")
    second = first.another()
    assert (second.positions, second.table) == (first.positions, first.table)
    own = [(x.projection, x.norms[0].weight, x.cache.k) for x in (first, second)]
    assert all(a.data_ptr() != b.data_ptr() for a, b in zip(*own, strict=True))


def test_a_run_goes_on_past_a_wrong_result_and_keeps_the_rest(monkeypatch, tmp_path):
    monkeypatch.setattr(HiddenBuffers, "bind", lambda self: self.x.clone)
    monkeypatch.setattr(harness, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    path = tmp_path / "run.json"
    arguments = f"--device cpu --no-peers --seconds 0 --json {path}".split()
    options = compare.make_parser("").parse_args(arguments)
    options.tokens = [1]
    with pytest.raises(SystemExit, match=r"Failed: wrong \(1 token\)"):
        compare.compare({"wrong": Hidden(), "right": Layer()}, options).exit()
    kept = Report.load(path)
    assert list(kept.times["right"]["1 token"]) == [OURS, FLOOR]
    assert "differ" in kept.failures["wrong"]["1 token"]
