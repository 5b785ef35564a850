"""Programs that `torch.export` saved with ropekit 0.1.0 and torch 2.10 still load and run.

The files hold `EveryOperator`, as exported and after `run_decompositions`; `Decoding`, which
torch 2.11 saved; and `Views`, decomposed on `shifted_inputs`. Never save them again: a new operator
gets a new file.
"""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ropekit as rk
import ropekit.torch
from ropekit import ops

STORED = Path(__file__).with_name("stored")


class EveryOperator(torch.nn.Module):
    def forward(self, q, k, weight, cos, sin, ids, k_cache, v_cache, bounds):
        table, slots = rk.Table(cos, sin), ids[0]
        q_norm = rk.Norm(weight, 0.25, divide=True, unit_offset=True)
        k_norm = rk.Norm(None, 0.5, across_heads=True, after_rotation=True)
        v_norm = rk.Norm(weight, round_before_weight=True)
        grid = rk.Positions(torch.stack([ids, ids // 2]), axis_map=[0, 1, 1, 0])
        packed = rk.Positions(cu_seqlens=torch.arange(2) * 3, starts=slots[:1])
        first, second = (rk.Cache(k_cache[i], v_cache[i], slots) for i in range(2))
        written = [x.clone() for x in (q, k, q, q, q, q)]
        results = [
            *rk.rope(q, k, table, grid, q_norm, k_norm, "interleaved", rounding="stepwise"),
            rk.rope(q[0], None, table, packed, inverse=True, bad_position="keep")[0],
            rk.rope_append(q, k, -k, table, ids, first, q_norm, v_norm=v_norm),
            rk.rms_norm(q, weight, 0.25, divide=True),
            *rk.rms_norm(q, weight, residual=-2 * q, unit_offset=True),
        ]
        rk.rope(*written[:2], rk.Table(cos[:, :2], sin[:, :2]), ids, offset=-4, inplace=True)
        rk.rope_append(written[2], k, k, table, ids, second, inplace=True)
        rk.rms_norm(written[3], weight, residual=written[4], round_before_weight=True, inplace=True)
        results += torch.ops.ropekit.rope_backward(
            -q, -k, q, k, weight, weight, cos, sin, ids, None, None,
            0.25, 4, 0.5, 16, None, "half", 0, "fp32", "error", False, True,
        )  # fmt: skip
        results += torch.ops.ropekit.rms_norm_backward(-q, q, q + 1, weight, 0.25, True, True)

        flat, wide = q.flatten(2), [torch.cat([half, half], -1) for half in (sin, cos)]
        ops.rotary_stride(q, *wide, written[5], 8, slots[:1])
        sections = {"mrope_section": (2, 1, 1), "num_heads": 2}
        return (
            *results,
            *written,
            ops.rotary_embedding(flat, cos, sin, ids, num_heads=2, interleaved=1),
            ops.contrib_rotary_embedding(flat, ids, cos, sin, num_heads=2),
            ops.m_rotary_embedding(flat, torch.stack([ids, ids // 2, ids]), cos, sin, **sections),
            ops.rms_norm_rotary(q, weight.float(), ids, cos, sin, rotary_embedding_dim=8),
            ops.branchwise_rms_norm(q, weight, epsilon=0.25),
            ops.rms_normalization(q, weight),
            *ops.simplified_layer_normalization(q, weight, return_inv_std_var=True),
            *ops.skip_simplified_layer_normalization(q[0], -2 * q[0], weight, return_sum=True),
            ops.range(*bounds.unbind()),
            ops.is_inf(q / 0, detect_negative=0),
            ops.is_nan(q.sqrt()),
        )


class Decoding(torch.nn.Module):
    def forward(self, q, k, weight, cos, sin, ids, k_cache, v_cache, bounds):
        table, x, slots = rk.Table(cos, sin), q[:, :, 0], ids[:, :2]
        first = rk.Cache(k_cache[0], None, slots, padding_slot=2, padded=True)
        second = rk.Cache(k_cache[1], v_cache[1], ids)
        linear, stream, written = torch.diag(weight), x.clone(), q.clone()
        rk.rope_append(written, k, None, None, None, first, rk.Norm(weight), inplace=True)
        rk.project(x, linear, rk.Norm(weight), gate=-linear, residual=stream, inplace=True)
        return (
            written,
            stream,
            rk.rope_append(q, k, None, table, rk.Positions(starts=1), first, q_scale=0.5).float(),
            rk.project(x, linear, bias=weight),
            rk.project_append(x, (linear, -linear, linear), table, ids, second),
        )


class Views(torch.nn.Module):
    def forward(self, *inputs):
        return *EveryOperator()(*inputs), *Decoding()(*inputs)


def inputs():
    torch.manual_seed(0)
    shapes = (1, 3, 2, 8), (1, 3, 1, 8), (8,), (8, 4), (8, 4)
    caches = [torch.zeros(2, 2, 4, 1, 8).half() for _ in "kv"]
    floats = [torch.randn(shape).half() for shape in shapes]
    return *floats, torch.tensor([[2, 7, 4]]), *caches, torch.tensor([1, 9, 3])


def shifted_inputs():
    return tuple(torch.stack([x, x])[1] for x in inputs())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["exported_0.1.0.pt2", "functional_0.1.0.pt2"])
def test_a_stored_program_gives_what_the_calls_give(name):
    program = torch.export.load(STORED / name)
    code = program.graph_module.code
    operators = (
        "rope", "rope_", "rope_append", "rope_append_", "rope_backward", "rms_norm", "add_rms_norm",
        "rms_norm_", "rms_norm_backward", *ops.schemas(),
    )  # fmt: skip
    assert [name for name in operators if f"ropekit.{name}.default" not in code] == []
    ours, theirs = inputs(), inputs()
    assert_close(program.module()(*ours), EveryOperator()(*theirs), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_stored_decoding_program_gives_what_the_calls_give():
    program = torch.export.load(STORED / "decoding.pt2")
    for name in "serving_append", "serving_append_", "project", "project_", "project_append":
        assert f"ropekit.{name}.default" in program.graph_module.code
    ours, theirs = inputs(), inputs()
    assert_close(program.module()(*ours), Decoding()(*theirs), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_stored_program_that_writes_views_gives_what_the_calls_give():
    program = torch.export.load(STORED / "views.pt2")
    for name in "hold_", "rope_append_in_base", "serving_append__in_base", "project_append_in_base":
        assert f"ropekit.{name}.default" in program.graph_module.code
    ours, theirs = shifted_inputs(), inputs()
    assert_close(program.module()(*ours), Views()(*theirs), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0)
