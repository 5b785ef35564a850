"""DTensors: each rank works on its own shard, with the matching part of every other argument.

Axes are named by letters: Batch, Token, Head, and "." for any axis that must stay whole. An
activation sharded along B, T or H needs no communication. Any other placement is replicated first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ropekit._torch.arguments import (
    ACROSS_HEADS,
    NO_NORM,
    AppendOptions,
    AppendTensors,
    Maybe,
    NormOptions,
    NormTensors,
    RopeOptions,
    RopeTensors,
    Serving,
)


class _Split:
    """Which axis of the activation `x` each mesh dimension divides."""

    def __init__(self, name: str, x: Tensor, axes: str) -> None:
        if not isinstance(x, DTensor):
            raise TypeError(f"{name} must be a DTensor when another argument is, got a Tensor")
        self.x, self.axes, self.mesh = x, axes, x.device_mesh
        self.divided = [axes[p.dim] if type(p) is Shard else "." for p in x.placements]

    def placements(self, axes: str, otherwise: Placement) -> tuple[Placement, ...]:
        return tuple(
            Replicate() if axis == "." else Shard(axes.index(axis)) if axis in axes else otherwise
            for axis in self.divided
        )

    def local(self, tensor: Maybe, axes: str) -> Any:
        """This rank's part. Where ranks share a tensor, its gradient is the sum of theirs."""
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            everywhere = [Replicate()] * self.mesh.ndim
            tensor = DTensor.from_local(tensor, self.mesh, everywhere, run_check=False)
        wanted = self.placements(axes, Replicate())
        if tuple(tensor.placements) != wanted:
            tensor = tensor.redistribute(self.mesh, wanted)
        return tensor.to_local(grad_placements=self.placements(axes, Partial()))

    def writable(self, name: str, tensor: Maybe, axes: str) -> Any:
        """The local shard itself, which must hold all that this rank writes."""
        if tensor is None:
            return None
        wanted = self.placements(axes, Partial())
        found = tuple(tensor.placements) if isinstance(tensor, DTensor) else "a plain Tensor"
        if any(p.is_partial() for p in wanted):
            raise ValueError(
                f"{name} is written, so the inputs may be sharded only along axes that it has; "
                f"got {self.x.placements}"
            )
        if found != wanted:
            raise ValueError(f"{name} is written, so it must be placed as {wanted}, got {found}")
        return self.local(tensor, axes)

    def whole(self, local: Tensor, like: Tensor) -> DTensor:
        # Global strides that differ in order from the local ones would allow views that fail.
        local = local.contiguous()
        stride = torch.empty(like.shape, device="meta").stride()
        placements = self.placements(self.axes, Replicate())
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=like.shape, stride=stride
        )

    def per_token(self, tensor: Maybe, leading: int = 0, trailing: int = 0) -> Any:
        """For `[*leading, batch or 1 or nothing, tokens, *trailing]`."""
        if tensor is None:
            return None
        axes = "T"
        if tensor.ndim - leading - trailing == 2:
            axes = ".T" if tensor.shape[leading] == 1 else "BT"
        return self.local(tensor, "." * leading + axes)

    def weight(self, weight: Maybe, like: Tensor) -> Any:
        if weight is None or weight.numel() == like.shape[-1] or "H" not in self.divided:
            return self.local(weight, ".")
        if weight.ndim == 1:  # [heads * width], whose even shards need not be whole heads
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            weight = whole.view(like.shape[-2:])
        return self.local(weight, "H")

    def first_token(self) -> int:
        size, first = self.x.shape[-3], 0
        for dimension, axis in enumerate(self.divided):
            if axis == "T":
                chunk = -(-size // self.mesh.size(dimension))
                skipped = min(size, chunk * self.mesh.get_local_rank(dimension))
                size, first = min(chunk, size - skipped), first + skipped
        return first


def _split_heads(name: str, x: Tensor, *forms: int) -> _Split:
    if x.ndim not in (3, 4):
        raise ValueError(f"{name} must have 3 or 4 axes, got shape {tuple(x.shape)}")
    across = any(form != NO_NORM and form & ACROSS_HEADS for form in forms)
    return _Split(name, x, ("BT.." if across else "BTH.")[-x.ndim :])


def _local_rotation(split: _Split, tensors: RopeTensors, options: RopeOptions) -> RopeTensors:
    """This rank's part of each tensor."""
    q, k, q_weight, k_weight, cos, sin, ids, starts, bounds = tensors
    if ids is None and starts is None and bounds is None:
        table = [split.per_token(half, trailing=1) for half in (cos, sin)]
    else:
        table = [split.local(half, ".") for half in (cos, sin)]
    ids = split.per_token(ids, leading=int(options.axis_map is not None))
    by_row = bounds is None and starts is not None and starts.numel() > 1
    starts, bounds = split.local(starts, "B" if by_row else "."), split.local(bounds, ".")
    first = split.first_token()
    if first and bounds is not None:
        passed = (first - bounds[:-1]).clamp(min=0)
        starts = passed if starts is None else starts + passed
        bounds = (bounds - first).clamp(min=0)
    elif first and starts is not None:
        starts = starts + first
    if "T" in split.divided and bounds is not None:
        bounds = bounds.clamp(max=q.to_local().shape[-3])
    local = [split.local(x, split.axes) for x in (q, k)]
    weights = split.weight(q_weight, q), split.weight(k_weight, k)
    return RopeTensors._make((*local, *weights, *table, ids, starts, bounds))


def rope(
    run: Callable[..., Any], tensors: RopeTensors, options: RopeOptions
) -> tuple[Tensor, Maybe]:
    q, k = tensors.q, tensors.k
    split = _split_heads("q", q, options.q_form)
    if k is not None and _split_heads("k", k, options.k_form).divided != split.divided:
        # Such as one key head that every rank holds, beside sharded query heads.
        q_alone = tensors._replace(k=None, k_weight=None)
        k_alone = q_alone._replace(q=k, q_weight=tensors.k_weight)
        q_options = options._replace(k_form=NO_NORM)
        k_options = q_options._replace(q_eps=options.k_eps, q_form=options.k_form)
        return rope(run, q_alone, q_options)[0], rope(run, k_alone, k_options)[0]
    new_q, new_k = run(_local_rotation(split, tensors, options), options)
    return split.whole(new_q, q), None if k is None else split.whole(new_k, k)


def rope_append(
    run: Callable[..., Any],
    tensors: RopeTensors,
    options: RopeOptions,
    appended: AppendTensors,
    append_options: AppendOptions,
    serving: Serving,
) -> Tensor:
    split = _split_heads("q", tensors.q, options.q_form, options.k_form, append_options.v_form)
    paged = "..H" if appended.k_cache.ndim == 4 else ".H"
    cache_axes = {"dense": "BH", "head_major": ".H"}.get(append_options.layout, paged)
    if "B" in split.divided and "B" in cache_axes and len(appended.k_cache) != len(tensors.q):
        raise ValueError("a dense cache that is sharded along its batch must have q's batch")

    def scale(whole: Maybe) -> Any:
        return split.local(whole, "H" if whole is not None and whole.numel() > 1 else ".")

    local = AppendTensors(
        k_cache=split.writable("cache.k", appended.k_cache, cache_axes),
        v_cache=split.writable("cache.v", appended.v_cache, cache_axes),
        v=split.local(appended.v, split.axes),
        v_weight=split.weight(appended.v_weight, appended.v),
        slots=split.per_token(appended.slots),
        k_scale=scale(appended.k_scale),
        v_scale=scale(appended.v_scale),
    )
    serving = serving._replace(q_scale=scale(serving.q_scale))
    new_q = run(_local_rotation(split, tensors, options), options, local, append_options, serving)
    return split.whole(new_q, tensors.q)


def rms_norm(run: Callable[..., Any], tensors: NormTensors, options: NormOptions) -> Any:
    x = tensors.x
    split = _Split("x", x, "".join(map(str, range(x.ndim - 1))) + ".")
    local = NormTensors(
        x=split.local(x, split.axes),
        residual=split.local(tensors.residual, split.axes),
        weight=split.local(tensors.weight, "."),
        gate=split.local(tensors.gate, split.axes),
    )
    result = run(local, options)
    if tensors.residual is None:
        return split.whole(result, x)
    return tuple(split.whole(output, x) for output in result)
