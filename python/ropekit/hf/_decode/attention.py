"""One token's attention over the used part of a cache, by torch's kernels."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention as _sdpa

_CUDNN = SDPBackend.CUDNN_ATTENTION.value
_WORTH_COMPILING = 32  # slots. cuDNN takes half a second for a kernel, which a trace can do without


class Span:
    """Which slots each row attends to. Layers share one, so each form is computed once a step."""

    def __init__(self, start: Tensor | None, count: Tensor, bound: int, keys: Tensor) -> None:
        """`start` and `count` are `[batch]`, and no row reaches past slot `bound`."""
        self.start, self.count, self.bound = start, count, bound
        self.keys = keys

    @functools.cached_property
    def bias(self) -> Tensor:
        """0 for a slot that is seen, and -inf for the others."""
        slots = torch.arange(self.bound, device=self.keys.device)
        if self.start is None:
            seen = slots < self.count[:, None]
        else:
            seen = (slots >= self.start[:, None]) & (slots < (self.start + self.count)[:, None])
        return torch.log(seen, out=self.keys.new_empty(seen.shape))[:, None, None]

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


def _has_cudnn(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch would pick cuDNN, which is the fastest where it does."""
    if not q.is_cuda or k.shape[2] < _WORTH_COMPILING:
        return False
    bias = q.new_empty(len(q), 1, 1, k.shape[2])
    return torch._fused_sdp_choice(q, k, v, bias, enable_gqa=True) == _CUDNN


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
    grouped = q.reshape(batch, k.shape[1], -1, width)  # a KV head's queries stand in for tokens
    keys, values = k[:, :, : span.bound], v[:, :, : span.bound]
    if softcap is not None:
        result = capped(grouped, keys, values, span.bias, scale, softcap)
    elif _has_cudnn(q, keys, values):
        result = _sdpa(q, keys, values, span.bias, scale=scale, enable_gqa=True)
    elif _has_flash(k, v):
        result = _flash(grouped, k, v, span, scale)
    else:
        result = _sdpa(grouped, keys, values, span.bias, scale=scale)
    return result.contiguous().view(batch, 1, heads, -1)
