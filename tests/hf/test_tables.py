"""A patched model follows edits to its table of cosines and sines."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from ropekit.hf import _tables
from tests.hf.checks import CLOSE


@pytest.fixture
def comparisons(monkeypatch):
    """Counts the comparisons of a table's halves, and watches CPU tables as a GPU's are."""
    monkeypatch.setattr(_tables, "_WATCHED", {"cpu", "cuda"})
    compare = _tables.Shared.compare_twins
    with mock.patch.object(_tables.Shared, "compare_twins", autospec=True) as counted:
        counted.side_effect = compare
        yield counted


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_a_table_is_compared_once_for_all_layers(model, stock, ids, comparisons, mode):
    with mode():
        assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    assert comparisons.call_count == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("columns", [slice(None), slice(-5, None)])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, torch.from_dlpack])
def test_a_table_edited_between_layers(model, stock, ids, comparisons, mode, columns, alias):
    def edit(module, arguments, keywords):
        alias(keywords["position_embeddings"][0])[..., columns] *= 0.5

    for each in model, stock:
        each.model.layers[1].register_forward_pre_hook(edit, with_kwargs=True)
    with mode():
        assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


@torch.no_grad()
def test_a_kept_table_edited_between_calls(model, stock, ids, comparisons):
    x = stock.model.embed_tokens(ids)
    table = stock.model.rotary_emb(x, torch.arange(9, device=ids.device)[None])
    aliases, addresses = [each.data for each in table], [each.data_ptr() for each in table]
    for _ in range(2):
        for given in table, aliases:
            ours, theirs = (
                each.model.layers[0](x, position_embeddings=given) for each in (model, stock)
            )
            assert_close(ours, theirs, **CLOSE)
        aliases[1][..., -3:] += 1
    assert addresses == [each.data_ptr() for each in table]


def test_a_table_edited_before_the_backward_pass_is_an_error(model, ids, comparisons):
    tables = []
    model.model.rotary_emb.register_forward_hook(lambda m, x, table: tables.extend(table))
    loss = model(ids).logits.sum()
    tables[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
