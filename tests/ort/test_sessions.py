"""`session` leaves the caller's options as they were, and opens what ONNX Runtime opens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ropekit as rk
from tests.ort.layers import CONSTANTS, NORM, OUTPUTS, layer, layer_inputs
from tests.ort.models import assert_close, build, census, check_rewrite, floats, open_session, run
from tests.ort.weights import results, store

FOLDER = "session.model_external_initializers_file_folder_path"
NEEDS_THE_LIBRARY = build("y = ropekit.is_nan(x)", {"x": floats(2)}, {"y": bool})


def stock(path, options=None):
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def test_options_lead_no_later_session_astray(tmp_path, monkeypatch):
    a, b, c = (store(tmp_path / name / "model.onnx") for name in "abc")
    options = onnxruntime.SessionOptions()
    first = rk.onnx.session(a, options=options)
    monkeypatch.chdir(c.parent)
    for later in (options, first.get_session_options(), rk.onnx.session(a).get_session_options()):
        assert_close(results(stock(b, later)), results(b))
        assert_close(results(rk.onnx.session(b, options=later)), results(b))
        in_memory = onnx.load(c, load_external_data=False)  # whose data is in the working folder
        assert_close(results(rk.onnx.session(in_memory, options=later)), results(c))
        rk.onnx.session(NEEDS_THE_LIBRARY, options=later)
    first.set_providers(["CPUExecutionProvider"])  # opens the model again
    assert_close(results(first), results(a))
    assert_close(results(stock(b, options)), results(b))


def test_nor_do_they_after_a_failure(tmp_path):
    a, b = (store(tmp_path / name / "model.onnx") for name in "ab")
    model = onnx.load(a, load_external_data=False)
    model.graph.node.append(helper.make_node("Unheard", ["q"], ["z"]))
    a.write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    with pytest.raises(Exception, match="Unheard"):
        rk.onnx.session(a, options=options)
    assert_close(results(stock(b, options)), results(b))


def test_threads_share_options(tmp_path):
    paths = [store(tmp_path / name / "model.onnx") for name in "abc"] * 3
    options = onnxruntime.SessionOptions()
    with ThreadPoolExecutor(3) as pool:
        sessions = list(pool.map(lambda path: rk.onnx.session(path, options=options), paths))
    for session, path in zip(sessions, paths, strict=True):
        assert_close(results(session), results(path))


def test_the_callers_own_folder_is_used_and_kept(tmp_path):
    path = store(tmp_path / "a/model.onnx")
    expected, moved = results(path), path.rename(tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(FOLDER, str(path.parent))
    for model in (moved, onnx.load(moved, load_external_data=False)):
        assert_close(results(rk.onnx.session(model, options=options)), expected)
        assert options.get_session_config_entry(FOLDER) == str(path.parent)


def test_weights_that_only_the_options_hold(tmp_path):
    path = store(tmp_path / "model.onnx")
    expected, options = results(path), onnxruntime.SessionOptions()
    data = np.fromfile(tmp_path / "weights", np.uint8)
    options.add_external_initializers_from_files_in_memory(["weights"], [data], [data.size])
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match="which is missing"):
        rk.onnx.session(path)
    with pytest.warns(RuntimeWarning, match="unfused: .* which is missing"):
        assert_close(results(rk.onnx.session(path, options=options)), expected)


def test_arguments_are_not_changed():
    model, settings = layer(), {}
    before = model.SerializeToString()
    for call in (rk.onnx.optimize, rk.onnx.explain):
        call(model)
    rk.onnx.session(model, provider_options=settings)
    assert (model.SerializeToString(), settings) == (before, {})
    plain = build("y = Relu(x)", {"x": floats(2)}, ["y"])
    assert rk.onnx.optimize(plain) == plain
    assert rk.onnx.optimize(plain) is not plain


def sparse_weight(model):
    (index,) = [i for i, t in enumerate(model.graph.initializer) if t.name == "q_weight"]
    del model.graph.initializer[index]
    parts = numpy_helper.from_array(floats(2), "q_weight"), numpy_helper.from_array(np.arange(2))
    return helper.make_sparse_tensor(*parts, [16])


def sparse_initializer(model):
    model.graph.sparse_initializer.append(sparse_weight(model))


def sparse_constant(model):
    node = helper.make_node("Constant", [], ["q_weight"], sparse_value=sparse_weight(model))
    model.graph.node.insert(0, node)


def a_map(model):
    node = helper.make_node("ZipMap", ["k_weight"], ["z"], domain="ai.onnx.ml")
    node.attribute.append(helper.make_attribute("classlabels_int64s", range(16)))
    model.graph.node.append(node)
    entry = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, None))
    model.graph.value_info.append(
        helper.make_value_info("z", helper.make_sequence_type_proto(entry))
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))


def training(model):
    model.training_info.add().algorithm.name = "step"


def no_standard_opset(model):
    model.opset_import[0].CopyFrom(helper.make_opsetid("com.microsoft", 1))


def two_standard_opsets(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx", 19))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (sparse_initializer, "sparse"),
        (sparse_constant, "sparse"),
        (a_map, "maps"),
        (training, "training"),
        (no_standard_opset, "no opset"),
        (two_standard_opsets, "several opsets"),
    ],
)
def test_what_the_rewriter_cannot_hold_is_left_whole(change, reason):
    model, inputs = layer(), layer_inputs()
    change(model)
    assert check_rewrite(model, inputs) == model
    assert_close(run(rk.onnx.session(model), inputs), run(open_session(model), inputs))
    (finding,) = rk.onnx.explain(model).left
    assert reason in finding.detail


def test_an_opset_whose_meaning_is_unknown_is_left():
    model = layer(opset=onnx.defs.onnx_opset_version() + 1)
    assert rk.onnx.optimize(model) == model


def test_a_name_that_a_loop_hides():
    nodes = """
        outer = Identity(x)
        y = Loop(count, "", x) <body = step (int64 i, bool go, float[2, 16] x)
            => (bool on, float[2, 16] next) { on = Identity(go) next = Add(x, outer) }>
        q_heads = Relu(y)
    """
    inputs, constants = {"x": floats(2, 16)}, CONSTANTS | {"count": 3}
    check_rewrite(build(nodes + NORM.format(x="q"), inputs, ["y", "q_normed"], constants), inputs)


def long_name(model):
    model.opset_import[0].domain = "ai.onnx"


def unsorted(model):
    model.graph.node.reverse()


def repeated_initializer(model):
    model.graph.initializer.append(numpy_helper.from_array(floats(16), "q_weight"))


def plain_outputs(model):
    model.graph.output.append(model.graph.input[0])
    model.graph.output.append(helper.make_tensor_value_info("epsilon", 1, []))


def constant_nodes(model):
    while model.graph.initializer:
        tensor = model.graph.initializer.pop()
        name, tensor.name = tensor.name, ""
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))


def deprecated_operator(model):
    node = helper.make_node("GroupNormalization", ["past_k", "g", "g"], ["z"], num_groups=2)
    model.graph.node.append(node)
    model.graph.initializer.append(numpy_helper.from_array(floats(2), "g"))


def contrib_without_import(model):
    model.graph.node.append(helper.make_node("Gelu", ["q"], ["z"], domain="com.microsoft"))


@pytest.mark.parametrize(
    "change",
    [long_name, unsorted, repeated_initializer, plain_outputs, deprecated_operator,
     contrib_without_import, constant_nodes],
)  # fmt: skip
def test_what_stock_tolerates_is_fused(change):
    model = layer()
    change(model)
    before = model.SerializeToString()
    assert census(check_rewrite(model, layer_inputs()))["rope"] == 1
    assert model.SerializeToString() == before


def test_what_describes_the_model_is_kept():
    model = layer(outputs=OUTPUTS)
    helper.set_model_props(model, {"licence": "mine"})
    model.doc_string, model.domain, model.model_version = "about", "org", 7
    model.producer_name, model.graph.doc_string = "me", "a layer"
    rewritten = rk.onnx.optimize(model)
    for field in ("metadata_props", "doc_string", "domain", "model_version", "producer_name"):
        assert getattr(rewritten, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(rewritten.graph, field) == getattr(model.graph, field)
