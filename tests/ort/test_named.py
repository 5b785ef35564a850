"""Single nodes: the kernels give ropekit.ops' bits, and the function bodies agree with them."""

import numpy as np
import pytest

import ropekit as rk
from ropekit import ops
from testing.arrays import BF16, FLOATS, FP8, FP16, FP32, assert_same_bits
from tests.ort.models import (
    assert_close,
    build,
    census,
    check_rewrite,
    floats,
    open_session,
    run,
    run_profiled,
)

IDS = np.array([[3, 0, 7], [1, 2, 9]])
SECTIONS = np.stack([IDS, IDS[::-1], IDS[:, ::-1]])


def tables(dtype, pairs=8):
    return [floats(12, pairs, dtype=dtype), floats(12, pairs, dtype=dtype)]


def norm_rotary(dtype, positions=IDS, width=24):
    return [floats(2, 3, 4, 24, dtype=dtype), floats(width), positions, *tables(dtype)]


# The operator, its inputs for a dtype, and its attributes.
CASES = [
    ("rotary_embedding", lambda t: [floats(2, 4, 3, 16, dtype=t), *tables(t), IDS], {}),
    (
        "contrib_rotary_embedding",
        lambda t: [floats(2, 3, 64, dtype=t), np.array([4]), *tables(t)],
        {"interleaved": 1},
    ),
    (
        "contrib_rotary_embedding",
        lambda t: [floats(2, 3, 64, dtype=t), IDS, *tables(t)],
        {"use_fp32_arithmetic": 0},
    ),
    (
        "m_rotary_embedding",
        lambda t: [floats(2, 4, 3, 16, dtype=t), SECTIONS, *tables(t)],
        {"mrope_section": [2, 3, 3], "scale": 0.5},
    ),
    (
        "m_rotary_embedding",
        lambda t: [floats(2, 3, 96, dtype=t), SECTIONS, *tables(t)],
        {
            "mrope_section": [5, 2, 1],
            "mrope_layout": 1,
            "interleaved": 1,
            "num_heads": 4,
            "rotary_embedding_dim": 16,
        },
    ),
    ("rms_norm_rotary", norm_rotary, {"rotary_embedding_dim": 16, "use_fp32_arithmetic": 0}),
    (
        "rms_norm_rotary",
        lambda t: [*norm_rotary(t, np.array([2]), 20), np.array(1, np.int32)],
        {"rotary_embedding_dim": 16, "input_start": 3, "input_width": 20, "flatten_batch": 1},
    ),
    ("branchwise_rms_norm", lambda t: [floats(2, 3, 8, dtype=t)], {}),
    (
        "branchwise_rms_norm",
        lambda t: [floats(5, 24, dtype=t), floats(24)],
        {"num_branches": 3, "epsilon": 0.5},
    ),
    (
        "branchwise_rms_norm",
        lambda t: [floats(2, 3, 12, dtype=t), floats(3, 8), np.array(1, np.int32)],
        {"use_onnx_arithmetic": 1, "input_start": 1, "input_width": 8},
    ),
    ("rms_normalization", lambda t: [floats(2, 3, 8, dtype=t), floats(3, 8)], {"axis": 1}),
    ("simplified_layer_normalization", lambda t: [floats(2, 8, dtype=t), floats(8, dtype=t)], {}),
    (
        "skip_simplified_layer_normalization",
        lambda t: [floats(*shape, dtype=t) for shape in [(2, 3, 8), (2, 3, 8), (8,), (8,)]],
        {},
    ),
    ("range", lambda t: [np.array(x, t) for x in (0.5, 40, 0.75)], {}),
    ("is_nan", lambda t: [np.array([[1, np.nan], [np.inf, 0]], t)], {}),
    ("is_inf", lambda t: [np.array([1, np.nan, np.inf, -np.inf], t)], {"detect_negative": 0}),
]


def node_model(operator, arrays, outputs, attributes, opset=23):
    inputs = {f"in{index}": array for index, array in enumerate(arrays)}
    settings = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    node = f"{', '.join(outputs)} = {operator} {f'<{settings}>' if settings else ''}"
    declared = {name: dtype for name, dtype in outputs.items() if name != '""'}
    return build(f"{node} ({', '.join(inputs)})", inputs, declared, opset=opset), inputs


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("name", "make", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_kernel_and_body_match_the_operator(name, make, attributes, dtype, device):
    schema, arrays = ops.schemas()[name], make(dtype)
    keywords = dict(zip(schema.inputs, arrays, strict=False))
    if "prefill_numerics" in keywords:
        keywords["prefill_numerics"] = int(keywords["prefill_numerics"])
    expected = getattr(ops, name)(**keywords, **attributes)
    operator = f"{schema.onnx_domain}.{schema.onnx_name}".lstrip(".")
    opset = 27 if name == "range" else 23
    model, inputs = node_model(operator, arrays, {"y": expected.dtype}, attributes, opset)

    rewritten = rk.onnx.optimize(model, claim="all")
    (result,), kernels = run_profiled(rewritten, inputs, device)
    assert kernels == [(name, f"{device.upper()}ExecutionProvider")]
    assert_same_bits(result, expected)
    assert_close(run(open_session(rewritten, library=False), inputs), [expected])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_later_outputs_and_gaps_between_them(dtype, device):
    x, skip, gamma = (
        floats(2, 3, 8, dtype=dtype),
        floats(2, 3, 8, dtype=dtype),
        floats(8, dtype=dtype),
    )
    skipping = "com.microsoft.SkipSimplifiedLayerNormalization"
    model, inputs = node_model(skipping, [x, skip, gamma], {"y": dtype, "sum": dtype}, {})
    model.graph.node[0].output[1:] = ["", "", "sum"]
    expected = [ops.skip_simplified_layer_normalization(x, skip, gamma), x + skip]
    check_rewrite(model, inputs, device, "all", expected)

    arrays, attributes = norm_rotary(dtype), {"rotary_embedding_dim": 16}
    expected = ops.rms_norm_rotary(*arrays, **attributes, return_normalized=True)
    outputs = {"y": dtype, "normalized": FP32}
    model, inputs = node_model("com.microsoft.RMSNormRotary", arrays, outputs, attributes)
    rewritten = rk.onnx.optimize(model)
    for result, wanted in zip(run(open_session(rewritten, device), inputs), expected, strict=True):
        assert_same_bits(result, wanted)
    assert_close(run(open_session(rewritten, library=False), inputs), expected, 4e-2)


@pytest.mark.parametrize(("source", "half"), [(FP16, 0), (FP16, 1), (BF16, 0)])
def test_rms_norm_rotary_with_fp32_intermediates(source, half, device):
    x, *others = norm_rotary(FP32)
    x, result = x.astype(source), FP16 if half else BF16
    expected = ops.rms_norm_rotary(x.astype(FP32), *others, rotary_embedding_dim=16).astype(result)
    attributes = {"rotary_embedding_dim": 16, "output_fp16": half}
    model, inputs = node_model(
        "com.microsoft.RMSNormRotary", [x, *others], {"y": result}, attributes
    )
    assert census(check_rewrite(model, inputs, device, expected=[expected]))["rms_norm_rotary"] == 1


def test_rotary_stride_and_fp8_in_models_written_for_the_library(device):
    arrays = [floats(2, 3, 4, 24, dtype=FP16), *tables(FP16, 16)]
    model, inputs = node_model("ropekit.rotary_stride", arrays, {"y": FP16}, {"rotary_dim": 16})
    expected = ops.rotary_stride(*arrays, arrays[0].copy(), 16)
    assert_same_bits(run(open_session(model, device), inputs)[0], expected)

    codes = np.arange(256, dtype=np.uint8).view(FP8)
    model, inputs = node_model("ropekit.is_nan", [codes], {"y": bool}, {})
    assert np.flatnonzero(run(open_session(model, device), inputs)[0]).tolist() == [0x7F, 0xFF]


@pytest.mark.parametrize(
    ("index", "dtype", "taken"),
    [(0, BF16, True), (3, FP32, True), (5, BF16, True), (7, FP32, True), (10, FP16, True),
     (11, BF16, True), (13, FP16, True), (15, FP32, False)],
)  # fmt: skip
def test_what_stock_cannot_run_is_taken_by_default(index, dtype, taken):
    name, make, attributes = CASES[index]
    schema, arrays = ops.schemas()[name], make(dtype)
    result = ops.query(name, *arrays, **attributes).outputs[0].dtype
    operator = f"{schema.onnx_domain}.{schema.onnx_name}".lstrip(".")
    model, _ = node_model(
        operator, arrays, {"y": result}, attributes, 27 if name == "range" else 23
    )
    assert (name in census(rk.onnx.optimize(model))) == taken


@pytest.mark.parametrize(
    ("shape", "dynamic", "device", "taken"),
    [
        ((1024, 1024), {}, "cpu", True),
        ((1024, 1024), {0: "tokens"}, "cpu", False),
        ((1024, 1024), {0: "tokens"}, None, False),
        ((1024, 1024), {0: "tokens"}, "cuda", True),
    ],
)
def test_a_single_node_is_taken_by_default_only_where_it_wins(shape, dynamic, device, taken):
    inputs = {"x": np.empty(shape, FP32), "w": floats(1024)}
    model = build("y = RMSNormalization(x, w)", inputs, ["y"], opset=23, dynamic={"x": dynamic})
    assert census(rk.onnx.optimize(model, device=device))["rms_normalization"] == taken


def test_the_opset_falls_only_if_range_alone_needs_it():
    inputs = {name: np.array(x, FP32) for name, x in zip("abc", (0, 1e5, 0.1), strict=True)}
    model = build("r = Range(a, b, c) y = Neg(r)", inputs, ["y"], opset=27)
    rewritten = check_rewrite(model, inputs, expected=[-ops.range(*inputs.values())])
    assert rewritten.opset_import[0].version == 26

    newer = build("r = Range(a, b, c) y = CausalConvWithState(r, r)", inputs, ["y"], opset=27)
    newer.graph.node[1].output.append("state")
    assert rk.onnx.optimize(newer, claim="all").opset_import[0].version == 27


@pytest.mark.parametrize(
    ("operator", "arrays", "attributes", "reason"),
    [
        ("RMSNormalization", [floats(2, 8, dtype="f8"), floats(8, dtype="f8")], {}, "float64"),
        ("RotaryEmbedding", [floats(2, 4, 3, 16), *tables(FP32, 7), IDS], {}, "cos_cache"),
        ("com.microsoft.BranchwiseRMSNorm", [floats(2, 3, 8)], {"novel": 1}, "unknown attribute"),
    ],
)
def test_what_ropekit_would_refuse_is_left(operator, arrays, attributes, reason):
    model, _ = node_model(operator, arrays, {"y": arrays[0].dtype}, attributes)
    assert census(rk.onnx.optimize(model, claim="all")) == census(model)
    (finding,) = rk.onnx.explain(model, claim="all").left
    assert reason in finding.detail


def test_tables_that_only_stock_accepts_are_left_to_it():
    attributes = {"num_heads": 4, "rotary_embedding_dim": 8}
    arrays = [floats(2, 4, 3, 16), IDS, *tables(FP32)]
    model, inputs = node_model("com.microsoft.RotaryEmbedding", arrays, {"y": FP32}, attributes)
    for table in model.graph.input[2:]:
        table.type.tensor_type.shape.dim[1].dim_param = "columns"
    assert check_rewrite(model, inputs, claim="all") == model


def test_the_body_of_m_rotary_embedding_takes_no_tokens():
    arrays = [floats(2, 0, 64), SECTIONS[..., :0], *tables(FP32)]
    attributes = {"mrope_section": [2, 3, 3], "num_heads": 4}
    model, inputs = node_model("com.microsoft.MRotaryEmbedding", arrays, {"y": FP32}, attributes)
    check_rewrite(model, inputs, expected=arrays[:1])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.RotaryEmbedding(x, ids, cos, sin)",
        'y = com.microsoft.RotaryEmbedding(x, ids, cos, sin, "")',
        "r = com.microsoft.RotaryEmbedding(x, ids, cos, sin) y = com.microsoft.Gelu(r)",
        "t = Transpose <perm=[0,2,1,3]> (x) y = com.microsoft.RotaryEmbedding(t, ids, cos, sin)",
        "y = com.microsoft.BranchwiseRMSNorm(x)",
    ],
)
def test_version_2_of_the_contrib_domain(nodes, device):
    inputs = {"x": floats(2, 3, 3, 16), "ids": IDS, "cos": floats(12, 8), "sin": floats(12, 8)}
    first, model = build(nodes.replace(', ""', ""), inputs, ["y"]), build(nodes, inputs, ["y"])
    expected = run(rk.onnx.session(first), inputs)
    model.opset_import[1].version = 2
    check_rewrite(model, inputs, device, expected=expected)
    model.opset_import[1].version = 3
    assert rk.onnx.optimize(model, "all") == model


def test_version_2_stays_while_a_node_needs_it():
    nodes = (
        "n = com.microsoft.BranchwiseRMSNorm(x) y = com.microsoft.BranchwiseRMSNorm <new = 1> (n)"
    )
    model = build(nodes, {"x": floats(2, 3, 8)}, ["y"])
    model.opset_import[1].version = 2
    rewritten = rk.onnx.optimize(model)
    assert census(rewritten)["branchwise_rms_norm"] == 1
    assert rewritten.opset_import[1] == model.opset_import[1]


@pytest.mark.parametrize("table", [FP16, FP32], ids=str)
def test_a_node_that_is_left_is_not_changed(table):
    arrays = [*norm_rotary(FP16)[:3], *tables(table)]
    attributes = {"rotary_embedding_dim": 16, "output_fp16": 1, "novel": 1}
    model, _ = node_model("com.microsoft.RMSNormRotary", arrays, {"y": FP16}, attributes)
    model.graph.node.add(op_type="IsNaN", input=["in1"], output=["other"])
    model.graph.output.add(name="other")
    left, taken = rk.onnx.optimize(model, "all").graph.node
    assert (left.attribute, taken.op_type) == (model.graph.node[0].attribute, "is_nan")
