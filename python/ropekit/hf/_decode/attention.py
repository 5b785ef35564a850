"""One token's attention over the used part of a cache, by torch's kernels."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional


class Span:
    """Which slots each row attends to. Layers share one, so each form is computed once a step."""

    def __init__(self, start: Tensor | None, count: Tensor, bound: int, keys: Tensor) -> None:
        """`start` and `count` are `[batch]`, and no row reaches past slot `bound`."""
        self.start, self.count, self.bound = start, count, bound
        self.keys = keys

    @functools.cached_property
    def bias(self) -> Tensor:
        slots = torch.arange(self.bound, device=self.keys.device)[None]
        slots = slots if self.start is None else slots - self.start[:, None]
        hidden = (slots < 0) | (slots >= self.count[:, None])
        bias = self.keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return bias[:, None, None]

    @functools.cached_property
    def sequences(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each head of each row: its query's number, its first key's, and its count of keys."""
        batch, heads, capacity, _ = self.keys.shape
        numbers = torch.arange(batch * heads + 1, dtype=torch.int32, device=self.keys.device)
        firsts = numbers * capacity
        if self.start is not None:
            firsts[:-1].view(batch, heads).add_(self.start[:, None])
        counts = numbers.new_empty(batch, heads).copy_(self.count[:, None])
        return numbers, firsts, counts.view(-1)


def _has_flash(k: Tensor, v: Tensor) -> bool:
    width = k.shape[-1]
    fits = k.dtype.itemsize == 2 and width == v.shape[-1] <= 256 and width % 8 == 0
    return k.is_cuda and fits and torch.backends.cuda.is_flash_attention_available()


def _flash(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float) -> Tensor:
    """With each KV head as a sequence of its own, the kernel takes q and the cache as they lie."""
    batch, heads, group, width = q.shape
    q = q.reshape(batch * heads, group, width)
    if group == 1:  # the kernel only spreads the keys over the GPU for a group of queries
        q = q.expand(-1, 2, -1).contiguous()
    numbers, firsts, counts = span.sequences
    k, v = k.view(-1, 1, width), v.view(-1, 1, width)
    result: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, numbers, firsts, 1, span.bound, 0.0, False, False, scale=scale, seqused_k=counts
    )[0]
    return result[:, :group]


def capped(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, softcap: float) -> Tensor:
    scores = (q @ k.mT).mul_(scale / softcap).tanh_()
    return torch.add(bias, scores, alpha=softcap).softmax(-1) @ v


def attend(
    q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, softcap: float | None
) -> Tensor:
    """q is `[batch, heads, 1, width]`, and the result `[batch, 1, heads, width]`."""
    batch, heads, _, width = q.shape
    q = q.reshape(batch, k.shape[1], -1, width)  # a KV head's queries stand in for tokens
    if softcap is None and _has_flash(k, v):
        result = _flash(q, k, v, span, scale)
    else:
        k, v = k[:, :, : span.bound], v[:, :, : span.bound]
        if softcap is None:
            result = functional.scaled_dot_product_attention(q, k, v, span.bias, scale=scale)
        else:
            result = capped(q, k, v, span.bias, scale, softcap)
    return result.contiguous().view(batch, 1, heads, -1)
