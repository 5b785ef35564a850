"""Writing a model changes nothing but the output that was asked for."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import ropekit as rk
from tests.ort.layers import layer
from tests.ort.models import assert_close, census
from tests.ort.weights import contents, results, store


@pytest.fixture
def models(tmp_path):
    return [store(tmp_path / name / "model.onnx") for name in "ab"]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/fused.onnx"


def refused(model, out, message):
    before = contents(out.parent.parent)
    with pytest.raises((ValueError, OSError), match=message):
        rk.onnx.optimize(model, output=out)
    assert contents(out.parent.parent) == before


@pytest.mark.parametrize("target", ["real.onnx", "../real.onnx"])
def test_a_symlink_stays_and_both_names_open(target, models, out):
    out.symlink_to(target)
    for model in models:  # first it dangles, and then it names an earlier output
        rk.onnx.optimize(model, output=out)
        assert os.readlink(out) == target
        for name in (out, out.resolve()):
            assert_close(results(name), results(model))


def test_what_is_no_file_is_refused(out):
    os.mkfifo(out)
    refused(layer(), out, "must be a file")
    assert out.is_fifo()
    link = out.with_name("link.onnx")
    link.symlink_to(out)
    refused(layer(), link, "must be a file")
    out.unlink()
    out.symlink_to(out)
    refused(layer(), out, "symbolic links")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_permissions_stay_and_cover_the_weights(mode, models, out):
    out.write_text("old")
    out.chmod(mode)
    owner = (12, 34) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(out, *owner)
    os.utime(out, (0, 0))
    rk.onnx.optimize(models[0], output=out)
    for new in (file.stat() for file in out.parent.iterdir()):
        assert (stat.S_IMODE(new.st_mode), new.st_uid, new.st_gid) == (mode, *owner)
        assert new.st_mtime > 0


def test_a_new_file_follows_the_umask(out):
    before = os.umask(0o027)
    try:
        rk.onnx.optimize(layer(), output=out)
    finally:
        os.umask(before)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_refused(out):
    out.touch(0o444)
    refused(layer(), out, "read-only")


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link], ids=lambda f: f.__name__)
def test_the_weights_of_another_model_are_not_overwritten(keep, models, out):
    rk.onnx.optimize(models[0], output=out)
    keep(out, out.with_name("backup"))
    refused(models[1], out, "fused.onnx.data .* choose another output")
    rk.onnx.optimize(layer(), output=out)  # which needs no such file
    assert_close(results(out.with_name("backup")), results(models[0]))
    refused(models[1], out, "does not belong to the output")


def test_nor_is_any_other_file_of_that_name(models, out):
    data = out.with_name("fused.onnx.data")
    data.write_text("notes")
    refused(models[0], out, "does not belong to the output")
    data.unlink()
    data.symlink_to("nowhere")
    refused(models[0], out, "does not belong to the output")


def test_a_failure_at_the_last_step_leaves_the_old_pair(models, out, monkeypatch):
    def replace(path, target):
        if target == out:
            raise OSError("busy")
        return os.replace(path, target)

    rk.onnx.optimize(models[0], output=out)
    monkeypatch.setattr(Path, "replace", replace)
    refused(models[1], out, "busy")


def test_from_a_thread_and_without_unnamed_files(models, out, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # all that an old kernel sees of it
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rk.onnx.optimize, models[0], output=out).result()
    assert_close(results(out), results(models[0]))


def test_small_weights_need_no_second_file(out, tmp_path):
    onnx.save(layer(), tmp_path / "small.onnx", save_as_external_data=True, size_threshold=90)
    rk.onnx.optimize(tmp_path / "small.onnx", output=out)
    assert list(out.parent.iterdir()) == [out]


def test_tied_weights_are_written_once(models, out):
    model = onnx.load(models[0], load_external_data=False)
    (matrix,) = [tensor for tensor in model.graph.initializer if tensor.name == "matrix"]
    model.graph.initializer.append(matrix)
    matrix.name = "twin"
    models[0].write_bytes(model.SerializeToString())
    assert census(rk.onnx.optimize(models[0], output=out))["rope"] == 1
    assert out.with_name("fused.onnx.data").stat().st_size == 16 * 100 * 4


SIGNALLED = """
import os, signal, sys, onnx_ir, ropekit.onnx
copy = onnx_ir.ExternalTensor.tofile
def tofile(tensor, file):
    copy(tensor, file)
    file.flush()
    os.kill(os.getpid(), int(sys.argv[1]))
onnx_ir.ExternalTensor.tofile = tofile
signal.signal(signal.SIGHUP, signal.SIG_DFL)
ropekit.onnx.optimize(sys.argv[2], output=sys.argv[3])
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_no_partial_weights(name, models, out):
    number = getattr(signal, name)
    if name == "SIGKILL":
        try:
            os.close(os.open(out.parent, os.O_TMPFILE | os.O_WRONLY))
        except OSError:
            pytest.skip("this file system has no unnamed files")
    rk.onnx.optimize(models[0], output=out)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    before = contents(out.parent)
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), models[1], out]
    assert subprocess.run(command).returncode == -number
    for empty in out.parent.glob(".ropekit-*") if name == "SIGKILL" else ():
        empty.rmdir()
    assert contents(out.parent) == before
