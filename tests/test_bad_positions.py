"""Positions outside the table and slots outside the cache: never silent, never a stray access."""

import pytest
import torch

import ropekit as rk
from testing import reference
from testing.arrays import assert_same_bits
from tests.cases import Pass
from tests.conftest import GPU_MARKS
from tests.memory import to_device

ROWS, SLOTS = 8, 32


@pytest.fixture
def arguments(device):
    """3 tokens whose channels 16 to 48 are rotated."""
    case = Pass(rotated=32, offset=16, cache="paged")
    arguments = to_device(case.build(), device)
    arguments["table"] = rk.Table(arguments["table"].cos[:ROWS], arguments["table"].sin[:ROWS])
    arguments["positions"] = torch.tensor([0, 7, 3], device=device)
    arguments["cache"].slots = torch.tensor([31, 0, 9], device=device)
    return arguments


def assert_reported(arguments, message):
    """The host refuses before it writes. A GPU writes NaN, and reports afterwards and only once."""
    q, cache = arguments["q"], arguments["cache"]
    outputs = q, cache.k, cache.v
    if q.is_cuda:
        expected = reference.rope_append(**arguments)
        rk.rope_append(**arguments, inplace=True)
        with pytest.raises(IndexError, match=message):
            rk.check()
        assert q[1, :, 16:48].isnan().all()
        assert q.isnan().sum() == q[1, :, 16:48].numel()
    else:
        expected = [output.clone() for output in outputs]
        with pytest.raises(IndexError, match=message):
            rk.rope_append(**arguments, inplace=True)
    rk.check()
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same_bits(output, wanted)


@pytest.mark.parametrize("position", [ROWS, -1, 2**31, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)])
def test_position(arguments, position):
    arguments["positions"][1] = position
    assert_reported(arguments, rf"token 1 has position {position}, outside the table's \[0, 8\)")


@pytest.mark.parametrize("bad_position", ["error", "keep"])
@pytest.mark.parametrize("slot", [SLOTS, -2, 2**32, 2**32 - 1, 2**63 - 1])
def test_slot(arguments, slot, bad_position):
    arguments["cache"].slots[1] = slot
    arguments["bad_position"] = bad_position
    assert_reported(arguments, rf"token 1 has slot {slot}, outside the cache's \[0, 32\)")


def test_position_on_a_later_axis(arguments, device):
    ids = torch.tensor([[0, 1, 2], [0, 1, 2], [0, 99, 2]], device=device)
    arguments["positions"] = rk.Positions(ids, axis_map=[0, 1, 2, 0] * 4)
    assert_reported(arguments, "token 1 has position 99")


def test_start_of_a_packed_sequence(arguments, device):
    bounds, starts = torch.tensor([0, 2, 3], device=device), torch.tensor([7, 0], device=device)
    arguments["positions"] = rk.Positions(cu_seqlens=bounds, starts=starts)
    assert_reported(arguments, "token 1 has position 8")


def test_start_does_not_wrap_round(arguments, device):
    starts = torch.tensor([2**63 - 1], device=device)
    with pytest.raises(IndexError, match=f"position {2**63 - 1}"):
        call_and_check(arguments | {"positions": rk.Positions(starts=starts)})


def call_and_check(arguments):
    rk.rope_append(**arguments)
    rk.check()


def test_token_past_the_last_packed_sequence(arguments, device):
    arguments["positions"] = rk.Positions(cu_seqlens=torch.tensor([0, 1, 2], device=device))
    with pytest.raises(IndexError, match="token 2 is in none of the 2 sequences of cu_seqlens"):
        call_and_check(arguments)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("bounds", "found"), [([1, 3], "1 at index 0"), ([0, 2, 1, 3], "1 at index 2")]
)
def test_cu_seqlens_on_the_host_must_rise_from_zero(arguments, bounds, found):
    arguments["positions"] = rk.Positions(cu_seqlens=torch.tensor(bounds))
    with pytest.raises(ValueError, match=f"must start at 0 and never fall, got {found}"):
        rk.rope_append(**arguments)


def test_keep_leaves_the_token_unrotated(arguments):
    arguments["positions"][1] = ROWS
    q = rk.rope_append(**arguments | {"bad_position": "keep"})
    rk.check()
    assert_same_bits(q[1], arguments["q"][1])
    assert_same_bits(arguments["cache"].k[0, 0], arguments["k"][1])
    assert not torch.equal(q[2], arguments["q"][2])


def test_padding_may_have_any_position(arguments):
    arguments["positions"][1], arguments["cache"].slots[1] = -12345, -1
    expected = reference.rope_append(**arguments)
    q = rk.rope_append(**arguments)
    rk.check()
    assert not q.isnan().any()
    assert_same_bits(arguments["cache"].k, expected[1])


def test_empty_table(arguments):
    arguments["table"] = rk.Table(arguments["table"].cos[:0], arguments["table"].sin[:0])
    with pytest.raises(IndexError, match=r"outside the table's \[0, 0\)"):
        call_and_check(arguments)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU_MARKS)])
def test_next_call_raises_and_clears_the_error(arguments):
    rk.rope_append(**arguments | {"positions": arguments["positions"] + 1})
    torch.cuda.synchronize()
    original = arguments["q"].clone()
    with pytest.raises(IndexError, match="token 1 has position 8"):
        rk.rope_append(**arguments, inplace=True)
    assert_same_bits(arguments["q"], original)
    call_and_check(arguments)


def test_many_bad_tokens_give_one_consistent_report(cuda):
    q = torch.ones(5000, 2, 64, device=cuda)
    table = rk.Table(q[:1, 0, :32].clone(), q[:1, 0, :32].clone())
    rk.rope(q, None, table, torch.arange(5000, device=cuda))
    with pytest.raises(IndexError, match=r"token (\d+) has position \1,"):
        rk.check()
    rk.check()
