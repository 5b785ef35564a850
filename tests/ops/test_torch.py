"""The named operators under torch's dispatcher: tracing works, and a gradient is an error."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from ropekit import ops
from testing.arrays import assert_same_bits, to_torch
from tests.ops.inputs import normal
from tests.ops.test_errors import VALID

MORE = {
    "rms_norm_rotary": {"return_normalized": True},
    "simplified_layer_normalization": {"return_inv_std_var": True, "axis": 1},
    "skip_simplified_layer_normalization": {"return_sum": True},
    "branchwise_rms_norm": {"use_onnx_arithmetic": 1, "input_width": 8, "return_fp32": True},
    "range": {"limit": np.float32(9)},
}


def arguments_of(name, device):
    def convert(value):
        if not hasattr(value, "dtype"):
            return value
        random = value.dtype.kind == "f" and name != "range"
        return to_torch(normal(value.shape, value.dtype) if random else value, device)

    return {key: convert(value) for key, value in (VALID[name] | MORE.get(name, {})).items()}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", VALID)
def test_compile(device, name):
    function = getattr(ops, name)
    expected = function(**arguments_of(name, device))
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        actual = compiled(**arguments_of(name, device))
    for pair in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", VALID)
def test_opcheck(device, name, monkeypatch):
    from ropekit.ops import _torch

    calls = []
    monkeypatch.setattr(ops, "_run", lambda *call: calls.append(call))
    getattr(ops, name)(**arguments_of(name, device))
    ((_, inputs, attributes, *outputs),) = calls
    assert name in _torch.schemas()
    operator = getattr(torch.ops.ropekit, name).default
    torch.library.opcheck(operator, (*inputs, *attributes, *outputs))


def test_export_keeps_shapes_symbolic():
    class Model(torch.nn.Module):
        def forward(self, x, scale, base, cos, sin):
            options = {"rotary_embedding_dim": 8, "flatten_batch": 1}
            return ops.rms_norm_rotary(x, scale, base, cos, sin, **options) + 1

    def inputs(batch, tokens):
        rest = torch.randn(8), torch.tensor([1]), torch.randn(64, 4), torch.randn(64, 4)
        return torch.randn(batch, tokens, 2, 8), *rest

    dynamic = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Model(), inputs(2, 3), dynamic_shapes=(dynamic, *[None] * 4))
    other = inputs(5, 7)
    assert_same_bits(program.module()(*other), Model()(*other))


def test_meta_tensors_are_checked_too():
    x = torch.empty(2, 3, 8, device="meta")
    assert ops.rms_normalization(x, x[0, 0].half()).dtype == torch.float16
    with pytest.raises(ValueError, match="scale must broadcast"):
        ops.rms_normalization(x, x[0, 0, :7])


def test_parameters_work_but_a_gradient_is_an_error(device):
    x, scale = torch.randn(3, 8, device=device), torch.nn.Parameter(torch.ones(8, device=device))
    result = ops.rms_normalization(x, scale)
    assert_same_bits(result, ops.rms_normalization(x, scale.detach()))
    with pytest.raises(NotImplementedError, match="rms_normalization has no gradient"):
        (result + scale).sum().backward()
    assert not ops.is_nan(scale).any()


def test_forward_mode_is_an_error():
    x = torch.ones(8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no gradient"):
        ops.rms_normalization(forward_ad.make_dual(x, x), x)
    with pytest.raises((NotImplementedError, RuntimeError)):
        torch.func.grad(lambda value: ops.rms_normalization(value, x).sum())(x)


def test_writing_in_place_cannot_spoil_a_gradient():
    arguments = arguments_of("rotary_stride", "cpu")
    weight = torch.ones((), dtype=torch.float16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="rotary_stride has no gradient"):
        ops.rotary_stride(**arguments | {"x": arguments["x"] * weight})
    loss = (arguments["out"] * weight).sum()
    ops.rotary_stride(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
