"""Random shapes, strides, options and values, bit for bit against the reference."""

import hypothesis
import pytest

from tests import strategies
from tests.checks import check

FUNCTIONS = ("rope", "rope_append", "rope_backward", "rms_norm", "rms_norm_backward")

every_function = pytest.mark.parametrize("function", FUNCTIONS)
every_dtype = pytest.mark.parametrize("dtype", strategies.DTYPES)
both_alignments = pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "ragged"])


def check_all(device, share, *kind):
    """Checks `share` of the profile's examples. `check` does the shrinking, in bounded time."""
    examples = int(hypothesis.settings().max_examples * share)

    @hypothesis.settings(max_examples=examples, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategies.cases(*kind))
    def run(case):
        check(case, device)

    if hypothesis.settings().derandomize:
        run = hypothesis.seed(repr(kind))(run)
    run()


@both_alignments
@every_dtype
@every_function
def test_small(device, function, dtype, aligned):
    check_all(device, 0.8, function, dtype, aligned, 60_000)


@both_alignments
@every_dtype
@every_function
def test_large(device, function, dtype, aligned):
    elements, share = (1_000_000, 0.05) if device == "cpu" else (4_000_000, 0.15)
    check_all(device, share, function, dtype, aligned, elements)


@both_alignments
@every_dtype
@every_function
def test_numpy(function, dtype, aligned):
    check_all("cpu", 0.3, function, dtype, aligned, 30_000, "numpy")


@both_alignments
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@every_function
def test_cupy(cuda, function, dtype, aligned):
    pytest.importorskip("cupy")
    check_all(cuda, 0.2, function, dtype, aligned, 100_000, "cupy")
