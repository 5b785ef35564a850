"""The append to a static cache, in each exporter's spelling."""

import numpy as np
import onnxruntime
import pytest

import ropekit as rk
from tests.ort.layers import CONSTANTS, DYNAMIC, LAYER, OUTPUTS, layer_inputs
from tests.ort.models import assert_close, build, census, check_rewrite, floats, open_session, run

FORMS = {
    "TensorScatter": "$ = TensorScatter(past_#, @, starts)",
    "from the start": "$ = TensorScatter(past_#, @)",
    "ScatterND": """
        #_index = Unsqueeze(places, last)
        #_cache = Transpose <perm = [2, 0, 1, 3]> (past_#)
        #_new = Transpose <perm = [2, 0, 1, 3]> (@)
        #_written = ScatterND(#_cache, #_index, #_new)
        $ = Transpose <perm = [1, 2, 0, 3]> (#_written)
    """,
    "coordinates": """
        #_all = Shape(past_#) #_batch = Gather(#_all, start) #_rows = Range(start, #_batch, step)
        #_sizes = Shape(@) #_grid = Shape <end = 3> (@) #_column = Reshape(#_rows, column)
        #_b = Expand(#_column, #_grid) #_n = Expand(heads, #_grid) #_s = Expand(places, #_grid)
        #_b1 = Unsqueeze(#_b, last) #_n1 = Unsqueeze(#_n, last) #_s1 = Unsqueeze(#_s, last)
        #_index = Concat <axis = -1> (#_b1, #_n1, #_s1) #_new = Reshape(@, #_sizes)
        $ = ScatterND(past_#, #_index, #_new)
    """,
    "ScatterElements": """
        #_index = Unsqueeze(places, others) #_sizes = Shape(@) #_spread = Expand(#_index, #_sizes)
        $ = ScatterElements <axis = 2> (past_#, #_spread, @)
    """,
}
CAPACITY = 9
INDICES = {"others": [0, 1, 3], "start": 0, "step": 1, "column": [-1, 1, 1], "heads": [[0], [1]]}


def step(batch=2, places=(4, 0, -1), starts=(6, 1)):
    indices = {"places": np.array(places, np.int64), "starts": np.array(starts[:batch])}
    return layer_inputs(batch, len(places), CAPACITY) | indices


def static_layer(form, *edits):
    text = LAYER[: LAYER.index("keys =")]
    for x, new, result in (("k", "k_rotated", "keys"), ("v", "v_major", "values")):
        text += f" {FORMS[form]} ".replace("#", x).replace("@", new).replace("$", result)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    dynamic = DYNAMIC | {"places": {0: "tokens"}, "starts": {0: "batch"}}
    return build(text, step(), OUTPUTS, CONSTANTS | INDICES, 24, dynamic)


def scatters(model):
    return sum(count for name, count in census(model).items() if "Scatter" in name)


@pytest.mark.parametrize("inputs", [step(), step(1, [8]), step(2, [2, 3])])
@pytest.mark.parametrize("form", FORMS)
def test_the_append_joins_the_rotation(form, inputs, device):
    rewritten = check_rewrite(static_layer(form), inputs, device)
    assert (census(rewritten)["rope"], scatters(rewritten)) == (1, 0)
    assert not census(rewritten).keys() & {"Transpose", "Expand"}
    assert not rk.onnx.explain(static_layer(form), device=device).left


def test_q_of_another_batch_than_the_cache(device):
    inputs = step() | {"q": floats(1, 3, 64), "angles": floats(1, 3, 8)}
    assert scatters(check_rewrite(static_layer("ScatterND"), inputs, device)) == 0


@pytest.mark.parametrize("form", FORMS)
def test_one_buffer_for_past_and_present(form):
    model, inputs = static_layer(form), step()
    expected = run(open_session(model), inputs)
    session = rk.onnx.session(model)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in inputs.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("q_rotated")
    binding.bind_ortvalue_output("keys", values["past_k"])
    binding.bind_ortvalue_output("values", values["past_v"])
    session.run_with_iobinding(binding)
    assert_close([inputs["past_k"], inputs["past_v"]], expected[1:])


@pytest.mark.parametrize(
    ("form", "inputs"),
    [
        ("TensorScatter", step(1, [0], [-1])),
        ("TensorScatter", step(starts=[0, CAPACITY - 2])),
        ("ScatterND", step(1) | {"places": np.array([4, 0])}),
        *((f, step(1, [p])) for f in list(FORMS)[2:] for p in (9, -10, -11)),
    ],
)
def test_an_index_that_stock_refuses_is_refused(form, inputs):
    model = static_layer(form)
    rewritten = rk.onnx.optimize(model)
    for session in (model, True), (rewritten, True), (rewritten, False):
        with pytest.raises(Exception, match=r"(?i)ind|slot|expand"):
            run(open_session(session[0], library=session[1]), inputs)


@pytest.mark.parametrize(
    ("form", "edit", "reason"),
    [
        ("TensorScatter", ("TensorScatter(", 'TensorScatter <mode = "circular"> ('), "circular"),
        ("TensorScatter", ("v_major, starts)", "v_major)"), "at one index"),
        ("ScatterND", ("ScatterND(", 'ScatterND <reduction = "add"> ('), "reduction"),
        ("ScatterElements", ("<axis = 2>", '<axis = 2, reduction = "add">'), "reduction"),
        ("coordinates", ("k_n = Expand(heads", "h = Sub(step, heads) k_n = Expand(h"), "one place"),
        (
            "ScatterND",
            ("v_index = Unsqueeze(places", "p = Sub(places, one) v_index = Unsqueeze(p"),
            "at one index",
        ),
    ],
)
def test_near_misses(form, edit, reason):
    model = static_layer(form, edit)
    assert scatters(check_rewrite(model, step(places=[4, 1, 2]))) == 2
    assert reason in str(rk.onnx.explain(model))
