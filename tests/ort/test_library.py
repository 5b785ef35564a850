"""The custom-op library: bits, threads, faults, shape inference and CUDA graphs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import ropekit as rk
from testing import reference
from testing.arrays import FLOATS, assert_same_bits
from tests.ort.layers import layer, layer_inputs
from tests.ort.models import assert_close, build, floats, open_session, run, run_profiled

ROPE = "y = ropekit.rope <head_size = 16> (q, cos, sin, ids)"
FULL = """
    y, keys, values = ropekit.rope
        <head_size = 64, rotary_dim = 48, norm = 1, epsilon = 0.25, stepwise = 1,
         round_before_weight = 1, output_layout = "BNSD">
        (q, cos, sin, ids, q_weight, k, k_weight, v, past_k, past_v)
"""


def rope_inputs(last=7):
    ids = np.array([[0, 5, last]])
    return {"q": floats(1, 3, 32), "cos": floats(8, 8), "sin": floats(8, 8), "ids": ids}


def full_inputs(dtype, batch, tokens, cached):
    shapes = {
        "q": (batch, tokens, 5 * 64),
        **dict.fromkeys("kv", (batch, tokens, 3 * 64)),
        **dict.fromkeys(("cos", "sin"), (50, 24)),
        **dict.fromkeys(("q_weight", "k_weight"), (64,)),
        **dict.fromkeys(("past_k", "past_v"), (batch, 3, cached, 64)),
    }
    inputs = {name: floats(*shape, dtype=dtype) for name, shape in shapes.items()}
    return inputs | {"ids": np.random.default_rng(0).integers(0, 50, (batch, tokens))}


def full_results(x):
    q, k, v = (
        x[name].reshape(*x["ids"].shape, n, 64) for name, n in zip("qkv", (5, 3, 3), strict=True)
    )
    norms = {f"{n}_norm": rk.Norm(x[f"{n}_weight"], 0.25, round_before_weight=True) for n in "qk"}
    q, k = reference.rope(
        q, k, rk.Table(x["cos"], x["sin"]), x["ids"], rounding="stepwise", **norms
    )
    q, k, v = (y.transpose(0, 2, 1, 3) for y in (q, k, v))
    return q, np.concatenate([x["past_k"], k], 2), np.concatenate([x["past_v"], v], 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 1, 2000), (2, 600, 0), (1, 0, 4), (0, 2, 2)])
def test_the_fused_node_has_the_references_bits(dtype, shape, device):
    inputs = full_inputs(dtype, *shape)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = open_session(build(FULL, inputs, ["y", "keys", "values"]), device, options=options)
    for result, expected in zip(run(session, inputs), full_results(inputs), strict=True):
        assert_same_bits(result, expected)


def test_runs_from_many_threads_and_options_are_reusable(device):
    inputs, options = layer_inputs(2, 40, 100), onnxruntime.SessionOptions()
    sessions = [rk.onnx.session(layer(), device, options=options) for _ in range(2)]
    expected = sessions[0].run(None, inputs)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda i: sessions[i % 2].run(None, inputs), range(40)):
            for result, wanted in zip(results, expected, strict=True):
                assert_same_bits(result, wanted)


@pytest.mark.parametrize("position", [8, -1])
def test_a_bad_position_fails_the_run_on_the_cpu(position):
    model = build(
        "y = RotaryEmbedding <num_heads = 2> (q, cos, sin, ids)", rope_inputs(), ["y"], opset=23
    )
    for bad in (build(ROPE, rope_inputs(), ["y"]), rk.onnx.optimize(model, claim="all")):
        session = open_session(bad)
        with pytest.raises(InvalidArgument, match=f"position.* {position}"):
            session.run(None, rope_inputs(position))
        assert np.isfinite(session.run(None, rope_inputs())[0]).all()


def test_a_bad_position_on_the_gpu_stays_in_its_session(cuda):
    model, options = build(ROPE, rope_inputs(), ["y"]), onnxruntime.SessionOptions()
    guilty, other = (open_session(model, cuda, options=options) for _ in range(2))
    (y,) = guilty.run(None, rope_inputs(8))
    assert np.isnan(y[0, 2]).all()
    assert np.isfinite(y[0, :2]).all()
    assert np.isfinite(other.run(None, rope_inputs())[0]).all()
    rk.check()
    with pytest.raises(InvalidArgument, match="position"):
        guilty.run(None, rope_inputs())
    assert np.isfinite(guilty.run(None, rope_inputs())[0]).all()


@pytest.mark.parametrize(
    ("nodes", "change", "message"),
    [
        (
            ROPE.replace("16", "12"),
            {},
            r"q must be \[batch, tokens, heads \* 12\], got \[1, 3, 32\]",
        ),
        (ROPE.replace("16", "0"), {}, "head_size must be from 1"),
        (ROPE.replace("16", "16.0"), {}, "head_size must be an integer"),
        (ROPE.replace("16", "16, rotary_dim = 7"), {}, "rotary_dim must be even"),
        (ROPE.replace("16", "16, interleaved = 2"), {}, "interleaved must be 0 or 1, got 2"),
        (ROPE.replace("16", '16, input_layout = "NHWC"'), {}, "input_layout must be BSH"),
        (ROPE.replace("ids", "ids, cos"), {}, "weights need norm=1"),
        (ROPE.replace("y =", "y, k ="), {}, "one output for each"),
        (ROPE.replace("ids", 'ids, "", q'), {}, "one output for each"),
        ('y = ropekit.rms_norm (q, "", q)', {}, "go together"),
        (ROPE, {"cos": floats(8, 4)}, r"cos must be \[rows, at least 8\], got \[8, 4\]"),
        (ROPE, {"ids": np.arange(3)}, r"position_ids must be \[batch, tokens\] or one start"),
        (ROPE, {"ids": floats(1, 3)}, "int32 or int64"),
        ("y = ropekit.rms_norm <width = 5> (q)", {}, "multiple of width 5"),
        ("y = ropekit.rms_norm (q, cos)", {}, "weight"),
        ("y = ropekit.rms_normalization <axis = 1.5> (q, q)", {}, "axis"),
    ],
)
def test_a_malformed_node_names_its_fault(nodes, change, message):
    inputs = rope_inputs() | change
    with pytest.raises(Exception, match=message):
        run(open_session(build(nodes, inputs, ["y"])), inputs)


def test_a_past_of_another_shape_is_refused():
    inputs = full_inputs(np.float32, 2, 3, 5) | {"past_v": floats(1, 3, 5, 64)}
    with pytest.raises(InvalidArgument, match=r"past of v must be \[2, 3, any, 64\], got \[1, 3"):
        run(open_session(build(FULL, inputs, ["y", "keys", "values"])), inputs)


def test_a_present_that_is_bound_over_its_past_is_refused():
    inputs = full_inputs(np.float32, 1, 3, 5)
    session = open_session(build(FULL, inputs, ["y", "keys", "values"]))
    binding, shared = session.io_binding(), floats(1, 3, 8, 64)
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_input("past_k", "cpu", 0, np.float32, (1, 3, 5, 64), shared.ctypes.data)
    binding.bind_output("keys", "cpu", 0, np.float32, shared.shape, shared.ctypes.data)
    before = shared.copy()
    with pytest.raises(Exception, match="past of k must not share memory with its present"):
        session.run_with_iobinding(binding)
    assert_same_bits(shared, before)


def test_shapes_are_inferred_and_never_guessed():
    inputs = full_inputs(np.float32, 2, 3, 5)
    dynamic = {name: {0: "b", 1: "s"} for name in ("q", "k", "v", "ids")}
    session = open_session(build(FULL, inputs, ["y", "keys"], dynamic=dynamic))
    assert session.get_outputs()[0].shape == ["b", 5, "s", 64]

    for node in (ROPE, "y = ropekit.is_nan(q)", "y = ropekit.rms_norm(q)"):
        for forget in (lambda s: s.ClearField("shape"), lambda s: s.shape.dim[1].Clear()):
            model = build(f"{node} shape = Shape(y)", rope_inputs(), {"shape": np.int64})
            forget(model.graph.input[0].type.tensor_type)
            assert run(open_session(model), rope_inputs())[0].tolist() == [1, 3, 32]


def test_replays_in_a_cuda_graph_with_new_inputs(cuda):
    inputs = full_inputs(np.float16, 2, 3, 5)
    model = build(FULL, inputs, ["y", "keys", "values"])
    assert run_profiled(model, inputs, cuda)[1] == [("rope", "CUDAExecutionProvider")]
    assert rk.onnx.explain(model).capturable
    session = rk.onnx.session(model, cuda, provider_options={"enable_cuda_graph": "1"})
    on_gpu = onnxruntime.OrtValue.ortvalue_from_numpy
    buffers = {name: on_gpu(array, cuda) for name, array in inputs.items()}
    results = [on_gpu(np.zeros(y.shape, y.dtype), cuda) for y in full_results(inputs)]
    binding = session.io_binding()
    for name, buffer in buffers.items():
        binding.bind_ortvalue_input(name, buffer)
    for output, result in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(output.name, result)
    for step in range(6):
        inputs = full_inputs(np.float16, 2, 3, 5) | {"ids": inputs["ids"] // 2 + step}
        for name, array in inputs.items():
            buffers[name].update_inplace(array)
        session.run_with_iobinding(binding)
        for result, expected in zip(results, full_results(inputs), strict=True):
            assert_same_bits(result.numpy(), expected)

    buffers["ids"].update_inplace(inputs["ids"] + 50)
    session.run_with_iobinding(binding)
    assert np.isnan(results[0].numpy()[..., :48]).all()


CAPTURE = {
    "y = Relu(q)": None,
    "s = Shape(q) y = Expand(q, s)": None,
    "s = Shape <end = 1> (q) f = Cast <to = 1> (s) y = Mul(q, f)": "a size is copied",
    "a = ReduceMin <keepdims = 0> (q) b = Abs(a) y = Range(a, b, b)": "on the host",
}


@pytest.mark.parametrize(("nodes", "blocker"), CAPTURE.items())
def test_explain_predicts_capture(nodes, blocker, device):
    model = build(nodes, {"q": floats(2, 4)}, ["y"], dynamic={"q": {0: "batch"}})
    report = rk.onnx.explain(model, claim="all")
    assert report.capturable == (blocker is None)
    assert blocker is None or blocker in str(report)
    if device == "cuda":
        with pytest.raises(Exception, match="graph") if blocker else contextlib.nullcontext():
            rk.onnx.session(model, device, "all", provider_options={"enable_cuda_graph": "1"})


@pytest.mark.parametrize("library", [True, False])
def test_a_model_stored_with_version_1_still_runs(library, device):
    """Users have such files, so these are never regenerated. A new version adds its own."""
    folder = Path(__file__).parent / "stored"
    model = onnx.load(folder / "version_1.onnx")
    arrays = dict(np.load(folder / "version_1.npz"))
    assert {node.op_type for node in model.graph.node} >= {"rope", "rms_norm", "rms_norm_2"}
    expected = [arrays[output.name] for output in model.graph.output]
    assert_close(run(open_session(model, device, library), arrays), expected)


def test_a_newer_version_is_refused():
    model = build(ROPE, rope_inputs(), ["y"])
    model.opset_import[1].version = 2
    with pytest.raises(ValueError, match=r"version 2 .* upgrade ropekit"):
        rk.onnx.optimize(model)


def test_arguments():
    with pytest.raises(ValueError, match="claim must be 'faster' or 'all', got 'some'"):
        rk.onnx.optimize(layer(), claim="some")
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda' or 'cuda:N', got 'tpu'"):
        rk.onnx.session(layer(), "tpu")
    with pytest.raises(TypeError, match="ModelProto or a path, got bytes"):
        rk.onnx.optimize(layer().SerializeToString())
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(ValueError, match="device 'cuda' needs"):
            rk.onnx.session(layer(), "cuda")
