"""Whatever a layer is mutated into, the rewritten model computes what the original does."""

import numpy as np
import pytest
from onnx import helper

import ropekit as rk
from tests.ort.layers import NORM, OUTPUTS, layer
from tests.ort.models import assert_close, census, floats, open_session, run

ATTENTION = f"""
    k_wide = Unsqueeze(keys, third)
    k_expanded = Expand(k_wide, copies)
    k_repeated = Reshape(k_expanded, merged)
    k_flipped = Transpose <perm = [0, 1, 3, 2]> (k_repeated)
    k_scaled = Mul(k_flipped, three)
    q_scaled = Mul(q_rotated, two)
    scores = MatMul(q_scaled, k_scaled)
    h_heads = Add(q_rotated, q_rotated)
    {NORM.format(x="h")}
"""
SWAPS = [("Add", "Sub"), ("Mul", "Div"), ("Neg", "Abs"), ("Sqrt", "Exp"), ("Cos", "Sin")]


def model_and_inputs(size):
    """Batch, tokens and KV heads are all `size`, so that most mutants still run."""
    inputs = {
        "q": floats(size, size, size * 32),
        **{name: floats(size, size, size * 16) for name in "kv"},
        "angles": floats(size, size, 8),
        **{name: floats(size, size, size, 16) for name in ("past_k", "past_v")},
    }
    constants = {"copies": [1, 1, 2, 1, 1], "merged": [0, 2 * size, -1, 16], "h_weight": floats(16)}
    outputs = [*OUTPUTS[1:], "scores", "h_normed"]
    return layer(extra=ATTENTION, outputs=outputs, inputs=inputs, constants=constants), inputs


def mutate(model, rng):
    nodes = model.graph.node
    index = rng.integers(len(nodes))
    node = nodes[index]
    match rng.integers(5):
        case 0:
            node.input.reverse()
        case 1:
            recent = [
                name for earlier in nodes[max(index - 18, 0) : index] for name in earlier.output
            ]
            node.input[rng.integers(len(node.input))] = rng.choice([*recent, "q"])
        case 2:
            node.input[rng.integers(len(node.input))] = rng.choice(
                [w.name for w in model.graph.initializer]
            )
        case 3:
            node.op_type = (dict(SWAPS) | {b: a for a, b in SWAPS}).get(node.op_type, node.op_type)
        case 4 if node.attribute:
            (name,) = [attribute.name for attribute in node.attribute]
            value = rng.permutation(4).tolist() if name == "perm" else int(rng.integers(-3, 4))
            node.attribute[0].CopyFrom(helper.make_attribute(name, value))


@pytest.mark.parametrize("seed", range(4))
def test_mutants(seed):
    rng, fused = np.random.default_rng(seed), 0
    original, inputs = model_and_inputs(2 + 2 * (seed % 2))
    for _ in range(60):
        model = type(original).FromString(original.SerializeToString())
        for _ in range(rng.integers(1, 4)):
            mutate(model, rng)
        try:
            expected = run(open_session(model, library=False), inputs)
        except Exception:
            rk.onnx.optimize(model)  # a model that cannot run must not crash the rewriter
            continue
        rewritten = rk.onnx.optimize(model)
        fused += "rope" in census(rewritten)
        assert_close(run(open_session(rewritten), inputs), expected, 2e-3)
    assert fused > 10
