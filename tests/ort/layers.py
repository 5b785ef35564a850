"""One attention layer's norm, rotation and cache in ONNX's text format, for tests to vary."""

import numpy as np

from tests.ort.models import build, floats

NORM = """
    {x}_square = Pow({x}_heads, two)
    {x}_mean = ReduceMean({x}_square, last)
    {x}_shifted = Add({x}_mean, epsilon)
    {x}_root = Sqrt({x}_shifted)
    {x}_inverse = Reciprocal({x}_root)
    {x}_unit = Mul({x}_heads, {x}_inverse)
    {x}_normed = Mul({x}_weight, {x}_unit)
"""
PATH = f"""
    {{x}}_heads = Reshape({{x}}, split)
    {NORM}
    {{x}}_major = Transpose <perm = [0, 2, 1, 3]> ({{x}}_normed)
    {{x}}_lower = Slice({{x}}_major, zero, half, last)
    {{x}}_upper = Slice({{x}}_major, half, end, last)
    {{x}}_negated = Neg({{x}}_upper)
    {{x}}_swapped = Concat <axis = -1> ({{x}}_negated, {{x}}_lower)
    {{x}}_by_cos = Mul({{x}}_major, cos)
    {{x}}_by_sin = Mul({{x}}_swapped, sin)
    {{x}}_rotated = Add({{x}}_by_cos, {{x}}_by_sin)
"""
LAYER = f"""
    doubled = Concat <axis = -1> (angles, angles)
    cos_3d = Cos(doubled)
    sin_3d = Sin(doubled)
    cos = Unsqueeze(cos_3d, one)
    sin = Unsqueeze(sin_3d, one)
    {PATH.format(x="q")}
    {PATH.format(x="k")}
    v_heads = Reshape(v, split)
    v_major = Transpose <perm = [0, 2, 1, 3]> (v_heads)
    keys = Concat <axis = -2> (past_k, k_rotated)
    values = Concat <axis = -2> (past_v, v_major)
"""
OUTPUTS = ["q_rotated", "keys", "values"]
CONSTANTS = {
    "split": [0, 0, -1, 16],
    "two": np.float32(2),
    "three": np.float32(3),
    "epsilon": np.float32(1e-6),
    "q_weight": floats(16),
    "k_weight": floats(16),
    "zero": [0],
    "one": [1],
    "third": [2],
    "quarter": [4],
    "half": [8],
    "last": [-1],
    "end": [2**63 - 1],
}
DYNAMIC = {
    **dict.fromkeys(("q", "k", "v", "angles"), {0: "batch", 1: "tokens"}),  # noqa: RUF024
    **dict.fromkeys(("past_k", "past_v"), {0: "batch", 2: "cached"}),  # noqa: RUF024
}


def layer_inputs(batch=2, tokens=3, cached=5):
    return {
        "q": floats(batch, tokens, 64),
        "k": floats(batch, tokens, 32),
        "v": floats(batch, tokens, 32),
        "angles": floats(batch, tokens, 8),
        "past_k": floats(batch, 2, cached, 16),
        "past_v": floats(batch, 2, cached, 16),
    }


def layer(*edits, extra="", outputs=OUTPUTS, inputs=None, constants=None, opset=18):
    """LAYER with each (old, new) of `edits` replaced, and `extra` nodes after it."""
    text = LAYER
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    inputs = inputs or layer_inputs()
    return build(text + extra, inputs, outputs, CONSTANTS | (constants or {}), opset, DYNAMIC)
