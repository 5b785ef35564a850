"""Each option, width and size on its own, bit for bit against the reference."""

import numpy as np
import pytest

import ropekit as rk
from testing import reference
from testing.arrays import FLOATS, assert_same_bits, to_torch
from tests.cases import Form, Pass, Rows
from tests.catalogue import CASES, FUSED, enlarged
from tests.checks import check, rms_norm_backward
from tests.strategies import DTYPES, HEAD_WIDTHS

QWEN3 = FUSED.but(heads=32, kv_heads=8)


@pytest.mark.parametrize("name", CASES)
def test_catalogue(device, name):
    check(CASES[name], device)


@pytest.mark.parametrize("name", CASES)
def test_catalogue_at_a_size_that_fills_the_gpu(cuda, name):
    check(enlarged(CASES[name]), cuda)


@pytest.mark.parametrize("tokens", [1, 2, 31, 32, 33, 130, 256, 257, 700, 2049])
@pytest.mark.parametrize("function", ["rope", "append", "backward"])
def test_launch_plan_changes_with_size(device, function, tokens):
    if device == "cpu" and tokens > 257:
        tokens //= 4
    cases = {
        "rope": QWEN3.but(inplace=True, q_norm=None, k_norm=None),
        "append": QWEN3.but(inplace=True, cache="paged"),
        "backward": QWEN3.but(backward=True),
    }
    check(cases[function].but(tokens=tokens), device)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "shape", [(70_001, 8), (2, 66_000, 16), (1100, 1024), (530, 4096), (280, 8200)], ids=str
)
def test_many_rows(device, shape, backward):
    check(Rows(shape=shape, residual="dense", backward=backward), device)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads"), [(70_001, 1, 2), (1, 70_001, 2), (1, 2, 70_001)]
)
def test_each_axis_may_pass_65535(device, batch, tokens, heads):
    shape = {"batch": batch, "tokens": tokens, "heads": heads, "kv_heads": 1, "width": 16}
    check(FUSED.but(**shape, positions="starts", cache="paged"), device)


@pytest.mark.parametrize("width", [*HEAD_WIDTHS, 100, 1536, 4096, 40_000])
def test_summation_order_of_16_bit_rows(device, width):
    """Another order changes about 30 in a million fp16 results, so it takes many to show."""
    rows = 600_000 // width
    check(Rows("float16", shape=(rows, width)), device)
    if width <= 1024:
        check(FUSED.but(dtype="float16", width=width, tokens=rows // 12), device)
        check(FUSED.but(dtype="float16", width=width, tokens=rows // 12, backward=True), device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", ["scaled", "spread", "special"])
@pytest.mark.parametrize("width", [8, 128, 2048])
def test_division_is_exact_at_every_exponent(device, dtype, values, width):
    form = Form(weight=None, eps=0.0, divide=True)
    rows = 300_000 // width
    check(Rows(dtype, values, shape=(rows, width), form=form), device)
    case = Pass(dtype, values, tokens=min(rows // 6, 2000), width=width, q_norm=form, k_norm=form)
    check(case, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", ["normal", "scaled", "special"])
def test_fp8_rounds_and_saturates_at_every_exponent(device, dtype, values):
    check(
        Pass(dtype, values, tokens=100, heads=1, kv_heads=8, cache="paged", fp8="per_head"), device
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gate_at_every_16_bit_value(device, dtype):
    """The norm of ones is 1, so in fp32 the results are the SiLU and its derivative themselves."""
    codes = np.arange(2**16, dtype=np.uint16).reshape(-1, 128)
    gate = np.concatenate(
        [codes.view(narrow) for narrow in FLOATS[1:]], dtype=dtype, casting="unsafe"
    )
    ones, z = to_torch(np.ones_like(gate), device), to_torch(gate, device)
    options = {"x": ones, "weight": None, "eps": 0.0, "unit_offset": False, "gate": z}
    s, ds = reference.silu(gate)
    assert_same_bits(rk.rms_norm(**options), s.astype(dtype))
    dz = rms_norm_backward(upstream=ones, upstream_sum=None, **options)[2]
    assert_same_bits(dz, ds.astype(dtype))


@pytest.mark.parametrize("name", ["rope", "append", "rope backward"])
@pytest.mark.parametrize("empty", [{"tokens": 0}, {"batch": 0}, {"heads": 0}], ids=str)
def test_empty_pass(device, name, empty):
    check(CASES[f"{name}: plain"].but(layout="dense", **empty), device)


@pytest.mark.parametrize("backward", [False, True])
def test_no_rows(device, backward):
    check(Rows(shape=(0, 64), backward=backward), device)
    check(Rows(shape=(0, 64), backward=backward, gate="dense", group_size=16), device)
