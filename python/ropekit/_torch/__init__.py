"""The public functions for torch tensors that the native module declines, and under Dynamo."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ropekit import _native
from ropekit._arguments import Cache
from ropekit._torch import from_numpy, library  # noqa: F401  (registers the operators)
from ropekit._torch.arguments import (
    AppendOptions,
    AppendTensors,
    Maybe,
    NormOptions,
    NormTensors,
    RopeOptions,
    RopeTensors,
    Serving,
    flag,
    split_append,
    split_rope,
    with_start,
)
from ropekit._torch.autograd import RmsNorm, Rope, call_rms_norm
from ropekit._torch.inplace import reject_traced_overlap, require_writable, write_back
from ropekit._torch.projection import project, project_append  # noqa: F401


def intercepted() -> bool:
    """Whether a tracer or a transform is watching, which a direct native call would escape."""
    return torch.compiler.is_compiling() or _native.torch_intercepts()


def _inspect(values: tuple[Any, ...]) -> tuple[bool, bool, bool, bool]:
    """Whether autograd must record the call; whether there is no subclass; whether there is a
    DTensor; and whether there is something other than a tensor.
    """
    gradient, plain, foreign = False, True, False
    for value in values:
        if value is None:
            continue
        kind = type(value)
        if kind is not Tensor and kind is not torch.nn.Parameter:
            if not isinstance(value, Tensor):
                foreign = True
                continue
            plain = False
        gradient = gradient or value.requires_grad
    distributed = None if plain else sys.modules.get("torch.distributed.tensor")
    sharded = distributed is not None and any(isinstance(x, distributed.DTensor) for x in values)
    return gradient and torch.is_grad_enabled(), plain, sharded, foreign


def _rope(tensors: RopeTensors, options: RopeOptions, inplace: bool = False) -> Any:
    gradient, plain, sharded, foreign = _inspect(tensors)
    if foreign:
        tensors = from_numpy.convert(tensors, gradient)
    q, k = tensors.q, tensors.k
    if inplace and (gradient or sharded):
        require_writable(gradient, q=q, k=k)
        reject_traced_overlap("rope", tensors, options)
        # The backward pass needs the inputs as they were.
        results = _rope(tensors._replace(q=q.clone(), k=None if k is None else k.clone()), options)
        overwrite = None if sharded else lambda: _rope(tensors, options, inplace=True)
        return write_back((q, k), results, overwrite)
    if sharded:
        from ropekit._torch import dtensor

        return dtensor.rope(_rope, tensors, options)
    if inplace:
        torch.ops.ropekit.rope_.default(*tensors, *options)
        return q, k
    if gradient and plain and not intercepted():
        return Rope.apply(options, *tensors)
    new_q, new_k = torch.ops.ropekit.rope.default(*tensors, *options)
    return new_q, None if k is None else new_k


def rope(q: Tensor, k: Maybe, table: Any, positions: Any, **options: Any) -> Any:
    tensors, rotation = split_rope(q, k, table, positions, options)
    return _rope(tensors, rotation, flag("inplace", options["inplace"]))


def _rope_append(
    tensors: RopeTensors,
    options: RopeOptions,
    appended: AppendTensors,
    append_options: AppendOptions,
    serving: Serving,
    inplace: bool = False,
) -> Any:
    gradient, _, sharded, foreign = _inspect((*tensors, *appended, serving.q_scale))
    if foreign:
        tensors, appended = from_numpy.convert(tensors), from_numpy.convert(appended)
        serving = serving._replace(q_scale=from_numpy.as_tensor("q_scale", serving.q_scale))
    if inplace and (serving.q_scale is not None or serving.q_number is not None):
        raise ValueError("q_scale makes q float8, so it cannot be inplace")
    if sharded:
        from ropekit._torch import dtensor

        if inplace:
            require_writable(gradient, q=tensors.q)
        tensors, serving = with_start(tensors, serving.start), serving._replace(start=None)
        new_q = dtensor.rope_append(
            _rope_append, tensors, options, appended, append_options, serving
        )
        return tensors.q.copy_(new_q) if inplace else new_q
    arguments: tuple[Any, ...] = *tensors, *options, *appended, *append_options
    ops = torch.ops.ropekit
    lacking = any(x is None for x in (tensors.cos, appended.v, appended.v_cache))
    if lacking or any(x is not None and x is not False for x in serving):
        operator = ops.serving_append_ if inplace else ops.serving_append
        arguments = *arguments, *serving
    else:
        operator = ops.rope_append_ if inplace else ops.rope_append
    new_q = operator.default(*arguments)
    return tensors.q if inplace else new_q


def rope_append(
    q: Tensor, k: Tensor, v: Maybe, table: Any, positions: Any, cache: Cache, **options: Any
) -> Any:
    arguments = split_append(q, k, v, table, positions, cache, options)
    return _rope_append(*arguments, flag("inplace", options["inplace"]))


def _rms_norm(tensors: NormTensors, options: NormOptions, inplace: bool = False) -> Any:
    gradient, plain, sharded, foreign = _inspect(tensors)
    if foreign:
        tensors = from_numpy.convert(tensors, gradient)
    x, residual = tensors.x, tensors.residual
    if inplace and (gradient or sharded):
        require_writable(gradient, x=x, residual=residual)
        reject_traced_overlap("rms_norm", tensors, options)
        overwrite = None if sharded else lambda: _rms_norm(tensors, options, inplace=True)
        if residual is not None:
            return write_back((x, residual), _rms_norm(tensors, options), overwrite)
        # With no sum to keep, the backward pass needs x as it was. A gate is often a slice of the
        # same projection, and autograd would take it for changed too.
        gate = None if tensors.gate is None else tensors.gate.clone()
        result = _rms_norm(tensors._replace(x=x.clone(), gate=gate), options)
        return write_back((x,), (result,), overwrite)[0]
    if sharded:
        from ropekit._torch import dtensor

        return dtensor.rms_norm(_rms_norm, tensors, options)
    if gradient and plain and not intercepted():
        return RmsNorm.apply(options, *tensors)
    return call_rms_norm(tensors, options, inplace)


def rms_norm(
    x: Tensor,
    weight: Maybe,
    *,
    eps: float,
    residual: Maybe,
    gate: Maybe,
    gate_first: bool,
    group_size: int | None,
    divide: bool,
    round_before_weight: bool,
    unit_offset: bool,
    inplace: bool,
) -> Any:
    options = NormOptions(
        float(eps),
        flag("divide", divide),
        flag("round_before_weight", round_before_weight),
        flag("unit_offset", unit_offset),
        flag("gate_first", gate_first),
        group_size,
    )
    return _rms_norm(NormTensors(x, residual, weight, gate), options, flag("inplace", inplace))
