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

from ropekit._torch.flat import ACROSS_HEADS, NO_NORM, Maybe, Options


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


def _local_rotation(split: _Split, tensors: tuple[Any, ...], options: Options) -> tuple[Any, ...]:
    """The weights, table and positions for this rank."""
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
    return split.weight(q_weight, q), split.weight(k_weight, k), *table, ids, starts, bounds


def rope(
    run: Callable[..., Any], tensors: tuple[Any, ...], options: Options, inplace: bool
) -> tuple[Tensor, Maybe]:
    q, k, q_weight, k_weight, *rest = tensors
    split = _split_heads("q", q, options.q_form)
    if k is not None and _split_heads("k", k, options.k_form).divided != split.divided:
        # Such as one key head that every rank holds, beside sharded query heads.
        q_alone = options._replace(k_form=NO_NORM)
        k_alone = q_alone._replace(q_eps=options.k_eps, q_form=options.k_form)
        return (
            rope(run, (q, None, q_weight, None, *rest), q_alone, inplace)[0],
            rope(run, (k, None, k_weight, None, *rest), k_alone, inplace)[0],
        )
    local = split.local(q, split.axes), split.local(k, split.axes)
    if inplace:  # through DTensor's own copy, which autograd and any redistribution can follow
        local = local[0].clone(), None if k is None else local[1].clone()
    new_q, new_k = run((*local, *_local_rotation(split, tensors, options)), options, False)
    new_q, new_k = split.whole(new_q, q), None if k is None else split.whole(new_k, k)
    if inplace:
        return q.copy_(new_q), None if k is None else k.copy_(new_k)
    return new_q, new_k


def rope_append(
    run: Callable[..., Any],
    tensors: tuple[Any, ...],
    options: Options,
    appended: tuple[Any, ...],
    inplace: bool,
) -> Tensor:
    q, k = tensors[:2]
    v, v_weight, k_cache, v_cache, slots, k_scale, v_scale, v_eps, v_form, layout = appended
    split = _split_heads("q", q, options.q_form, options.k_form, v_form)
    cache_axes = {"dense": "BH", "head_major": ".H"}.get(layout, "..H")
    caches = (
        split.writable("cache.k", k_cache, cache_axes),
        split.writable("cache.v", v_cache, cache_axes),
    )
    scales = [
        split.local(scale, "H" if scale is not None and scale.numel() > 1 else ".")
        for scale in (k_scale, v_scale)
    ]
    local_q, local_k, local_v = (split.local(x, split.axes) for x in (q, k, v))
    new_q = run(
        (local_q, local_k, *_local_rotation(split, tensors, options)),
        options,
        (local_v, split.weight(v_weight, v), *caches, split.per_token(slots), *scales,
         v_eps, v_form, layout),
        False,
    )  # fmt: skip
    result: Tensor = q.copy_(split.whole(new_q, q)) if inplace else split.whole(new_q, q)
    return result


def rms_norm(
    run: Callable[..., Any],
    x: Tensor,
    residual: Maybe,
    weight: Maybe,
    options: tuple[Any, ...],
    inplace: bool,
) -> Any:
    split = _Split("x", x, "".join(map(str, range(x.ndim - 1))) + ".")
    local_x = split.local(x, split.axes)
    local = split.local(residual, split.axes), split.local(weight, ".")
    result = run(local_x.clone() if inplace else local_x, *local, options, False)
    if residual is None:
        return x.copy_(split.whole(result, x)) if inplace else split.whole(result, x)
    normed, total = (split.whole(output, x) for output in result)
    return (x.copy_(normed), residual.copy_(total)) if inplace else (normed, total)
