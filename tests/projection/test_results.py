"""The projections' results, on every device."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

import ropekit as rk
from testing.arrays import FLOATS, FP32, assert_same_bits, to_numpy, to_torch
from testing.projection import exact_product
from tests.cases import make_values
from tests.memory import REVERSED_LAYOUTS, Mirror, host
from tests.projection.cases import (
    APPEND,
    APPEND_CASES,
    DTYPES,
    EVERYTHING,
    PROJECT_CASES,
    Projection,
    check,
    run,
)


def on(device, array):
    """As an array that reaches the kernel with any number of tokens up to its limit."""
    return array if device == "cpu" else to_torch(array, device)


def random_linear(dtype, tokens, hidden, outputs, kind="normal"):
    rng = np.random.default_rng(hidden)
    weight = rng.standard_normal((outputs, hidden), FP32) * hidden**-0.5
    return make_values(rng, (tokens, hidden), dtype, kind), weight.astype(dtype)


@pytest.mark.parametrize("name", PROJECT_CASES)
def test_project_with_exact_sums(name, device):
    check(PROJECT_CASES[name], device)


@pytest.mark.parametrize("name", APPEND_CASES)
def test_project_append_with_exact_sums(name, device):
    check(APPEND_CASES[name], device)


@pytest.mark.parametrize("layout", REVERSED_LAYOUTS)
def test_negative_strides(layout):
    layouts = dict.fromkeys(("layout", "weight_layout", "bias", "residual"), layout)
    check(EVERYTHING.but(inplace=True, hidden=1100, **layouts), "cpu")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 4, 16, 17])
def test_the_bits_of_torchs_product_followed_by_the_pass(dtype, tokens, device):
    case = APPEND.but(norm=None, bias="dense", then=APPEND.then.but(dtype=dtype, tokens=tokens))
    ours, theirs = (Mirror(device).of(case.build()) for _ in range(2))
    x, _ = theirs.pop("x"), theirs.pop("norm")
    linears = zip(theirs.pop("weights"), theirs.pop("biases"), strict=True)
    heads = [linear(x, *each).unflatten(-1, (-1, 128)) for each in linears]
    assert_same_bits(run(case, ours), rk.rope_append(*heads, **theirs))
    assert_same_bits(ours["cache"].k, theirs["cache"].k)
    assert_same_bits(ours["cache"].v, theirs["cache"].v)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 896), (4, 2880), (16, 1152), (16, 4099)])
def test_the_error_is_no_larger_than_that_of_torchs_product(dtype, tokens, hidden, device):
    x, weight = random_linear(dtype, tokens, hidden, 4096 // int(tokens**0.5))
    exact = exact_product(x, weight)
    ours = rk.project(on(device, x), on(device, weight))
    theirs = linear(to_torch(x, device), to_torch(weight, device))
    errors = [np.linalg.norm(to_numpy(y).astype(np.float64) - exact) for y in (ours, theirs)]
    # Where both are as good, chance decides. In 16 bits the one rounding is nearly all of it.
    assert errors[0] <= errors[1] * (1.05 if dtype == FP32 else 1.001)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("hidden", [1152, 4104, 1001])
def test_a_rows_bits_are_the_same_alone_in_any_batch_and_on_every_run(dtype, hidden, device):
    x, weights = (on(device, each) for each in random_linear(dtype, 16, hidden, 400))

    for options in {}, {"gate": weights[200:], "norm": rk.Norm(x[0])}:
        whole = host(rk.project(x, weights[:200], **options))
        parts = [slice(0, 16), slice(0, 1), slice(15, 16), slice(1, 3), slice(4, 7), slice(3, 12)]
        for rows in parts:
            assert_same_bits(rk.project(x[rows], weights[:200], **options), whole[rows], rows)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("across_heads", [False, True])
def test_q_has_the_same_bits_alone_and_in_a_batch(dtype, across_heads, device):
    x, weight = (on(device, each) for each in random_linear(dtype, 16, 1152, 768))
    table = rk.Table(*(on(device, each) for each in random_linear(FP32, 16, 64, 16)))
    ids = on(device, np.arange(16))

    def append(rows):
        k, v = (on(device, np.zeros((1, 16, 1, 128), dtype)) for _ in "kv")
        weights, cache = (weight[:512], weight[512:640], weight[640:]), rk.Cache(k, v, ids[rows])
        norm = rk.Norm(across_heads=across_heads)
        q = rk.project_append(x[rows], weights, table, ids[rows], cache, rk.Norm(), q_norm=norm)
        return host(q), host(k)[0, rows], host(v)[0, rows]

    whole = append(slice(0, 16))
    for rows in slice(0, 16), slice(9, 10), slice(2, 10):
        for part, expected in zip(append(rows), whole, strict=True):
            assert_same_bits(part, expected[rows], rows)
    # Whether one kernel ran or two, v is a plain product.
    assert_same_bits(whole[2][:, 0], rk.project(x, weight[640:], rk.Norm()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", ["normal", "spread", "special"])
def test_instruction_sets_and_threads_change_no_bit(dtype, kind):
    x, weights = random_linear(dtype, 7, 2100, 600, kind)
    results = []
    try:
        for target, threads in [(None, 3), *((target, 1) for target in rk.cpu_targets())]:
            rk.set_cpu_target(target)
            rk.set_num_threads(threads)
            results.append([rk.project(x, weights), rk.project(x, x, gate=x, activation="gelu")])
    finally:
        rk.set_cpu_target(None)
        rk.set_num_threads(0)
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            assert_same_bits(actual, expected)


def test_a_nan_stays_in_its_own_token_and_output(device):
    x, weight = random_linear(FLOATS[2], 3, 1000, 40)
    x[1, -1] = weight[17, 0] = np.nan
    expected = np.zeros((3, 40), bool)
    expected[1] = expected[:, 17] = True
    assert (np.isnan(host(rk.project(on(device, x), on(device, weight)))) == expected).all()


SHARES = {
    "silu": lambda z: 1 / (1 + np.exp(-z)),
    "gelu_tanh": lambda z: 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))),
    "gelu": np.vectorize(lambda z: math.erfc(-z / math.sqrt(2)) / 2),
}


def activate(z, activation, device, tokens=1):
    one = on(device, np.ones((tokens, 1), z.dtype))
    weight, gate = on(device, np.ones_like(z)[:, None]), on(device, z[:, None])
    return host(rk.project(one, weight, gate=gate, activation=activation))[-1]


@pytest.mark.parametrize("activation", SHARES)
@np.errstate(all="ignore")
def test_the_activations_are_accurate_and_the_same_on_every_device(activation, device):
    z = np.concatenate([np.linspace(-20, 20, 20_001), [1e-30, 100, -100, 3e38, -3e38]]).astype(FP32)
    actual, exact = activate(z, activation, device), z * SHARES[activation](z.astype(np.float64))
    error = np.abs(actual - exact)
    assert (error <= 3e-7 * np.abs(z)).all()
    assert (error <= np.where(z >= -4, 2e-6, 2e-5) * np.abs(exact) + 1e-33).all()
    for values in z, *(np.arange(1 << 16, dtype=np.uint16).view(dtype) for dtype in FLOATS[1:]):
        assert_same_bits(activate(values, activation, device), activate(values, activation, "cpu"))


# ---- Past the kernel's tokens ----

MANY = [
    Projection(tokens=17),
    Projection(batch=3, tokens=11, norm=EVERYTHING.norm, bias="dense", residual="padded"),
    Projection(tokens=40, residual="dense", inplace=True),
    APPEND.but(then=APPEND.then.but(tokens=17)),
    APPEND.but(weight_layout="packed", then=APPEND.then.but(batch=2, tokens=9, v_width=64)),
    APPEND.but(weight_layout="packed", bias="dense", then=APPEND.then.but(tokens=17)),
    APPEND.but(then=APPEND.then.but(tokens=17, faults="error")),
]


def in_dtype(case, dtype):
    return case.but(dtype=dtype, then=case.then and case.then.but(dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", MANY, ids=range(len(MANY)))
def test_many_tokens(case, dtype, device):
    for library in ("torch", "numpy") if device == "cpu" else ("torch",):
        check(in_dtype(case, dtype), device, library)


@pytest.mark.parametrize("activation", SHARES)
@pytest.mark.parametrize("library", ["torch", "other"])
def test_many_tokens_with_a_gate(activation, library, device):
    if library == "other":
        library = "numpy" if device == "cpu" else pytest.importorskip("cupy").__name__
    arguments = EVERYTHING.but(dtype="float32", batch=2, tokens=9).build()
    actual = rk.project(**Mirror(device, library).of(arguments), activation=activation)
    for row, x, residual in zip(host(actual), arguments["x"], arguments["residual"], strict=True):
        expected = rk.project(**arguments | {"x": x, "residual": residual}, activation=activation)
        np.testing.assert_allclose(row, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cupys_gate_on_many_tokens_in_16_bits(dtype, cuda):
    pytest.importorskip("cupy")
    arguments = Projection(dtype, tokens=17, gate=True).build()
    actual, expected = (rk.project(**Mirror(cuda, x).of(arguments)) for x in ("cupy", "torch"))
    np.testing.assert_allclose(*(host(x).astype("float32") for x in (actual, expected)), 0.02, 1e-3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_transposed_fp32_weight(library):
    check(Projection("float32", weight_layout="transposed", bias="dense"), "cpu", library)
    check(in_dtype(APPEND, "float32").but(weight_layout="transposed"), "cpu", library)
    check(EVERYTHING.but(dtype="float32", weight_layout="transposed", tokens=17), "cpu")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tokens", [3, 17])
@pytest.mark.parametrize("tensors", [["x"], ["weight", "bias", "residual"]])
def test_numpy_arrays_and_cpu_tensors_mix(tensors, tokens, dtype):
    arguments = Projection(dtype, tokens=tokens, bias="dense", residual="dense").build()
    mixed = arguments | {name: to_torch(arguments[name]) for name in tensors}
    expected = rk.project(**arguments)
    assert_same_bits(rk.project(**mixed), expected)
    rk.project(**mixed, inplace=True)
    assert_same_bits(mixed["residual"], expected)


def test_autocast_changes_nothing(device):
    with torch.autocast(device, torch.bfloat16):
        check(Projection("float32", tokens=17), device, "torch")


def test_cupy(cuda):
    pytest.importorskip("cupy")
    for case in EVERYTHING, APPEND:
        check(in_dtype(case, "float16"), cuda, "cupy")
    for case in MANY:
        check(in_dtype(case, "float32"), cuda, "cupy")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("tokens", [3, 21])
def test_a_numpy_subclass_counts_as_its_memory(tokens):
    x, weight = (np.matrix(np.ones((rows, 8), np.float32)) for rows in (tokens, 4))
    result = rk.project(np.asarray(x).reshape(1, tokens, 8), weight)
    assert type(result) is type(rk.project(x, weight)) is np.ndarray
    assert_same_bits(result, np.full((1, tokens, 4), 8, np.float32))
