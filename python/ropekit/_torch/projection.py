"""The projection's operators. Saved programs name these schemas, so none may change.

An operator takes any number of tokens, so that a compiled graph need not know how many there are.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ropekit import _native, _unfused
from ropekit._arguments import Cache, Norm
from ropekit._torch.arguments import NO_NORM, Maybe, flag, split_append, split_norm
from ropekit._torch.from_numpy import as_tensor
from ropekit._torch.library import ANY_CACHE, ANY_ROTATION, new_q_dtype
from ropekit._torch.registry import define

_NORM = "Tensor? x_weight, float x_eps, int x_form"
_LINEARS = "Tensor weight, Tensor? bias, Tensor? gate, Tensor? gate_bias, str activation"


def _norm(a: Any) -> Norm | None:
    flags = {name: bool(a.x_form & bit) for name, bit in _native.NORM_FLAGS.items()}
    return None if a.x_form == NO_NORM else Norm(a.x_weight, a.x_eps, **flags)


def _project(a: Any, *, inplace: bool, guard: bool) -> Any:
    if (result := _native.flat_project(a, inplace=inplace, guard=guard)) is not None:
        return result
    linears = (a.weight, a.bias), (a.gate, a.gate_bias)
    return _unfused.project(a.x, _norm(a), *linears, a.activation, a.residual, inplace)


def _project_append(a: Any, *, inplace: bool, guard: bool) -> Any:
    if (result := _native.flat_project_append(a, guard=guard)) is not None:
        return result
    append = partial(_native.flat_rope_append, a, inplace=False, guard=False)
    linears = (a.wq, a.wk, a.wv), (a.bq, a.bk, a.bv)
    return _unfused.project_append(a.x, _norm(a), *linears, (a.k_cache, a.v_cache), append)


def _fake_q(a: Any) -> Any:
    width = a.k_cache.shape[-1]
    return a.x.new_empty(
        (*a.x.shape[:-1], a.wq.shape[0] // width, width), dtype=new_q_dtype(a, a.x.dtype)
    )


def _refuse_gradient(arguments: Any) -> NoReturn:
    raise RuntimeError(
        "ropekit's projections have no gradient, but an input requires one, as a module's weights "
        "do: call them under torch.no_grad() or torch.inference_mode()"
    )


define(
    f"project(Tensor x, {_NORM}, {_LINEARS}, Tensor? residual) -> Tensor",
    _project,
    lambda a: a.x.new_empty((*a.x.shape[:-1], a.weight.shape[0])),
    _refuse_gradient,
    check=_native.flat_project,
)
define(
    f"project_(Tensor x, {_NORM}, {_LINEARS}, Tensor(a!) residual) -> ()",
    _project,
    differentiate=_refuse_gradient,
    check=_native.flat_project,
)
define(
    f"project_append(Tensor x, {_NORM}, Tensor wq, Tensor wk, Tensor? wv, Tensor? bq, Tensor? bk, "
    f"Tensor? bv, {ANY_ROTATION}, {ANY_CACHE}) -> Tensor",
    _project_append,
    _fake_q,
    _refuse_gradient,
    check=_native.flat_project_append,
)


def _input(x: Tensor, norm: Norm | None) -> tuple[Any, ...]:
    weight, eps, form = split_norm("norm", norm)
    return as_tensor("x", x), as_tensor("norm.weight", weight), eps, form


def _tensors(names: tuple[str, ...], values: Any) -> list[Any]:
    return [as_tensor(name, values[name]) for name in names]


def _fields(tensors: Any, first: int) -> list[Any]:
    return [as_tensor(name, getattr(tensors, name)) for name in tensors._fields[first:]]


def project(x: Tensor, weight: Tensor, **options: Any) -> Any:
    linears = as_tensor("weight", weight), *_tensors(("bias", "gate", "gate_bias"), options)
    residual = as_tensor("residual", options["residual"])
    arguments = *_input(x, options["norm"]), *linears, options["activation"], residual
    if not flag("inplace", options["inplace"]):
        return torch.ops.ropekit.project.default(*arguments)
    if residual is None:
        raise ValueError("inplace needs a residual to put the result in")
    torch.ops.ropekit.project_.default(*arguments)
    return residual


def project_append(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Maybe,
    table: Any,
    positions: Any,
    cache: Cache,
    **options: Any,
) -> Any:
    weights = as_tensor("wq", wq), as_tensor("wk", wk), as_tensor("wv", wv)
    # These start with q and k, and with v, which do not exist yet.
    rotated, rotation, appended, append_options, serving = split_append(
        x, None, None, table, positions, cache, options
    )
    return torch.ops.ropekit.project_append.default(
        *_input(x, options["norm"]),
        *weights,
        *_tensors(("bq", "bk", "bv"), options),
        *_fields(rotated, 2),
        *rotation,
        *_fields(appended, 1),
        *append_options,
        as_tensor("q_scale", serving.q_scale),
        *serving[1:],
    )
