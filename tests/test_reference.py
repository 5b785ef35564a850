"""The reference against float64, computed by torch straight from the textbook formulas."""

import ml_dtypes
import numpy as np
import pytest
import torch

import ropekit as rk
from testing import reference
from testing.arrays import FP8, FP32
from tests.cases import Form, Pass, Rows
from tests.catalogue import HEAD_FORMS
from tests.strategies import DTYPES, PAIRINGS

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def double(array):
    return torch.from_numpy(np.array(array, np.float64))


def exact_norm(x, weight, norm):
    axes = (-2, -1) if norm.across_heads else -1
    unit = x / (x.square().mean(axes, keepdim=True) + norm.eps).sqrt()
    return unit if weight is None else unit * (weight.view(-1, x.shape[-1]) + norm.unit_offset)


def exact_rotation(x, arguments):
    """Multiplies each pair, as a complex number, by cos + i sin."""
    table, ids = arguments["table"], arguments["positions"]
    turn = torch.complex(double(table.cos[ids]), double(table.sin[ids]))[..., None, :]
    start, pairs = arguments["offset"] % x.shape[-1], turn.shape[-1]
    before, middle, after = x.tensor_split([start, start + 2 * pairs], dim=-1)
    if arguments["pairing"].startswith("half"):
        numbers = torch.complex(*middle.chunk(2, dim=-1))
    else:
        numbers = torch.complex(middle[..., ::2], middle[..., 1::2])
    parts = torch.view_as_real(numbers * (turn.conj() if arguments["inverse"] else turn))
    parts = parts.mT if arguments["pairing"].endswith("half") else parts
    return torch.cat([before, parts.flatten(-2), after], dim=-1)


def exact_pass(q, weight, arguments):
    norm = arguments["q_norm"]
    if norm is None:
        return exact_rotation(q, arguments)
    if norm.after_rotation:
        return exact_norm(exact_rotation(q, arguments), weight, norm)
    return exact_rotation(exact_norm(q, weight, norm), arguments)


def assert_close(actual, exact, dtype, roundings, fp32_roundings=8):
    """No error passes that many half-units in the last place of its row's largest value."""
    allowed = (
        roundings * float(ml_dtypes.finfo(np.dtype(dtype)).eps) / 2 + fp32_roundings * 2.0**-24
    )
    errors = (double(actual) - exact).abs().amax(-1) / exact.abs().amax(-1)
    assert errors.max() <= allowed


PASSES = {
    **{pairing: {"pairing": pairing, "q_norm": None} for pairing in PAIRINGS},
    **{name: {"q_norm": form} for name, form in HEAD_FORMS.items()},
    "stepwise": {"rounding": "stepwise"},
    "inverse": {"inverse": True},
    "middle": {"rotated": 20, "offset": 3},
    "trailing": {"rotated": 64, "offset": -64},
}


@every_dtype
@pytest.mark.parametrize("name", PASSES)
def test_pass_and_its_gradient(name, dtype):
    case = Pass(dtype, backward=True, tokens=20, kv_heads=None, q_norm=Form()).but(**PASSES[name])
    arguments = case.build()
    upstream, norm = arguments.pop("q_upstream"), arguments["q_norm"]
    del arguments["k_upstream"]
    q = double(arguments["q"]).requires_grad_()
    weight = None if norm is None or norm.weight is None else double(norm.weight).requires_grad_()
    exact = exact_pass(q, weight, arguments)
    assert_close(reference.rope(**arguments)[0], exact, dtype, 4)

    exact.backward(double(upstream))
    dq, _, terms, _ = reference.rope_backward(upstream, None, **arguments)
    assert_close(dq, q.grad, dtype, 4)
    if weight is not None:
        assert_close(terms.sum(0, np.float64), weight.grad, dtype, 4)


@every_dtype
@pytest.mark.parametrize("width", [1, 63, 128, 1024, 1025, 4096, 40_000, 300_000])
def test_rms_norm_is_within_one_rounding(dtype, width):
    arguments = Rows(dtype, shape=(2, width), residual="dense").build()
    result, total = reference.rms_norm(**arguments)
    assert_close(total, double(arguments["x"]) + double(arguments["residual"]), dtype, 1)
    assert_close(
        result, exact_norm(double(total), double(arguments["weight"]), rk.Norm()), dtype, 1
    )


@every_dtype
@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize("form", [Form(), Form(unit_offset=True)], ids=str)
def test_gated_norm_and_its_gradient(dtype, gate_first, group_size, form):
    gating = {"gate": "dense", "gate_first": gate_first, "group_size": group_size}
    arguments = Rows(dtype, shape=(20, 96), form=form, backward=True, **gating).build()
    x, z, weight = (double(arguments[name]).requires_grad_() for name in ("x", "gate", "weight"))
    s = torch.nn.functional.silu(z)
    groups = (x * s if gate_first else x).unflatten(-1, (-1, group_size or 96))
    exact = exact_norm(groups, weight, form).flatten(-2) * (1 if gate_first else s)
    exact.backward(double(arguments["upstream"]))

    dx, terms, dz = reference.rms_norm_backward(**arguments)
    del arguments["upstream"], arguments["upstream_sum"]
    # The SiLU doubles the number of fp32 steps.
    assert_close(reference.rms_norm(**arguments), exact, dtype, 2, 16)
    assert_close(dx, x.grad, dtype, 1, 16)
    assert_close(dz, z.grad, dtype, 1, 16)
    assert_close(terms.sum(0, np.float64), weight.grad, FP32, 1, 16)


def test_sigmoid_is_as_accurate_as_stated():
    z = np.linspace(-86.6, 100, 200_001, dtype=FP32)
    exact = torch.sigmoid(double(z)).numpy()
    error = np.abs(reference.sigmoid(z) - exact)
    assert error.max() <= 1e-7
    assert (error <= 1.5e-7 * (1 - np.minimum(z, 0)) * exact).all()
    assert reference.sigmoid(np.float32([-np.inf, -87, 0, np.inf])).tolist() == [0, 0, 0.5, 1]


def scalar_sum(values):
    """The order of summation, one addition at a time."""
    partials = [np.float32(0)] * 64
    for column, value in enumerate(values):
        partials[column % 64] += value
    for distance in (16, 8, 4, 2, 1):
        for j in [*range(distance), *range(32, 32 + distance)]:
            partials[j] += partials[j + distance]
    return partials[0] + partials[32]


@pytest.mark.parametrize("width", [1, 33, 80, 128, 1024, 1025, 9000])
def test_order_of_summation(width):
    for row in np.random.default_rng(0).standard_normal((8, width), FP32):
        segments = [scalar_sum(row[i : i + 128]) for i in range(0, width, 128)]
        assert reference.ordered_sum(row) == scalar_sum(row if width <= 1024 else segments)


def test_fp8_takes_the_nearest_value_and_saturates():
    codes = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    wanted = np.clip(x.astype(np.float64) / 4, -448, 448)
    stored = reference.quantise(x[None], np.float32(4))[0].astype(np.float64)
    assert (np.abs(stored - wanted) == np.nanmin(np.abs(codes - wanted[:, None]), axis=1)).all()
