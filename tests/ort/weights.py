"""A stored layer whose weights are in a second file."""

from pathlib import Path

import onnx

from tests.ort.layers import OUTPUTS, layer, layer_inputs
from tests.ort.models import floats, open_session, run

INPUTS = layer_inputs()


def store(path, threshold=90):
    """Each call draws other weights."""
    model = layer(
        extra="projected = MatMul(q_rotated, matrix)",
        outputs=[*OUTPUTS, "projected"],
        constants={"matrix": floats(16, 100)},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=threshold)
    return path


def results(model):
    """Of a session, or of a path in stock ONNX Runtime."""
    return run(open_session(model, library=False) if isinstance(model, Path) else model, INPUTS)


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
