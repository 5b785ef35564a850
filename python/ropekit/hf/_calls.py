"""ropekit's calls, by the shortest way. A proof has already checked what the public ones would."""

from __future__ import annotations

from typing import Any, TypeAlias

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from ropekit import _native, _torch
from ropekit._torch import arguments
from ropekit._torch.arguments import (
    AppendOptions,
    AppendTensors,
    NormOptions,
    NormTensors,
    RopeOptions,
    RopeTensors,
    Serving,
)
from ropekit._torch.autograd import RmsNorm, Rope

Norm: TypeAlias = tuple[Any, float, int]  # its weight, its epsilon and the C API's flags
Operand: TypeAlias = tuple[Any, Norm]
NO_NORM: Norm = None, 0.0, arguments.NO_NORM
NO_OPERAND: Operand = None, NO_NORM
DENSE, PAGED = (AppendOptions(*NO_NORM[1:], layout) for layout in ("dense", "paged"))

_named: Any = tuple.__new__  # a named tuple's `_make`, without its Python frame
# `Function.apply` itself only adds what functorch needs, under which the model's own code runs.
_record_norm, _record_rope = (super(Function, each).apply for each in (RmsNorm, Rope))  # type: ignore[misc]


def rms_norm(options: NormOptions, x: Tensor, residual: Any, weight: Any, gate: Any) -> Any:
    if is_grad_enabled():
        return _record_norm(options, x, residual, weight, gate)
    tensors = _named(NormTensors, (x, residual, weight, gate))
    result = _native.flat_rms_norm(tensors, options, inplace=False, guard=True)
    return _torch._rms_norm(tensors, options) if result is NotImplemented else result


def rope(q: Operand, k: Operand, table: Any, turn: tuple[Any, ...], *cache: Any) -> Any:
    """`turn` is the end of `RopeOptions`. `cache` is v, the keys, values, slots and the layout."""
    (q_raw, (q_weight, q_eps, q_form)), (k_raw, (k_weight, k_eps, k_form)) = q, k
    values = q_raw, k_raw, q_weight, k_weight, table.cos, table.sin, None, None, None
    options = _named(RopeOptions, (q_eps, q_form, k_eps, k_form) + turn)  # noqa: RUF005
    if cache:
        v, keys, stored, slots, layout = cache
        appended = _named(AppendTensors, (v, None, keys, stored, slots, None, None))
        named = _named(RopeTensors, values), options, appended, layout
        result = _native.flat_rope_append(*named, inplace=False, guard=True)
        return _torch._rope_append(*named, Serving()) if result is NotImplemented else result
    if is_grad_enabled():
        return _record_rope(options, *values)
    tensors = _named(RopeTensors, values)
    result = _native.flat_rope(tensors, options, inplace=False, guard=True)
    return _torch._rope(tensors, options) if result is NotImplemented else result
