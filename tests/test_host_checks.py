"""What is refused where the values are in host memory, before anything is written."""

import numpy as np
import pytest

import ropekit as rk
from testing.arrays import FP32
from tests.cases import Pass
from tests.memory import Mirror


def assert_refused(arguments, message):
    mirror = Mirror("cpu", "numpy")
    with pytest.raises(ValueError, match=message):
        rk.rope_append(**mirror.of(arguments), inplace=True)
    mirror.assert_equals_host()


@pytest.mark.parametrize("layout", ["paged", "head_major", "dense"])
@pytest.mark.parametrize(("first", "second"), [(0, 1), (3, 298)])
@pytest.mark.parametrize("order", [np.sort, np.array])
def test_repeated_slot(layout, first, second, order):
    arguments = Pass(batch=2, tokens=300, width=8, cache=layout).build()
    slots = arguments["cache"].slots
    slots[...] = order(slots)
    slots[1, second] = slots[1, first]
    message = f"tokens {300 + first} and {300 + second} both have slot {slots[1, first]}:"
    assert_refused(arguments, message)


def test_batch_rows_share_the_slots_of_a_paged_cache():
    arguments = Pass(batch=2, cache="paged").build()
    arguments["cache"].slots[...] = [[0, 1, 2], [2, 3, 4]]
    assert_refused(arguments, "tokens 2 and 3 both have slot 2:")


def test_repeated_position_that_serves_as_the_slot():
    arguments = Pass(batch=2, cache="dense_by_position").build()
    arguments["positions"][...] = [[4, 5, 6], [4, 5, 4]]
    assert_refused(arguments, "tokens 3 and 5 both have slot 4, their position")


def test_one_packed_sequence_needs_no_slots():
    arguments = Pass(cache="dense_by_position").build()
    arguments["positions"] = rk.Positions(cu_seqlens=np.array([0, 3]), starts=np.array([5]))
    rk.rope_append(**arguments)
    assert (arguments["cache"].v[0, :, 5:8].swapaxes(0, 1) == arguments["v"]).all()


@pytest.mark.parametrize("scale", [0.0, -0.0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize(("scales", "head"), [("one", 0), ("per_head", 1)])
def test_unusable_fp8_scale(scale, name, scales, head):
    arguments = Pass(cache="paged", fp8=scales).build()
    getattr(arguments["cache"], name)[head] = FP32.type(scale)
    assert_refused(arguments, f"{name} must be finite and not 0, got .* for head {head}")
