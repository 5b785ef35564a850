"""Shapes at which the CPU's kernels take another path, on every instruction set."""

import pytest

from tests.cases import Form, Pass, Rows
from tests.checks import check
from tests.strategies import DTYPES

pytestmark = pytest.mark.parametrize("inplace", [False, True])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_length_of_a_last_block(dtype, inplace):
    for count in range(33, 65):
        check(Rows(dtype, inplace=inplace, shape=(3, count), residual="dense"), "cpu")
        check(Pass(dtype, inplace=inplace, width=2 * count, q_norm=Form()), "cpu")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form", [Form(), Form(weight=None), Form(unit_offset=True, round_before_weight=True)]
)
def test_wide_rows_are_summed_while_the_one_before_is_scaled(dtype, form, inplace):
    check(Rows(dtype, "scaled", inplace=inplace, shape=(35, 1155), form=form), "cpu")
    heads = Pass(dtype, "scaled", inplace=inplace, width=1090, rotated=64, q_norm=form, k_norm=form)
    check(heads, "cpu")
    check(heads.but(cache="paged", fp8="one", faults="padding", v_norm=form), "cpu")


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize(
    "form",
    [Form(), Form("per_head", unit_offset=True), Form("flat", across_heads=True)],
)
def test_fp32_is_scaled_as_it_is_rotated(pairing, form, inplace):
    case = Pass("float32", inplace=inplace, tokens=35, width=72, pairing=pairing)
    case = case.but(q_norm=form, k_norm=form)
    for changes in ({}, {"faults": "keep"}, {"cache": "paged", "fp8": "one"}):
        check(case.but(**changes), "cpu")
