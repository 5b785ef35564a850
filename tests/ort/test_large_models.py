"""The rewriter's work follows the model's depth, and `session` holds no weights of its own."""

import cProfile
import pstats
import re
import subprocess
import sys
import tempfile

import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import ropekit as rk
from tests.ort.layers import CONSTANTS, DYNAMIC, LAYER, OUTPUTS, layer, layer_inputs
from tests.ort.models import assert_close, build, census, floats
from tests.ort.weights import results


def stack(layers):
    """Each layer's q, k and v come from the rotated q before it."""
    start = LAYER.index("q_heads =")
    text, outputs = LAYER[:start] + "x_0 = Relu(q)", []
    body = "q = Relu(x) k = MatMul(x, narrow) v = MatMul(x, narrow) " + LAYER[start:]
    body += "r = Relu(q_rotated) t = Transpose <perm = [0, 2, 1, 3]> (r) NEXT = Reshape(t, join)"
    for i in range(layers):
        own = re.sub(r"\b([qkvxrt](_(?!weight)\w+)?|keys|values)\b", rf"\1_{i}", body)
        text += " " + own.replace("NEXT", f"x_{i + 1}")
        outputs += [f"keys_{i}", f"values_{i}"]
    constants = CONSTANTS | {"narrow": floats(64, 32), "join": [0, 0, 64]}
    return build(text, layer_inputs(), [*outputs, f"x_{layers}"], constants, 18, DYNAMIC)


def test_each_further_layer_takes_the_same_number_of_calls():
    calls = []
    for layers in (1, 4, 16, 28):  # the first fills the caches
        model = stack(layers)
        with cProfile.Profile() as profile:
            rewritten = rk.onnx.optimize(model)
        assert census(rewritten)["rope"] == layers
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[3] - calls[2] < 1.02 * (calls[2] - calls[1])


def test_a_table_behind_more_nodes_than_python_has_frames():
    depth = sys.getrecursionlimit()
    chain = "c0 = Cos(doubled) " + " ".join(f"c{i + 1} = Cos(c{i})" for i in range(depth))
    model = layer(("cos_3d = Cos(doubled)", f"{chain} cos_3d = Cos(c{depth})"))
    assert census(rk.onnx.optimize(model))["rope"] == 1


def heavy(path, columns=4096, **options):
    """Has large weights, one of which the rewriter must read: a table with equal halves."""
    extra = "projected = MatMul(q_rotated, matrix) small = MatMul(q_rotated, other)"
    edit = ("doubled = Concat <axis = -1> (angles, angles)", "doubled = Gather(table, rows)")
    constants = {"matrix": floats(16, columns), "other": floats(16, 300), "rows": [[5, 0, 299]]}
    constants["table"] = floats(300, 8)[:, [*range(8)] * 2]
    model = layer(edit, extra=extra, outputs=[*OUTPUTS, "projected", "small"], constants=constants)
    onnx.save(model, path, **options)
    return path


@pytest.mark.parametrize("columns", [4096, 70000])
@pytest.mark.parametrize("room", [True, False])
def test_weights_in_the_models_own_file(columns, room, tmp_path, monkeypatch):
    path = heavy(tmp_path / "model.onnx", columns)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if room else tmp_path / "absent"))
    assert rk.onnx.explain(path) == rk.onnx.explain(onnx.load(path))
    assert "rotation" in rk.onnx.explain(path).fused[0].what
    for model in (path, onnx.load(path)):
        session = rk.onnx.session(model)
        assert_close(results(session), results(path))
        session.set_providers(["CPUExecutionProvider"])  # opens the model again
        assert_close(results(session), results(path))
    assert list(tmp_path.iterdir()) == [path]


def test_weights_both_inside_and_outside(tmp_path):
    path = heavy(tmp_path / "model.onnx", 70000)
    model = onnx.load(path)
    (other,) = [tensor for tensor in model.graph.initializer if tensor.name == "other"]
    onnx.external_data_helper.set_external_data(other, "weights")
    model.graph.initializer.append(numpy_helper.from_array(floats(300, 16), "unused"))
    onnx.save(model, path)
    for options in (None, onnxruntime.SessionOptions()):
        assert_close(results(rk.onnx.session(path, options=options)), results(path))


@pytest.mark.parametrize("missing", [1, 9, 20000, 200000])
def test_a_file_that_ends_early(missing, tmp_path):
    path = heavy(tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(ValueError, match="truncated"):
        rk.onnx.session(path)


MEASURE = """
import sys, onnxruntime, ropekit.onnx
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = sys.argv[3]
session = {"stock": onnxruntime.InferenceSession, "ours": lambda path, options:
    ropekit.onnx.session(path, options=options)}[sys.argv[1]](sys.argv[2], options)
print(*(line.split()[1] for line in open("/proc/self/status") if line[:5] in ("VmHWM", "VmRSS")))
"""


def test_memory_is_stocks(tmp_path):
    path, opened = heavy(tmp_path / "model.onnx", 1_000_000), tmp_path / "opened.onnx"
    stock, ours = (
        subprocess.check_output([sys.executable, "-c", MEASURE, side, path, opened]).split()
        for side in ("stock", "ours")
    )
    assert census(onnx.load(opened))["rope"] == 1
    assert all(int(a) < 1.15 * int(b) for a, b in zip(ours, stock, strict=True))
