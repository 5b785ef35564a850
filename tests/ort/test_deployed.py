"""Exports as ONNX Runtime's quantisers and optimisers leave them."""

from collections import Counter

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from onnxruntime.transformers import optimizer

import ropekit as rk
from testing import onnx_decoders as decoders
from tests.ort.layers import CONSTANTS, NORM, layer
from tests.ort.models import assert_close, build, census, floats, open_session, run

LAYERS = 2


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Like optimum's, it declares the shapes of nothing but its inputs and outputs."""
    model = decoders.random_decoder("llama", num_hidden_layers=LAYERS, head_dim=16)
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    with pytest.MonkeyPatch.context() as patch:  # the int4 quantiser breaks an older ReduceMean
        patch.setitem(decoders.ROUTES, "ts18", (False, 18))
        return model.config, decoders.export(model, "ts18", path)


def int4(source, target, operators=("MatMul",), **options):
    quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.load(source), block_size=32, op_types_to_quantize=operators, **options
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def int4_with_embedding(source, target):
    int4(source, target, ("MatMul", "Gather"))


def int4_qdq(source, target):
    int4(source, target, quant_format=quantization.QuantFormat.QDQ)


def int8(source, target):
    quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"])


def saved_by_a_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    open_session(source, library=False, options=options)


def transformer_optimiser(source, target):
    """What optimum's O2 and Olive's OrtTransformersOptimization call."""
    result = optimizer.optimize_model(str(source), "gpt2", 4, 64, opt_level=2)
    result.save_model_to_file(str(target))


@pytest.mark.parametrize(
    ("tools", "added"),
    [
        ([int4], "MatMulNBits"),
        ([int4_with_embedding], "GatherBlockQuantized"),
        ([int4_qdq], "DequantizeLinear"),
        ([int8], "MatMulInteger"),
        ([saved_by_a_session], "FusedMatMul"),
        ([int8, saved_by_a_session], "MatMulIntegerToFloat"),
        ([transformer_optimiser], "QuickGelu"),
        ([transformer_optimiser, int4], "SkipSimplifiedLayerNormalization"),
    ],
)
def test_as_much_is_fused_as_before(tools, added, export, tmp_path, caplog):
    config, path = export
    for tool in tools:
        source, path = path, tmp_path / f"{tool.__name__}.onnx"
        tool(source, path)
    assert added in census(onnx.load(path))
    report = rk.onnx.explain(path, "all")
    kinds = Counter(
        next((word for word in ("rope", "norm", "removed") if word in detail), None)
        for detail in (finding.detail.removeprefix("ropekit.") for finding in report.fused)
    )
    assert (kinds["rope"], kinds["norm"], kinds["removed"]) == (LAYERS, 2 * LAYERS + 1, 2 * LAYERS)
    stock, ours = open_session(path, library=False), rk.onnx.session(path, claim="all")
    assert not [record for record in caplog.records if record.name.startswith("onnx_ir")]
    for shape in [(2, 5, 0), (1, 1, 9)]:
        inputs = decoders.step_inputs(config, "float32", *shape)
        # An activation that is quantised at run time may land on the other side of a step.
        assert_close(run(ours, inputs), run(stock, inputs), 2e-2 if int8 in tools else 2e-5)


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_steps_that_are_quantised_are_left_and_listed(form, export, tmp_path):
    config, path = export
    batches = iter([decoders.step_inputs(config, "float32", 2, 5, 3)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    operators = ["MatMul", "Mul", "Add", "Concat", "Reshape", "Transpose"]
    quantization.quantize_static(path, tmp_path / "q.onnx", Reader(), form, operators)
    left = rk.onnx.explain(tmp_path / "q.onnx").left
    counts = Counter(finding.what for finding in left if "quantised" in finding.detail)
    assert counts["decomposed norm"] == 2 * LAYERS + 1
    assert counts["decomposed rotation"] == counts["repetition of KV heads"] == 2 * LAYERS


@pytest.mark.parametrize(("dynamic", "taken"), [({1: "tokens"}, 1), ({}, 0)])
def test_the_optimisers_skip_norm_is_taken_at_smollm2s_width(dynamic, taken):
    inputs = {"x": floats(1, 1, 576), "skip": floats(1, 1, 576), "weight": floats(576)}
    nodes = "y = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, weight)"
    model = build(nodes, inputs, ["y"], dynamic={"x": dynamic, "skip": dynamic})
    assert len(rk.onnx.explain(model).fused) == taken


def test_an_operator_that_hides_a_shape_is_named():
    edit = ("q_heads = Reshape(q, split)", "h = my.Op(q) q_heads = Relu(h)")
    left = rk.onnx.explain(layer(edit)).left
    assert [finding.what for finding in left] == ["decomposed norm", "decomposed rotation"]
    assert all("unknown after my.Op" in finding.detail for finding in left)


@pytest.mark.parametrize("flags", ["transA = 1", "transB = 1, transBatchB = 1", "transBatchA = 1"])
def test_the_shape_after_a_fused_product(flags):
    a, b = {"transA": ((2, 3, 7, 5), (2, 3, 7, 16)), "transB": ((2, 3, 5, 7), (16, 2, 3, 7))}.get(
        flags.split()[0], ((5, 2, 3, 7), (2, 3, 7, 16))
    )
    nodes = f"q_heads = com.microsoft.FusedMatMul <{flags}> (a, b)" + NORM.format(x="q")
    inputs = {"a": floats(*a), "b": floats(*b)}
    model = build(
        nodes + "shape = Shape(q_unit)", inputs, {"q_normed": "f4", "shape": "i8"}, CONSTANTS
    )
    rewritten = rk.onnx.optimize(model)
    assert census(rewritten).keys() == {"FusedMatMul", "rms_norm", "Constant", "Concat"}
    assert_close(run(open_session(rewritten), inputs), run(open_session(model), inputs))
