"""The installed package as a new user meets it: the command, the docs and the libraries."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ropekit as rk
from ropekit import _cli

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGE = Path(rk._native.__file__).parent
LIBRARY = PACKAGE / f"libropekit.so.{rk.__version__.rpartition('.')[0]}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_examples_of_each_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, block.start(1))  # so tracebacks point at the page
        exec(compile(blank_lines + block[1], page, "exec"), namespace)


def test_info_describes_the_build():
    command = [sys.executable, "-m", "ropekit", "info"]
    output = subprocess.check_output(command, text=True)
    assert rk.__version__ in output
    assert rk.cpu_targets()[0] in output
    assert ("CPU only" in output) != rk.built_with_cuda()


def test_bench_checks_its_results(device, capsys):
    assert _cli.main(["bench", "--tokens", "3", "--width", "80", "--device", device]) == 0
    assert "Every result is right" in capsys.readouterr().out


def test_bench_checks_the_projection(device, capsys):
    shape = ["--hidden", "200", "--q-heads", "4", "--kv-heads", "1"]
    assert _cli.main(["bench", *shape, "--tokens", "3", "--device", device]) == 0
    assert "Every result is right" in capsys.readouterr().out


def test_bench_notices_a_wrong_result(monkeypatch, capsys):
    right = rk.rope_append
    monkeypatch.setattr(rk, "rope_append", lambda *arguments: right(*arguments, inverse=True))
    assert _cli.main(["bench", "--tokens", "1", "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "cause"),
    [(["bench", "--width", "7"], "must be even, got 7"), (["explain", "absent.onnx"], "absent")],
)
def test_a_failure_is_one_line(argv, cause, capsys):
    assert _cli.main(argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_libraries_export_their_api_alone():
    def exported(library):
        listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        return {line.split()[-1] for line in listing.splitlines()}

    headers = "".join(header.read_text() for header in PACKAGE.glob("include/ropekit/*.h"))
    assert exported(LIBRARY) == set(re.findall(r"RK_API [^(]*\b(rk_\w+)\(", headers))
    others = PACKAGE.rglob("*.so")
    assert set().union(*map(exported, others)) == {"PyInit__native", "RegisterCustomOps"}


def test_the_soname_has_the_minor_version():
    listing = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    assert re.findall(r"SONAME.*\[(.*)\]", listing) == [LIBRARY.name]


def test_the_library_needs_no_cuda_toolkit_and_no_openmp():
    listing = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    needed = re.findall(r"NEEDED.*\[(.*?)[.-]", listing)
    system = {"ld", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
    assert "libc" in needed
    assert set(needed) <= system
