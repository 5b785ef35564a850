"""transformers' other rotations, as each exporter writes them."""

import numpy as np
import onnx
import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.glm import modeling_glm
from transformers.models.gptj import modeling_gptj
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from testing import onnx_decoders as decoders
from tests.ort.models import census, check_rewrite, floats


def glm(angles, q, k):
    doubled = torch.cat([angles[..., :4]] * 2, -1)
    tables = doubled.cos().to(q.dtype), doubled.sin().to(q.dtype)
    return modeling_glm.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *tables)


def cohere(angles, q, k):
    doubled = torch.repeat_interleave(angles, 2, dim=-1)
    tables = doubled.cos().to(q.dtype), doubled.sin().to(q.dtype)
    return modeling_cohere.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *tables)


def gptj(angles, q, k):
    tables = angles.sin().to(q.dtype), angles.cos().to(q.dtype)
    return [modeling_gptj.apply_rotary_pos_emb(x, *tables) for x in (q, k)]


def qwen_vision(angles, q, k):
    doubled = torch.cat([angles[0]] * 2, -1)
    return modeling_qwen2_5_vl.apply_rotary_pos_emb_vision(q[0], k[0], doubled.cos(), doubled.sin())


def repeat_by_mask(x, repeats, dim):
    """What optimum puts for repeat_interleave, whose negative `dim` torch exports wrongly."""
    counts = torch.full((x.shape[dim],), repeats, dtype=torch.long)
    rows = x.transpose(0, dim)
    copies = rows[:, None].expand(-1, counts.max(), *rows.shape[1:])
    return copies[torch.arange(counts.max()) < counts[:, None]].transpose(0, dim)


class Rotate(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, angles, tensors):
        return list(self.function(angles, *tensors))


def arrays(batch, tokens, dtype):
    q, k = (floats(batch, tokens, heads, 16, dtype=dtype) for heads in (4, 3))
    return {"angles": floats(batch, tokens, 8), "q": q, "k": k}


@pytest.mark.parametrize(
    ("route", "dtype"), [("ts17", np.float32), ("ts17", np.float16), ("dynamo18", np.float16)]
)
@pytest.mark.parametrize("function", [glm, cohere, gptj, qwen_vision])
def test_one_node_rotates_q_and_k(function, route, dtype, device, tmp_path, monkeypatch):
    if route == "ts17" and function is not gptj:
        for owner in (torch, torch.Tensor):
            monkeypatch.setattr(owner, "repeat_interleave", repeat_by_mask)
    angles, *tensors = map(torch.from_numpy, arrays(2, 5, dtype).values())
    axes = {name: {0: "batch", 1: "tokens"} for name in ("angles", "q", "k")}
    path = tmp_path / "model.onnx"
    decoders.export_module(Rotate(function), (angles, tensors), axes, ["a", "b"], route, path)
    for shape in [(3, 7), (1, 1)]:
        counts = census(check_rewrite(onnx.load(path), arrays(*shape, dtype), device))
        assert (counts["rope"], counts["Neg"]) == (1, 0)
        if function in (glm, gptj):  # which repeat their tables in every layer
            assert not counts.keys() & {"GatherND", "Tile", "Expand"}
