"""The public functions for torch tensors that the native module declines."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropekit._arguments import Cache, Norm, Positions
from ropekit._table import Table
from ropekit._torch import flat, library  # noqa: F401  (registers the operators)
from ropekit._torch.autograd import RmsNorm, Rope
from ropekit._torch.flat import Maybe, Options


def _expect(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a ropekit.{kind.__name__}, got {type(value).__name__}")


def _shared(array: Any) -> Any:
    """Tables, weights and positions may be NumPy arrays beside CPU tensors, as in a direct call."""
    return torch.as_tensor(array) if isinstance(array, np.ndarray) else array


def _flatten(
    q: Tensor,
    k: Maybe,
    table: Table,
    positions: Maybe | Positions,
    q_norm: Norm | None,
    k_norm: Norm | None,
    rotation: tuple[Any, ...],
) -> tuple[tuple[Any, ...], Options]:
    _expect("table", table, Table)
    q_weight, q_eps, q_form = flat.split_norm("q_norm", q_norm)
    k_weight, k_eps, k_form = flat.split_norm("k_norm", k_norm)
    indices, axis_map = (positions, None, None), None
    if isinstance(positions, Positions):
        indices = positions.ids, positions.starts, positions.cu_seqlens
        axis_map = None if positions.axis_map is None else list(positions.axis_map)
    tensors = (q, k, *map(_shared, (q_weight, k_weight, table.cos, table.sin, *indices)))
    return tensors, Options(q_eps, q_form, k_eps, k_form, axis_map, *rotation)


_ROPE_NAMES = (
    "q", "k", "q_norm.weight", "k_norm.weight", "table.cos", "table.sin",
    "positions", "positions.starts", "positions.cu_seqlens",
)  # fmt: skip
_APPEND_NAMES = (
    *_ROPE_NAMES, "v", "v_norm.weight",
    "cache.k", "cache.v", "cache.slots", "cache.k_scale", "cache.v_scale",
)  # fmt: skip


def _inspect(names: tuple[str, ...], tensors: tuple[Any, ...]) -> tuple[bool, bool, bool]:
    """Whether any needs a gradient, whether all are plain tensors, and whether any is sharded."""
    gradient, plain = False, True
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        kind = type(tensor)
        if kind is not Tensor and kind is not torch.nn.Parameter:
            plain = False
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{names[index]} must be a torch tensor where gradients or tracing are "
                    f"involved, got {kind.__name__}"
                )
        gradient = gradient or tensor.requires_grad
    distributed = None if plain else sys.modules.get("torch.distributed.tensor")
    sharded = distributed is not None and any(isinstance(x, distributed.DTensor) for x in tensors)
    return gradient and torch.is_grad_enabled(), plain, sharded


def flat_rope(tensors: tuple[Any, ...], options: Options, inplace: bool) -> tuple[Tensor, Maybe]:
    q, k = tensors[:2]
    gradient, plain, sharded = _inspect(_ROPE_NAMES, tensors)
    if sharded:
        from ropekit._torch import dtensor

        return dtensor.rope(flat_rope, tensors, options, inplace)
    if inplace and not gradient:
        torch.ops.ropekit.rope_.default(*tensors, *options)
        return q, k
    if inplace:  # the backward pass needs the inputs as they were
        copies = q.clone(), None if k is None else k.clone()
        new_q, new_k = flat_rope((*copies, *tensors[2:]), options, False)
        return q.copy_(new_q), None if k is None else k.copy_(new_k)
    if gradient and plain and not flat.intercepted():
        new_q, new_k = Rope.apply(options, *tensors)
    else:
        new_q, new_k = torch.ops.ropekit.rope.default(*tensors, *options)
    return new_q, None if k is None else new_k


def rope(
    q: Tensor,
    k: Maybe,
    table: Table,
    positions: Maybe | Positions,
    q_norm: Norm | None,
    k_norm: Norm | None,
    *rest: Any,
) -> tuple[Tensor, Maybe]:
    tensors, options = _flatten(q, k, table, positions, q_norm, k_norm, rest[:-1])
    return flat_rope(tensors, options, rest[-1])


def flat_rope_append(
    tensors: tuple[Any, ...], options: Options, appended: tuple[Any, ...], inplace: bool
) -> Any:
    if _inspect(_APPEND_NAMES, (*tensors, *appended[:7]))[2]:
        from ropekit._torch import dtensor

        return dtensor.rope_append(flat_rope_append, tensors, options, appended, inplace)
    if not inplace:
        return torch.ops.ropekit.rope_append.default(*tensors, *options, *appended)
    torch.ops.ropekit.rope_append_.default(*tensors, *options, *appended)
    return tensors[0]


def rope_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Table,
    positions: Maybe | Positions,
    cache: Cache,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    *rest: Any,
) -> Any:
    _expect("cache", cache, Cache)
    tensors, options = _flatten(q, k, table, positions, q_norm, k_norm, rest[:-1])
    v_weight, v_eps, v_form = flat.split_norm("v_norm", v_norm)
    appended = (
        v, _shared(v_weight), cache.k, cache.v,
        *map(_shared, (cache.slots, cache.k_scale, cache.v_scale)), v_eps, v_form, cache.layout,
    )  # fmt: skip
    return flat_rope_append(tensors, options, appended, rest[-1])


def flat_rms_norm(
    x: Tensor, residual: Maybe, weight: Maybe, options: tuple[Any, ...], inplace: bool
) -> Any:
    gradient, plain, sharded = _inspect(("x", "residual", "weight"), (x, residual, weight))
    if sharded:
        from ropekit._torch import dtensor

        return dtensor.rms_norm(flat_rms_norm, x, residual, weight, options, inplace)
    if inplace and not gradient:
        torch.ops.ropekit.rms_norm_.default(x, residual, weight, *options)
        return x if residual is None else (x, residual)
    if inplace and residual is None:
        return x.copy_(flat_rms_norm(x.clone(), None, weight, options, False))
    if inplace and residual is not None:
        result, total = flat_rms_norm(x, residual, weight, options, False)
        return x.copy_(result), residual.copy_(total)
    if gradient and plain and not flat.intercepted():
        return RmsNorm.apply(x, residual, weight, options)
    if residual is None:
        return torch.ops.ropekit.rms_norm.default(x, weight, *options)
    return torch.ops.ropekit.add_rms_norm.default(x, residual, weight, *options)


def rms_norm(x: Tensor, weight: Maybe, eps: float, residual: Maybe, *rest: Any) -> Any:
    return flat_rms_norm(x, residual, _shared(weight), (eps, *rest[:-1]), rest[-1])
