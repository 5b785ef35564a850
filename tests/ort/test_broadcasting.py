"""ONNX Runtime does not hold axes of one name to one size, so neither may a fused model."""

import itertools

import numpy as np
import onnxruntime
import pytest

import ropekit as rk
from tests.ort.layers import CONSTANTS, DYNAMIC, LAYER, NORM, OUTPUTS, layer, layer_inputs
from tests.ort.models import assert_close, build, census, floats, open_session, run

TOKENS = {0: "batch", 1: "tokens"}
SIZES = [(2, 3), (1, 3), (2, 1), (1, 1)]


def agree(model, cases, device, operator):
    """On each of `cases` that stock runs. Returns how many those are."""
    rewritten = rk.onnx.optimize(model, device=device)
    assert census(rewritten)[operator] == 1
    # Reusing buffers by the names of their sizes, as it does by default, stock runs fewer cases.
    for reuse in (True, False):
        options = [onnxruntime.SessionOptions() for _ in range(2)]
        for one in options:
            one.enable_mem_reuse = reuse
        stock, bodies = (open_session(m, "cpu", False, options[0]) for m in (model, rewritten))
        kernels, count = open_session(rewritten, device, options=options[1]), 0
        for inputs in cases:
            try:
                expected = run(stock, inputs)
            except Exception:
                continue
            count += 1
            assert_close(run(kernels, inputs), expected)
            assert_close(run(bodies, inputs), expected)
    return count


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_terms_of_a_residual_add(dtype, device):
    pairs = [*itertools.product(SIZES, SIZES), ((0, 3), (1, 3)), ((2, 1), (2, 0))]
    cases = [{"x": floats(*a, 16, dtype=dtype), "r": floats(*b, 16, dtype=dtype)} for a, b in pairs]
    constants = {name: CONSTANTS[name].astype(dtype) for name in ("two", "epsilon", "q_weight")}
    nodes = "q_heads = Add(x, r)" + NORM.format(x="q")
    dynamic = dict.fromkeys("xr", TOKENS)
    model = build(nodes, cases[0], ["q_normed", "q_heads"], CONSTANTS | constants, dynamic=dynamic)
    assert agree(model, cases, device, "rms_norm") == len(cases)
    with pytest.raises(Exception, match=r"broadcast, got \[2, 3, 16\] and \[2, 2, 16\]"):
        run(rk.onnx.session(model, device), cases[0] | {"r": floats(2, 2, 16, dtype=dtype)})


def test_a_weight_whose_width_is_only_a_name(device):
    cases = [{"q_heads": floats(2, a), "w": floats(b)} for a, b in [(8, 8), (8, 1)]]
    nodes = NORM.format(x="q").replace("q_weight", "w")
    dynamic = {"q_heads": {1: "width"}, "w": {0: "width"}}
    model = build(nodes, cases[0], ["q_normed"], CONSTANTS, dynamic=dynamic)
    assert agree(model, cases, device, "rms_norm") == len(cases)


@pytest.mark.parametrize("shape_of", ["q", "k_by_sin"])
def test_heads_and_tables(shape_of, device):
    nodes = LAYER[: LAYER.index("v_heads")] + f"shape = Shape({shape_of})"
    nodes = nodes.replace("sin_3d = Sin(doubled)", "d = Concat <axis = -1> (a, a) sin_3d = Sin(d)")
    widths = {"q": 64, "k": 32, "angles": 8, "a": 8}
    cases = [
        {name: floats(*size, widths[name]) for name, size in zip(widths, sizes, strict=True)}
        for sizes in itertools.product(SIZES, repeat=4)
    ]
    outputs = {"q_rotated": np.float32, "k_rotated": np.float32, "shape": np.int64}
    model = build(nodes, cases[0], outputs, CONSTANTS, dynamic=dict.fromkeys(widths, TOKENS))
    assert agree(model, cases, device, "rope") == len(cases)


def test_q_k_and_v_of_different_sizes(device):
    inputs = layer_inputs() | {"angles": floats(1, 1, 8)}
    changes = [
        {"q": floats(5, 7, 64)},
        {"v": floats(2, 4, 32)},
        {"v": floats(1, 1, 32), "past_v": floats(1, 2, 3, 16)},
        {"k": floats(1, 1, 32), "angles": floats(2, 3, 8)},
        {"past_k": floats(1, 2, 0, 16), "past_v": floats(0, 2, 0, 16)},  # Concat skips these
    ]
    assert agree(layer(), [inputs | change for change in changes], device, "rope") == len(changes)


def test_q_and_k_of_different_lengths_from_one_start(device):
    cases = [
        {"q": floats(1, a, 2, 16), "k": floats(1, b, 2, 16), "start": np.array([2])}
        for a, b in [(3, 3), (1, 4), (4, 2)]
    ]
    nodes = "".join(
        f"{x}t = Transpose <perm = [0, 2, 1, 3]> ({x}) "
        f"{x}r = com.microsoft.RotaryEmbedding({x}t, start, cos, sin) "
        for x in "qk"
    )
    tables = {"cos": floats(9, 8), "sin": floats(9, 8)}
    model = build(nodes, cases[0], ["qr", "kr"], tables, dynamic=dict.fromkeys("qk", TOKENS))
    assert agree(model, cases, device, "rope") == len(cases)


def test_empty_inputs(device):
    nodes = "q_heads = Reshape(x, split)" + NORM.format(x="q") + "y = Reshape(q_normed, joined)"
    cases = [{"x": floats(*size, 32)} for size in [(2, 3), (0, 3), (2, 0)]]
    constants = CONSTANTS | {"split": [0, 0, 2, 16], "joined": [0, 0, 32]}
    model = build(nodes, cases[0], ["y"], constants, dynamic={"x": TOKENS})
    assert agree(model, cases, device, "rms_norm") == len(cases)

    nodes = """
        wide = Unsqueeze(keys, third) expanded = Expand(wide, copies)
        shape = Shape(keys) b = Gather(shape, zero) t = Gather(shape, third)
        merged = Concat <axis = 0> (b, quarter, t, width) repeated = Reshape(expanded, merged)
        flipped = Transpose <perm = [0, 1, 3, 2]> (repeated) y = MatMul(q_rotated, flipped)
    """
    cases = [layer_inputs(*sizes) for sizes in [(2, 3, 5), (0, 3, 5), (2, 0, 5), (2, 0, 0)]]
    constants = CONSTANTS | {"copies": [1, 1, 2, 1, 1], "width": [16]}
    constants["split"], constants["q_split"] = [0, 0, 2, 16], [0, 0, 4, 16]
    nodes = LAYER.replace("(q, split)", "(q, q_split)") + nodes
    model = build(nodes, cases[0], [*OUTPUTS, "y"], constants, dynamic=DYNAMIC)
    assert "Expand" not in census(rk.onnx.optimize(model))
    assert agree(model, cases, device, "rope") >= 3
