"""The command line, external data, and files that are broken."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ropekit as rk
from ropekit._cli import main
from tests.ort.layers import OUTPUTS, layer, layer_inputs
from tests.ort.models import assert_close, census, floats, open_session, run
from tests.ort.weights import contents, results, store


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in/model.onnx")


def failure(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_commands(source, tmp_path, capsys):
    inputs, before = layer_inputs(), contents(source.parent)
    expected = run(open_session(source, library=False), inputs)
    assert_close(rk.onnx.session(source).run(None, inputs), expected)
    assert_close(run(open_session(rk.onnx.optimize(source)), inputs), expected)

    assert main(["explain", str(source)]) == 0
    explained = capsys.readouterr().out
    assert "1 x q and k (norm, decomposed rotation, Reshape, Transpose, cache Concat)" in explained
    assert "CUDA graph: yes" in explained
    assert main(["optimize", str(source), str(tmp_path / "out.onnx")]) == 0
    assert capsys.readouterr().out.startswith(explained)
    assert contents(source.parent) == before
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.onnx", "out.onnx.data"}

    (source.parent / "weights").unlink()
    assert census(onnx.load(tmp_path / "out.onnx"))["rope"] == 1
    assert_close(run(open_session(tmp_path / "out.onnx"), inputs), expected)


def link(path, target):
    """Moves a file, and leaves a relative symlink to it."""
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def locate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(location)
    path.write_bytes(model.SerializeToString())


def hub_cache(model, data, root):
    link(model, root / "blobs/1")
    link(data, root / "blobs/2")


# Changes to (model, data, a folder above them), and whether ONNX Runtime opens the result.
LAYOUTS = {
    "hub cache": (hub_cache, True),
    "linked model": (lambda model, data, root: link(model, root / "blobs/1"), True),
    "link within": (lambda model, data, root: link(data, data.parent / "sub/2"), True),
    "linked folder": (lambda model, data, root: link(model.parent, root / "blobs/all"), True),
    "hard link": (lambda model, data, root: os.link(data, root / "twin"), True),
    "out and back": (lambda model, data, root: locate(model, "../main/weights"), True),
    "linked data": (lambda model, data, root: link(data, root / "blobs/2"), False),
    "two stores": (lambda m, data, root: (link(m, root / "a/1"), link(data, root / "b/2")), False),
    "above": (lambda m, data, root: (data.rename(root / "w"), locate(m, "../../w")), False),
    "absolute": (lambda model, data, root: locate(model, data), False),
}


@pytest.mark.parametrize(("arrange", "opens"), LAYOUTS.values(), ids=LAYOUTS)
def test_external_data_is_found_exactly_where_stock_finds_it(arrange, opens, tmp_path):
    path, out = store(tmp_path / "snapshots/main/model.onnx"), tmp_path / "out.onnx"
    arrange(path, path.with_name("weights"), tmp_path)
    if not opens:
        with pytest.raises(Exception, match=r"escapes|Absolute"):
            results(path)
        for call in (rk.onnx.session, rk.onnx.optimize, rk.onnx.explain):
            with pytest.raises(ValueError, match="outside its folder"):
                call(path)
        return
    assert census(rk.onnx.optimize(path, output=out))["rope"] == 1
    for model in (rk.onnx.session(path), open_session(rk.onnx.optimize(path)), out):
        assert_close(results(model), results(path))


def test_constants_are_read_from_a_hub_cache_without_keeping_it_open(tmp_path):
    path = store(tmp_path / "snapshots/main/model.onnx", threshold=0)
    expected = results(open_session(onnx.load(path)))
    hub_cache(path, path.with_name("weights"), tmp_path)
    rewritten = rk.onnx.optimize(path)
    assert "blobs" not in Path("/proc/self/maps").read_text()
    assert census(rewritten)["rope"] == 1
    assert_close(results(open_session(rewritten)), expected)


def test_external_attributes(tmp_path):
    model = layer(extra="projected = MatMul(q_rotated, matrix)", outputs=[*OUTPUTS, "projected"])
    matrix = onnx.numpy_helper.from_array(floats(16, 100), "matrix")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["matrix"], value=matrix))
    path, out = tmp_path / "model.onnx", tmp_path / "out/fused.onnx"
    onnx.save(model, path, save_as_external_data=True, convert_attribute=True)
    out.parent.mkdir()
    rk.onnx.optimize(path, output=out)
    for rewritten in (rk.onnx.session(path), open_session(rk.onnx.optimize(path)), out):
        assert_close(results(rewritten), results(path))


def test_the_input_is_never_the_output(source, tmp_path, capsys):
    (tmp_path / "link.onnx").symlink_to(source)
    (tmp_path / "other.onnx.data").symlink_to(source.parent / "weights")
    before = contents(tmp_path)
    for output in (
        source,
        source.parent / "weights",
        tmp_path / "link.onnx",
        tmp_path / "other.onnx",
    ):
        assert "must not be one of the input's files" in failure(capsys, "optimize", source, output)
    assert "must be a file" in failure(capsys, "optimize", source, source.parent)
    assert "does not exist" in failure(capsys, "optimize", source, tmp_path / "no/out.onnx")
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_old_output(source, tmp_path, capsys, monkeypatch):
    def disk_full(path, data):
        path.write_text("partial")
        raise OSError("No space left on device")

    (tmp_path / "out.onnx").write_text("old")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    assert "No space left" in failure(capsys, "optimize", source, tmp_path / "out.onnx")
    assert contents(tmp_path) == before


def test_every_truncation_gets_one_line(tmp_path, capsys):
    whole, path = layer().SerializeToString(), tmp_path / "cut.onnx"
    for length in [*range(0, len(whole), 97), *range(len(whole) - 8, len(whole))]:
        path.write_bytes(whole[:length])
        assert "truncated" in failure(capsys, "explain", path)


def test_other_broken_files_get_one_line(source, tmp_path, capsys):
    path = tmp_path / "bad.onnx"
    assert "No such file" in failure(capsys, "explain", path)
    path.write_text('{"architectures": ["LlamaForCausalLM"]}')
    assert "not an ONNX model" in failure(capsys, "explain", path)
    for edit, cause in [
        (("Neg(q_upper)", "Neg(nowhere)"), "nothing produces the value 'nowhere'"),
        (("Neg(q_upper)", "Neg(q_rotated)"), "cycle"),
        (("Mul(q_major, cos)", "Mul(q_major)"), "input size 1"),
        (("<axis = -2> ", ""), "axis"),
        (("k_lower = ", "q_lower = Relu(q) k_lower = "), "q_lower"),
    ]:
        onnx.save(layer(edit), path)
        assert cause in failure(capsys, "optimize", path, tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()

    os.truncate(source.parent / "weights", 100)
    assert "weights is truncated" in failure(capsys, "explain", source)
    (source.parent / "weights").unlink()
    assert "which is missing" in failure(capsys, "explain", source)


def test_damaged_bytes_give_a_model_or_a_value_error(tmp_path):
    whole, rng = layer().SerializeToString(), np.random.default_rng(0)
    path, refused = tmp_path / "damaged.onnx", 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            rk.onnx.optimize(path)
        except ValueError as error:
            refused += 1
            assert "\n" not in str(error)  # noqa: PT017
    assert refused > 50


def test_weights_past_2_gb_are_not_loaded(tmp_path):
    rows = 33 << 20  # just past 2 GiB, in a file with a hole
    model = layer(extra="looked_up = Gather(table, last)", outputs=[*OUTPUTS, "looked_up"])
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 16], data_location=1)
    table.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("wb") as file:
        file.seek((rows - 1) * 64)
        file.write(np.arange(16, dtype=np.float32).tobytes())

    script = (
        "import pathlib, sys, ropekit.onnx;"
        "ropekit.onnx.optimize(sys.argv[1]);"
        "ropekit.onnx.optimize(sys.argv[1], output=sys.argv[2]);"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx", tmp_path / "out.onnx"]
    try:
        assert int(subprocess.check_output(command)) < 1 << 20  # KiB
        for session in (
            open_session(tmp_path / "out.onnx"),
            rk.onnx.session(tmp_path / "model.onnx"),
        ):
            assert session.run(["looked_up"], layer_inputs())[0].tolist() == [list(range(16))]
    finally:
        (tmp_path / "out.onnx.data").unlink(missing_ok=True)
