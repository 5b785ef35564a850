"""onnxruntime-genai's generator, set up as docs/onnxruntime.md says."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ropekit as rk
from testing import onnx_decoders as decoders
from tests.ort.models import assert_close

pytest.importorskip("onnxruntime_genai")

# In a process of its own, where nothing else has loaded ropekit.
GENERATE = """
import json, sys, onnxruntime_genai as og
model = og.Model(sys.argv[1])
settings = og.GeneratorParams(model)
settings.set_search_options(max_length=12, min_length=12, do_sample=False)
generator = og.Generator(model, settings)
generator.append_tokens([5, 9, 120, 33])
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps([generator.get_sequence(0).tolist(), generator.get_output("logits").tolist()]))
"""


def generate(folder):
    command = [sys.executable, "-c", GENERATE, folder]
    return json.loads(subprocess.check_output(command, cwd=folder))


def configure(folder, **options):
    file = folder / "genai_config.json"
    config = json.loads(file.read_text())
    config["model"]["decoder"]["filename"] = "fused.onnx"
    config["model"]["decoder"]["session_options"].update(options)
    file.write_text(json.dumps(config))


def test_the_generator_runs_ropekits_kernels(tmp_path):
    path = decoders.build_with_genai(decoders.random_decoder("qwen3"), tmp_path, "fp32", "cpu")
    tokens, logits = generate(tmp_path)
    rk.onnx.optimize(path, "all", device="cpu", output=tmp_path / "fused.onnx")
    library = Path(rk.onnx.library_path())
    for file in library.parent.glob("libropekit*"):
        shutil.copy(file, tmp_path)
    configure(tmp_path, custom_ops_library=library.name, enable_profiling="trace")
    fused_tokens, fused_logits = generate(tmp_path)
    assert fused_tokens == tokens
    assert_close([np.float32(fused_logits)], [np.float32(logits)])
    (trace,) = tmp_path.glob("trace*.json")
    ran = {event.get("args", {}).get("op_name") for event in json.loads(trace.read_text())}
    assert "skip_simplified_layer_normalization" in ran
