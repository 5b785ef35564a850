"""The named operators under torch.compile, for the forms that `cases` has.

As in `benchmarks.peers`, each token's row of the table is gathered outside the timed call.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.operators.cases import WIDTH, Case
from benchmarks.peers.formulas import Rotation, inverse_rms, normalise
from benchmarks.peers.pytorch import compile_once

Outputs = tuple[Tensor, ...]


def _rotary(x: Tensor, rotation: Rotation) -> Outputs:
    if x.ndim == 4:
        return (rotation(x.transpose(1, 2)).transpose(1, 2),)
    return (rotation(x.unflatten(-1, (-1, WIDTH))).flatten(-2),)


def _rotary_stride(x: Tensor, sin: Tensor, cos: Tensor, out: Tensor) -> Outputs:
    width = cos.shape[-1]
    a, b = x[..., -width:].chunk(2, -1)
    out[..., -width:] = x[..., -width:] * cos + torch.cat([-b, a], -1) * sin.roll(width // 2, -1)
    return (out,)


def _norm(x: Tensor, norm: rk.Norm, rotation: Rotation | None, options: dict[str, Any]) -> Outputs:
    y = normalise(x, norm)
    first = y if rotation is None else rotation(y).flatten(-2)
    if options.get("return_inv_std_var"):
        return first, inverse_rms(x, norm)
    wide = options.get("return_normalized") or options.get("return_fp32")
    return (first, y.float()) if wide else (first,)


def _skip_norm(x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None) -> Outputs:
    total = x + skip if bias is None else x + skip + bias
    return normalise(total, rk.Norm(gamma, 1e-12)), total


def _predicate(test: Any, x: Tensor) -> Outputs:
    return (test(x.half() if x.dtype == torch.float8_e5m2 else x),)


def _rotation(case: Case, ids: Tensor | None, cos: Tensor, sin: Tensor) -> Rotation:
    case.prepared = case.prepared or _gather(case.options, ids, cos, sin)
    rotation: Rotation = case.prepared
    return rotation


def _gather(options: dict[str, Any], ids: Tensor | None, cos: Tensor, sin: Tensor) -> Rotation:
    if sections := options.get("mrope_section"):
        assert ids is not None
        axes = list(rk.axis_map(sections, interleaved=bool(options.get("mrope_layout"))))
        index = ids[axes].movedim(0, -1), torch.arange(len(axes), device=ids.device)
        cos, sin = (table[index] * options.get("scale", 1) for table in (cos, sin))
    elif ids is not None:
        cos, sin = cos[ids], sin[ids]
    pairing = "interleaved" if options.get("interleaved") else "half"
    return Rotation(cos, sin, pairing, alone="input_width" not in options)


def _statement(case: Case, x: Tensor, *rest: Tensor) -> partial[Outputs]:
    options = case.options
    match case.name:
        case "rotary_embedding":
            return partial(_rotary, x, _rotation(case, (*rest, None)[2], *rest[:2]))
        case "contrib_rotary_embedding" | "m_rotary_embedding":
            ids = rest[0] if rest[0].ndim > 1 else rest[0] + torch.arange(x.shape[1]).to(x.device)
            return partial(_rotary, x, _rotation(case, ids, *rest[1:]))
        case "rotary_stride":
            sin, cos = (table[: x.shape[1], None] for table in rest[:2])
            return partial(_rotary_stride, x, sin, cos, rest[2])
        case "skip_simplified_layer_normalization":
            return partial(_skip_norm, x, *rest)
        case "is_nan" | "is_inf":
            return partial(_predicate, torch.isnan if case.name == "is_nan" else torch.isinf, x)
    x = x.narrow(-1, options.get("input_start", 0), options.get("input_width", x.shape[-1]))
    rotation = _rotation(case, *rest[1:]) if case.name == "rms_norm_rotary" else None
    return partial(_norm, x, rk.Norm(rest[0], 1e-6 if rotation else 1e-5), rotation, options)


def eager(case: Case, inputs: tuple[Tensor, ...]) -> partial[Outputs]:
    return _statement(case, *inputs)


def compiled(case: Case, inputs: tuple[Tensor, ...]) -> partial[Outputs]:
    statement = _statement(case, *inputs)
    return partial(compile_once(statement.func), *statement.args)
