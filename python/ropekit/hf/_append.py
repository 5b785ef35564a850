"""Stands in for the two statements with which a cache's own `update` stores k and v.

If k's rotation is still held back, the pass writes both, and rotates q on the way. The rest of
`update` runs as it is written, so lengths, windows and returned views stay the cache's business.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ropekit.hf._calls import DENSE, PAGED, rope
from ropekit.hf._lazy import SAME, SWAPPED, Permuted, compose, force, permute
from ropekit.hf._steps import Rotated

_CAT, _TENSOR = torch._C._VariableFunctions.cat, torch._C._VariableFunctions.tensor


def nothing(tensor: Any, /, **keywords: Any) -> Any:
    """`tensor([], ...)`."""
    return torch.empty(0, **keywords) if tensor is _TENSOR else tensor([], **keywords)


def waiting(k: Any) -> tuple[Rotated, tuple[int, ...]] | None:
    """The rotation that k is a view of, if it is still to be computed, and k's axes in it."""
    axes = None
    while type(k) is Permuted:
        axes, k = k.axes if axes is None else compose(k.axes, axes), k.source
    if type(k) is Rotated and len(k.shape) == 4:
        return k, axes or SAME
    return None


def _fits(stored: Any, new: Any, dim: int) -> bool:
    if type(stored) is not Tensor or stored.dtype is not new.dtype:
        return False
    old, added = stored.shape, new.shape
    return bool(old[:dim] == added[:dim] and old[dim + 1 :] == added[dim + 1 :])


def _operands(k: Any, v: Any, layout: tuple[int, ...]) -> tuple[Rotated, Rotated] | None:
    """The rotations of q and k, if k's axes are these of [batch, tokens, heads, width]."""
    if type(v) is not Permuted or type(v.source) is not Tensor:
        force(v)  # first, since it may be made from k
    found = waiting(k)
    if found is None or v.dtype is not k.dtype or len(v.shape) != len(k.shape):
        return None
    rotated, axes = found
    q = rotated.partner() if axes == compose(rotated.turn.order, layout) else None
    return None if q is None else (q, rotated)


def _append(q: Rotated, k: Rotated, *cache: Any) -> bool:
    operands = q.operand(q.source), k.operand(k.source)
    try:
        result = rope(*operands, k.shared.table(), k.turn.options, *cache)
    except (ValueError, TypeError):  # nothing was written, so the cache's own statements can run
        return False
    q.become(q.laid_out(result))
    k.stored = True
    return True


def _tokens_first(v: Any) -> Tensor:
    if type(v) is Permuted and v.axes == SWAPPED and type(v.source) is Tensor:
        return v.source
    return permute(force(v), SWAPPED)


def _growth(k: Rotated, start: int, shapes: tuple[Any, Any]) -> tuple[Tensor, ...]:
    """The new tokens' slots, and fillers like k and v, for all the layers that share a table."""
    key, known = (start, shapes, k.dtype), k.shared.growth
    if known is None or known[0] != key:
        slots = torch.arange(start, start + shapes[0][2], device=k.device)
        known = key, (slots, *(slots.new_empty(shape, dtype=k.dtype) for shape in shapes if start))
        k.shared.growth = None if k.shared.capturing else known  # a graph must make its own
    return known[1]


def grow(cat: Any, keys: Any, k: Any, values: Any, v: Any) -> tuple[Tensor, Tensor]:
    """`cat([keys, k], dim=-2), cat([values, v], dim=-2)`."""
    found = _operands(k, v, SWAPPED) if cat is _CAT else None
    if found and type(keys) is type(values) is Tensor and keys.dtype is values.dtype is k.dtype:
        old_k, old_v, grown = keys.shape, values.shape, None
        if len(old_k) == len(old_v) == 4 and old_k[2] == old_v[2] > 0:
            # One cat is the quickest way to a longer copy. The pass writes over the filler.
            slots, k_filler, v_filler = _growth(found[1], old_k[2], (k.shape, v.shape))
            grown = cat((keys, k_filler), 2), cat((values, v_filler), 2)
        elif keys.numel() == values.numel() == 0:
            (slots,) = _growth(found[1], 0, (k.shape, v.shape))
            grown = slots.new_empty(k.shape, dtype=k.dtype), slots.new_empty(v.shape, dtype=k.dtype)
        if grown and _append(*found, _tokens_first(v), *grown, slots, DENSE):
            return grown
    return cat([keys, force(k)], dim=-2), cat([values, force(v)], dim=-2)


def _paged(keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """For storage of [slots, heads, width]."""
    row = keys.stride(0) * keys.itemsize
    page, rest = divmod(values.data_ptr() - keys.data_ptr(), row)
    if rest or not 0 < page < len(keys) or keys.stride() != values.stride():
        return keys[None], values[None], slots
    # Pages of keys and of values alternate in one buffer, and each view runs over both kinds.
    # ropekit takes no outputs that overlap, so each gets its own pages, and slots skip the others.
    keys, values = (
        x[: len(values)].unfold(0, page, 2 * page).movedim(-1, 1) for x in (keys, values)
    )
    return keys, values, slots.sub(slots // (2 * page), alpha=page)


def _scatter(keys: Any, k: Any, values: Any, v: Any, dim: int, slots: Tensor) -> bool:
    dense = dim == 2 and len(k.shape) == 4
    found = _operands(k, v, SWAPPED if dense else (1, 2, 3)) if dense or dim == 0 else None
    if found is None or not _fits(keys, k, dim) or not _fits(values, v, dim):
        return False
    if dense:
        return _append(*found, _tokens_first(v), keys, values, slots, DENSE)
    return _append(*found, force(v)[None], *_paged(keys, values, slots), PAGED)


def index_copy(keys: Any, k: Any, values: Any, v: Any, dim: int, slots: Tensor) -> None:
    """`keys.index_copy_(dim, slots, k)`, and likewise for the values."""
    if not _scatter(keys, k, values, v, dim, slots):
        keys.index_copy_(dim, slots, force(k))
        values.index_copy_(dim, slots, force(v))


def index_put(keys: Any, k: Any, values: Any, v: Any, slots: Any) -> None:
    """`keys[:, :, slots] = k`, and likewise for the values."""
    if type(slots) is Tensor and slots.dtype is torch.int64 and waiting(k):
        from_start = slots.add(slots < 0, alpha=keys.shape[2])  # ropekit takes -1 for padding
        if _scatter(keys, k, values, v, 2, from_start):
            return
    keys[:, :, slots] = force(k)
    values[:, :, slots] = force(v)
