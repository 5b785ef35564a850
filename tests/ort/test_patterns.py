"""What the rewriter takes, and the near misses that it must not."""

import numpy as np
import onnx
import pytest

import ropekit as rk
from tests.ort.layers import CONSTANTS, NORM, OUTPUTS, PATH, layer, layer_inputs
from tests.ort.models import build, census, check_rewrite, floats

TABLES = {"Concat": 1, "Cos": 1, "Sin": 1}


def reasons(model):
    return " | ".join(finding.detail for finding in rk.onnx.explain(model).left)


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 1, 300), (1, 70, 0)])
def test_a_layer_becomes_one_node(shape, device):
    rewritten = check_rewrite(layer(), layer_inputs(*shape), device)
    assert census(rewritten) == {**TABLES, "rope": 1}
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(rewritten), full_check=True)
    assert rk.onnx.optimize(rewritten) == rewritten


VARIANTS = {
    "commuted": [
        ("Add(q_by_cos, q_by_sin)", "Add(q_by_sin, q_by_cos)"),
        ("Mul(k_major, cos)", "Mul(cos, k_major)"),
        ("Mul(k_swapped, sin)", "Mul(sin, k_swapped)"),
        ("Add(q_mean, epsilon)", "Add(epsilon, q_mean)"),
    ],
    "product for the square": [("Pow(q_heads, two)", "Mul(q_heads, q_heads)")],
    "division": [(f"Mul({x}_heads, {x}_inverse)", f"Div({x}_heads, {x}_root)") for x in "qk"]
    + [(f"{x}_inverse = Reciprocal({x}_root)", "") for x in "qk"],
    "split": [
        ("q_lower = Slice(q_major, zero, half, last)", ""),
        (
            "q_upper = Slice(q_major, half, end, last)",
            "q_lower, q_upper = Split <axis = 3, num_outputs = 2> (q_major)",
        ),
    ],
    "no weight on k": [("Mul(k_weight, k_unit)", "Identity(k_unit)")],
}


@pytest.mark.parametrize("edits", VARIANTS.values(), ids=VARIANTS)
def test_other_spellings(edits):
    assert census(check_rewrite(layer(*edits), layer_inputs())) == {**TABLES, "rope": 1}


HALF_TABLES = [("Concat <axis = -1> (angles, angles)", "Identity(angles)")]
NEIGHBOUR_TABLES = [
    (
        "doubled = Concat <axis = -1> (angles, angles)",
        "a = Unsqueeze(angles, last) b = Expand(a, pair) doubled = Reshape(b, rows)",
    )
]


def rotation_of_both(nodes):
    """Edits that replace each path's rotation, up to its last node."""
    old = PATH[PATH.index("{x}_lower =") :].strip()
    return [(old.format(x=x), nodes.replace("#", x)) for x in "qk"]


PRODUCTS = """
    #_a, #_b = Split <axis = -1, num_outputs = 2> (#_major)
    #_ac = Mul(#_a, cos) #_bs = Mul(sin, #_b) #_bc = Mul(#_b, cos) #_as = Mul(#_a, sin)
    #_first = Sub(#_ac, #_bs) #_second = Add(#_as, #_bc)
    #_rotated = Concat <axis = 3> (#_first, #_second)
"""
NEIGHBOURS = """
    #_a = Slice(#_major, zero, end, last, pair) #_b = Slice(#_major, one, end, last, pair)
    #_negated = Neg(#_b) #_first = Unsqueeze(#_negated, last) #_second = Unsqueeze(#_a, last)
    #_stacked = Concat <axis = -1> (#_first, #_second) #_swapped = Reshape(#_stacked, heads)
    #_by_cos = Mul(#_major, cos) #_by_sin = Mul(#_swapped, sin) #_rotated = Add(#_by_cos, #_by_sin)
"""


@pytest.mark.parametrize(
    ("nodes", "tables", "taken"),
    [
        (PRODUCTS, HALF_TABLES, True),
        (PRODUCTS.replace("Sub(#_ac, #_bs)", "Sub(#_bs, #_ac)"), HALF_TABLES, False),
        (PRODUCTS.replace("Mul(#_a, sin)", "Mul(#_b, sin)"), HALF_TABLES, False),
        (NEIGHBOURS, NEIGHBOUR_TABLES, True),
        (NEIGHBOURS, [], False),
        (
            NEIGHBOURS.replace(", last) #_second", ", third) #_second")
            .replace("_a, last", "_a, third")
            .replace("axis = -1", "axis = 2"),
            NEIGHBOUR_TABLES,
            False,
        ),
        (None, NEIGHBOUR_TABLES, False),
    ],
    ids=["products", "reversed", "wrong term", "neighbours", "their tables", "their axis", "mixed"],
)
def test_other_formulas(nodes, tables, taken):
    constants = {"pair": [2], "rows": [0, 0, 16], "heads": [0, 0, -1, 16]}
    model = layer(*tables, *(rotation_of_both(nodes) if nodes else []), constants=constants)
    assert census(check_rewrite(model, layer_inputs()))["rope"] == taken


def test_the_oldest_opset():
    edits = [
        (f"ReduceMean({x}_square, last)", f"ReduceMean <axes = [-1]> ({x}_square)") for x in "qk"
    ]
    assert census(check_rewrite(layer(*edits, opset=13), layer_inputs()))["rope"] == 1
    old = build("y = IsNaN(x)", {"x": floats(3)}, {"y": bool}, opset=11)
    assert census(rk.onnx.optimize(old, claim="all")) == {"IsNaN": 1}
    assert "its opset is 11" in reasons(old)


@pytest.mark.parametrize("shape", [(1, 3, 8), (2, 1, 8)])
def test_tables_that_broadcast(shape, device):
    model, inputs = layer(), layer_inputs() | {"angles": floats(*shape)}
    assert census(check_rewrite(model, inputs, device))["rope"] == 1


def test_constant_tables_and_rotation_before_the_transpose(device):
    table = np.tile(floats(20, 8), 2)
    inputs = layer_inputs() | {"ids": np.array([[3, 0, 19], [1, 2, 9]])}
    edits = [
        ("doubled = Concat <axis = -1> (angles, angles)", "doubled = Gather(table, ids)"),
        ("_3d, one)", "_3d, third)"),
        ("(past_k, k_rotated)", "(past_k, k_late)"),
        (
            "v_heads = Reshape",
            "k_late = Transpose <perm = [0, 2, 1, 3]> (k_rotated) v_heads = Reshape",
        ),
        *((f"Transpose <perm = [0, 2, 1, 3]> ({x}_normed)", f"Identity({x}_normed)") for x in "qk"),
    ]
    model = layer(*edits, inputs=inputs, constants={"table": table})
    assert not census(check_rewrite(model, inputs, device)).keys() & {"Neg", "Sqrt"}
    table[5, 12] += 1
    model = layer(*edits, inputs=inputs, constants={"table": table})
    assert census(check_rewrite(model, inputs))["Neg"] == 2


ROTATION_MISSES = {
    "other bounds": (
        [
            ("q_major, zero, half", "q_major, zero, quarter"),
            ("q_major, half, end", "q_major, quarter, end"),
        ],
        "not the two halves",
    ),
    "the other half negated": (
        [("Neg(q_upper)", "Neg(q_lower)"), ("(q_negated, q_lower)", "(q_negated, q_upper)")],
        "not the two halves",
    ),
    "another axis": (
        [
            ("q_major, zero, half, last", "q_major, zero, one, one"),
            ("q_major, half, end, last", "q_major, one, end, one"),
            ("<axis = -1> (q_negated", "<axis = 1> (q_negated"),
        ],
        "last axis",
    ),
    "another tensor by the cosine": (
        [("q_by_cos = Mul(q_major", "other = Relu(q_major) q_by_cos = Mul(other")],
        "not the one that it multiplies",
    ),
    "unequal halves": (
        [
            (
                "doubled = Concat <axis = -1> (angles, angles)",
                "r = Relu(angles) doubled = Concat <axis = -1> (angles, r)",
            )
        ],
        "the same cosine and sine",
    ),
}


@pytest.mark.parametrize(("edits", "reason"), ROTATION_MISSES.values(), ids=ROTATION_MISSES)
def test_near_misses_of_the_rotation(edits, reason):
    model = layer(*edits)
    assert "q_negated" in [
        node.output[0] for node in check_rewrite(model, layer_inputs()).graph.node
    ]
    assert reason in reasons(model)


NORM_MISSES = {
    "another axis": ([("ReduceMean(q_square, last)", "ReduceMean(q_square, third)")], "last axis"),
    "another tensor": (
        [("q_unit = Mul(q_heads", "other = Relu(q_heads) q_unit = Mul(other")],
        "does not scale",
    ),
    "another power": (
        [("q_square = Pow(q_heads, two)", "four = Mul(two, two) q_square = Pow(q_heads, four)")],
        "power is not 2",
    ),
    "a layer norm": (
        [
            (
                "q_heads = Reshape(q, split)",
                "h = Reshape(q, split) m = ReduceMean(h, last) q_heads = Sub(h, m)",
            )
        ],
        "layer norm",
    ),
}


@pytest.mark.parametrize(("edits", "reason"), NORM_MISSES.values(), ids=NORM_MISSES)
def test_near_misses_of_the_norm(edits, reason):
    model = layer(*edits)
    counts = census(check_rewrite(model, layer_inputs()))
    assert (counts["Sqrt"], counts["Neg"]) == (1, 0)
    assert reason in reasons(model)


INTERMEDIATES = [node.output[0] for node in layer().graph.node if node.output[0] not in OUTPUTS]


@pytest.mark.parametrize("name", [name for name in INTERMEDIATES if not name.startswith("q_")])
def test_any_intermediate_may_have_another_reader(name):
    """It is still computed, and only once."""
    part = name.removeprefix("k_")
    in_norm = part in ("square", "mean", "shifted", "root", "inverse", "unit")
    in_rotation = part in ("lower", "upper", "negated", "swapped", "by_cos", "by_sin")
    as_output = layer(outputs=[*OUTPUTS, name])
    as_input = layer(extra=f"other = Relu({name})", outputs=[*OUTPUTS, "other"])
    for model in (as_output, as_input):
        counts = census(check_rewrite(model, layer_inputs()))
        assert (counts["Sqrt"], counts["Neg"]) == (in_norm, in_rotation)
        assert ("also used elsewhere" in reasons(model)) == (in_norm or in_rotation)


@pytest.mark.parametrize("name", ["q_heads", "k_root", "k_major", "k_rotated", "v_major"])
def test_the_shape_of_an_intermediate_is_rebuilt(name):
    outputs = dict.fromkeys(OUTPUTS, np.float32) | {"shape": np.int64}
    model = layer(extra=f"shape = Shape({name})", outputs=outputs)
    counts = census(check_rewrite(model, layer_inputs()))
    assert counts["rope"] == 1
    assert not counts.keys() & {"Neg", "Sqrt", "Reshape", "Transpose"}


@pytest.mark.parametrize(
    "edit",
    [
        (
            "k_heads = Reshape(k,",
            "m = ReduceMax <keepdims = 0> (q_rotated) k2 = Mul(k, m) k_heads = Reshape(k2,",
        ),
        (
            "v_heads = Reshape(v,",
            "m = ReduceMax <keepdims = 0> (k_rotated) v2 = Mul(v, m) v_heads = Reshape(v2,",
        ),
        ("(past_v, v_major)", "(keys, v_major)"),
    ],
    ids=["k after q", "v after k", "values after keys"],
)
def test_paths_that_depend_on_each_other_stay_apart(edit):
    assert not census(check_rewrite(layer(edit), layer_inputs())).keys() & {"Neg", "Sqrt"}


def test_an_initializer_that_the_caller_may_replace_is_no_constant():
    model = layer()
    model.graph.input.append(onnx.helper.make_tensor_value_info("epsilon", 1, []))
    assert census(rk.onnx.optimize(model))["Sqrt"] == 2


@pytest.mark.parametrize(("shape", "adds"), [((2, 3, 16), 0), ((3, 16), 1), ((2, 1, 16), 1)])
def test_the_residual_add_joins_the_norm_unless_it_broadcasts(shape, adds, device):
    inputs = {"x": floats(2, 3, 16), "residual": floats(*shape)}
    nodes = "q_heads = Add(x, residual)" + NORM.format(x="q")
    model = build(nodes, inputs, ["q_normed", "q_heads"], CONSTANTS)
    counts = census(check_rewrite(model, inputs, device))
    assert (counts["rms_norm"], counts["Add"], counts.total()) == (1, adds, 1 + adds)


def test_each_body_has_a_name_of_its_own():
    """ONNX Runtime 1.26 would run one function for all the overloads of a name."""
    inputs = {"x": floats(2, 16)}
    nodes = "".join(
        NORM.format(x=f"n{i}").replace(f"n{i}_heads", "x").replace("epsilon", f"e{i}")
        for i in range(18)
    )
    constants = {f"e{i}": np.float32(i) for i in range(18)}
    constants |= {f"n{i}_weight": floats(16) for i in range(18)}
    model = build(nodes, inputs, [f"n{i}_normed" for i in range(18)], CONSTANTS | constants)
    rewritten = check_rewrite(model, inputs)
    assert len({function.name for function in rewritten.functions if not function.overload}) == 16
    assert census(rewritten)["Sqrt"] == 2
    assert "16 variants" in reasons(model)


def test_inside_the_branches_of_an_if():
    inner = layer().graph
    branches = {}
    for side in ("then", "else"):
        branch = onnx.helper.make_graph(inner.node, side, [], inner.output)
        branches[f"{side}_branch"] = branch
    inputs = layer_inputs() | {"flag": np.array(True)}
    model = layer(inputs=inputs)
    results = [f"final_{name}" for name in OUTPUTS]
    del model.graph.node[:]
    model.graph.node.append(onnx.helper.make_node("If", ["flag"], results, **branches))
    for output, name in zip(model.graph.output, results, strict=True):
        output.name = name
    (choice,) = check_rewrite(model, inputs).graph.node
    assert [[node.op_type for node in a.g.node].count("rope") for a in choice.attribute] == [1, 1]
    assert "control flow" in str(rk.onnx.explain(model))


REPEAT = """
    wide = Unsqueeze(x, third)
    expanded = Expand(wide, copies)
    repeated = Reshape(expanded, merged)
"""


@pytest.mark.parametrize(
    ("edit", "reader", "removed"),
    [
        (("", ""), "y = MatMul(left, repeated)", True),
        (
            ("", ""),
            "t = Transpose <perm = [0, 1, 3, 2]> (repeated) s = Mul(t, two) y = MatMul(left, s)",
            True,
        ),
        (("", ""), "t = Transpose <perm = [1, 0, 2, 3]> (repeated) y = MatMul(left, t)", False),
        (
            ("merged", "flat"),
            "t = Transpose <perm=[0, 2, 1]> (repeated) r = Reshape(t, merged) y = MatMul(left, r)",
            True,
        ),
        (("", ""), "y = MatMul(repeated, left)", False),
        (("", ""), "y = MatMul(one_head, repeated)", False),
        (("", ""), "p = MatMul(left, repeated) y = Add(p, repeated)", False),
        (
            (
                "x, third)\n    expanded = Expand(wide, copies",
                "x, one) expanded = Expand(wide, tiles",
            ),
            "y = MatMul(left, repeated)",
            False,
        ),
    ],
)
def test_repeated_heads(edit, reader, removed):
    inputs = {"x": floats(6, 2, 8, 8), "left": floats(6, 6, 8, 8), "one_head": floats(6, 1, 8, 8)}
    constants = {"copies": [1, 1, 3, 1, 1], "tiles": [1, 3, 1, 1, 1], "merged": [6, 6, 8, 8]}
    constants["flat"] = [36, 8, 8]
    model = build(REPEAT.replace(*edit) + reader, inputs, ["y"], CONSTANTS | constants)
    assert ("Expand" not in census(check_rewrite(model, inputs))) == removed


@pytest.mark.parametrize("target", ["cpu", "cuda", None])
@pytest.mark.parametrize(("width", "scores"), [(8, False), (4, False), (8, True)])
def test_attention_reads_grouped_heads_only_where_every_runtime_can(width, scores, target):
    inputs = {"q": floats(1, 6, 5, 8), "k": floats(1, 2, 5, 8), "v": floats(1, 2, 5, width)}
    nodes = "".join(
        f"{x}w = Unsqueeze({x}, third) {x}e = Expand({x}w, copies) {x}r = Reshape({x}e, merged) "
        for x in "kv"
    )
    nodes += ('y, "", "", scores' if scores else "y") + " = Attention(q, kr, vr)"
    constants = CONSTANTS | {"copies": [1, 1, 3, 1, 1], "merged": [1, 6, 5, -1]}
    model = build(nodes, inputs, ["y", "scores"][: 1 + scores], constants, opset=23)
    check_rewrite(model, inputs)
    removed = "Expand" not in census(rk.onnx.optimize(model, device=target))
    assert removed == (target == "cpu" or (width == 8 and not scores))
