"""How the build finds or fetches its headers. No test here reaches the network."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

CMAKE = Path(__file__).parent.parent / "cmake"
HEADERS = ("hwy/base.h", "dlpack/dlpack.h", "onnxruntime/onnxruntime_c_api.h")
RECENT = ("#define HWY_MINOR 3", "struct DLPackExchangeAPIHeader;", "#define ORT_API_VERSION 24")
OLD = ("#define HWY_MINOR 2", "#error old", "#define ORT_API_VERSION 20")
TITLES = ("Highway 1.3+", "DLPack 1.3+", "ONNX Runtime 1.24+")
PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES ${{LANGUAGES}})
foreach(place CMAKE_SYSTEM SYSTEM_ENVIRONMENT CMAKE_ENVIRONMENT)
  set(CMAKE_FIND_USE_${{place}}_PATH OFF)
endforeach()
include("{CMAKE}/Headers.cmake")
file(WRITE found "${{RK_HIGHWAY_INCLUDE}};${{RK_DLPACK_INCLUDE}};${{RK_ONNXRUNTIME_INCLUDE}}")
if(CMAKE_CXX_COMPILER)
  file(WRITE probe.cc "#include <dlpack/dlpack.h>")
  add_library(probe OBJECT probe.cc)
  target_include_directories(probe SYSTEM PRIVATE ${{RK_HIGHWAY_INCLUDE}} ${{RK_DLPACK_INCLUDE}})
endif()
"""
# Stands in for py-rattler. Like it, it does not survive the interpreter's shutdown.
RATTLER = f"""
import atexit, os, runpy, sys, types
atexit.register(os.abort)
sys.modules["rattler.package_streaming"] = sys.modules[__name__]
Channel = lambda name: types.SimpleNamespace(base_url="")
Client = types.SimpleNamespace(default_client=lambda timeout: None)

async def download_and_extract(client, url, folder):
    for header, line in zip({HEADERS}, {RECENT}):
        (folder / "include" / header).parent.mkdir(parents=True)
        (folder / "include" / header).write_text(line)
    packages = runpy.run_path("{CMAKE}/fetch_headers.py")["PACKAGES"].values()
    (digest,) = [digest for package, digest in packages if package in url]
    return bytes.fromhex(os.environ.get("DIGEST", digest)), b""
"""

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def install(prefix, lines):
    for header, line in zip(HEADERS, lines, strict=True):
        (prefix / "include" / header).parent.mkdir(parents=True, exist_ok=True)
        (prefix / "include" / header).write_text(line + "\n")
    return prefix


def with_old(index):
    return [*RECENT[:index], OLD[index], *RECENT[index + 1 :]]


def configure(folder, *prefixes, languages="NONE", rattler=RATTLER, **environment):
    (folder / "CMakeLists.txt").write_text(PROJECT)
    if rattler:
        (folder / "rattler.py").write_text(rattler)
    command = ["cmake", "-S", folder, "-B", folder / "build", f"-DLANGUAGES={languages}"]
    command += [f"-DPython_EXECUTABLE={sys.executable}"]
    command += [f"-DCMAKE_PREFIX_PATH={';'.join(map(str, prefixes))}"]
    environment = os.environ | {"PYTHONPATH": str(folder)} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def origins(folder):
    """The subfolder in which each header was found."""
    return [Path(p).relative_to(folder).parts[0] for p in (folder / "found").read_text().split(";")]


def advice(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("   ")]
    return line


@pytest.mark.parametrize("index", range(3), ids=TITLES)
def test_only_an_old_header_is_skipped(index, tmp_path):
    first, second = install(tmp_path / "a", RECENT), install(tmp_path / "b", RECENT)
    assert configure(tmp_path, first).returncode == 0
    assert origins(tmp_path) == ["a"] * 3
    install(first, with_old(index))  # and the build folder remembers it
    assert configure(tmp_path, first, second).returncode == 0
    assert origins(tmp_path) == ["b" if i == index else "a" for i in range(3)]
    shutil.rmtree(second)
    assert configure(tmp_path, first).returncode == 0
    assert origins(tmp_path) == ["build" if i == index else "a" for i in range(3)]


def test_a_skipped_header_is_not_compiled_with_its_neighbours(tmp_path):
    assert (
        configure(tmp_path, install(tmp_path / "a", with_old(1)), languages="CXX").returncode == 0
    )
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)


@pytest.mark.parametrize(("environment", "status"), [({}, 0), ({"DIGEST": "00"}, 1)])
def test_the_fetch_skips_the_shutdown_and_keeps_only_checked_files(environment, status, tmp_path):
    (tmp_path / "rattler.py").write_text(RATTLER)
    command = [sys.executable, CMAKE / "fetch_headers.py", tmp_path / "to/include", "hwy"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)} | environment
    assert subprocess.run(command, env=environment).returncode == status
    files = [path.name for path in (tmp_path / "to").rglob("*") if path.is_file()]
    assert files == ([] if status else ["base.h"])


def test_without_a_network_one_line_names_the_headers(tmp_path):
    pytest.importorskip("rattler")
    with socket.socket() as deaf:  # bound and not listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        environment = {"HTTPS_PROXY": proxy, "https_proxy": proxy, "NO_PROXY": "", "no_proxy": ""}
        line = advice(configure(tmp_path, rattler=None, **environment))
    assert f"Install the headers of {', '.join(TITLES)}," in line


def test_without_rattler_one_line_names_the_old_header(tmp_path):
    prefix = install(tmp_path / "a", with_old(2))
    line = advice(configure(tmp_path, prefix, rattler="raise ImportError('no rattler')"))
    assert "Install the headers of ONNX Runtime 1.24+," in line
    assert line.endswith("no rattler")
