"""Calls libropekit through ctypes, with arguments and outputs made beforehand, as C code would."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import Structure, addressof, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.common.harness import Call
from benchmarks.workloads import EPS, Buffers, HiddenBuffers, LayerBuffers, ProjectedBuffers


def _struct(pointers: str = "", **others: Any) -> Any:
    """A struct of the C API: some pointers, and then other fields."""
    fields = [*((name, c_void_p) for name in pointers.split()), *others.items()]
    return type("Struct", (Structure,), {"_fields_": fields})


Context = _struct("stream parallel_for pool", threads=c_int32, errors=c_void_p)
Workspace = _struct("data", bytes=c_size_t)
Norm = _struct("weight", eps=c_float, flags=c_int32)
NormArgs = _struct("x out", norm=Norm, residual=c_void_p, sum=c_void_p)
GatedNormArgs = _struct(norm=NormArgs, gate=c_void_p, group_size=c_int64, gate_first=c_int32)
Positions = _struct("ids starts cu_seqlens axis_map", axis_map_size=c_int64)
Rotation = _struct(
    "cos sin", positions=Positions, offset=c_int64, pairing=c_int32, options=c_int32 * 3
)
Cache = _struct("k v slots k_scale v_scale", layout=c_int32)
Serving = _struct("q_scale padding_slot", padded=c_int32)
Operand = _struct("input out norm")
RopeArgs = _struct(q=Operand, k=Operand, v=Operand, rotation=Rotation, cache=c_void_p)
AppendArgs = _struct(rope=RopeArgs, serving=Serving)
ProjectArgs = _struct("x out norm weight bias gate gate_bias residual", options=c_int32 * 2)
Linear = _struct("weight bias norm")
ProjectAppendArgs = _struct(
    "x out norm", linears=Linear * 3, rotation=Rotation, cache=Cache, serving=Serving, check=c_int32
)
PAIRING_NONE = 4

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

Address: TypeAlias = Callable[[Any], int | None]
Prepared: TypeAlias = tuple[str, list[Structure], Any]  # the function, its structs and its result


def _rotation(buffers: LayerBuffers, at: Address) -> Any:
    if not buffers.layer.serving.table:
        return Rotation(pairing=PAIRING_NONE)
    table, positions = buffers.table, Positions(at(buffers.positions))
    return Rotation(at(table.cos), at(table.sin), positions, buffers.layer.offset)


def _cache(buffers: LayerBuffers, at: Address) -> Any:
    cache = buffers.cache
    k, v = (x if x is None else x.view(buffers.layer.stored) for x in (cache.k, cache.v))
    return Cache(*map(at, (k, v, cache.slots, cache.k_scale, cache.v_scale)))


def _rope(buffers: LayerBuffers, at: Address) -> Prepared:
    layer, (q, k, *v) = buffers.layer, buffers.inputs
    outputs = [x if layer.inplace else torch.empty_like(x) for x in (q, k)]
    if layer.serving.fp8_q:
        outputs[0] = torch.empty_like(q, dtype=layer.stored)
    q_norm, k_norm = map(at, buffers.norms)
    arguments = RopeArgs(
        q=Operand(at(q), at(outputs[0]), q_norm),
        k=Operand(at(k), None if layer.cache else at(outputs[1]), k_norm),
        v=Operand(*map(at, v)),
        rotation=_rotation(buffers, at),
    )
    if not layer.cache:
        return "rk_rope", [arguments], outputs
    cache, arguments.cache = buffers.cache, at(_cache(buffers, at))
    padding = None if cache.padding_slot is None else c_int64(cache.padding_slot)
    serving = Serving(at(cache.k_scale if layer.serving.fp8_q else None), at(padding), cache.padded)
    return "rk_rope_append", [AppendArgs(arguments, serving)], outputs[0]


def _rms_norm(buffers: HiddenBuffers, at: Address) -> Prepared:
    hidden, x, residual = buffers.hidden, buffers.x, buffers.residual
    out, total = torch.empty_like(x), None if residual is None else torch.empty_like(residual)
    norm = NormArgs(at(x), at(out), Norm(at(buffers.weight), EPS), at(residual), at(total))
    gated = GatedNormArgs(norm, at(buffers.gate), hidden.group_size or 0, hidden.gate == "first")
    return "rk_gated_rms_norm", [gated], out if total is None else (out, total)


def _project(buffers: ProjectedBuffers, at: Address) -> Prepared:
    x, weights, layer = buffers.x, buffers.weights, buffers.layer
    if layer is None:
        out, gate = x.new_empty(len(x), len(weights[0])), weights[0] if weights[1:] else None
        tensors = x, out, buffers.norm, weights[-1], None, gate, None, buffers.residual
        return "rk_project", [ProjectArgs(*map(at, tensors))], out
    out = x.new_empty(layer.inputs[0].shape)
    parts = zip(weights, [*layer.norms, None], strict=True)
    linears = tuple(Linear(at(weight), None, at(norm)) for weight, norm in parts)
    arguments = ProjectAppendArgs(
        at(x), at(out), at(buffers.norm), linears, _rotation(layer, at), _cache(layer, at)
    )
    at(layer.projection)  # keeps it alive
    workspace = Workspace(layer.projection.data_ptr(), layer.projection.nbytes)
    return "rk_project_append", [arguments, workspace], out


def ropekit(buffers: Buffers) -> Call | None:
    """For workloads with the default arithmetic."""
    library = ctypes.PyDLL(rk._native.__file__)
    library.rk_last_error.restype = ctypes.c_char_p
    kept: list[Any] = []

    def at(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, rk.Norm):
            value = Norm(at(value.weight), value.eps)
        kept.append(value.__dlpack__() if isinstance(value, Tensor) else value)
        if isinstance(value, Tensor):
            return _capsule_pointer(kept[-1], b"dltensor")
        return addressof(value)

    if isinstance(buffers, LayerBuffers):
        name, structs, result = _rope(buffers, at)
    elif isinstance(buffers, HiddenBuffers):
        name, structs, result = _rms_norm(buffers, at)
    elif (
        isinstance(buffers, ProjectedBuffers) and buffers.tokens <= rk._native.MAX_PROJECTED_TOKENS
    ):
        name, structs, result = _project(buffers, at)
    else:
        return None
    context = Context(threads=torch.get_num_threads())
    run = partial(library[name], *map(ctypes.byref, [*structs, context]))
    workspace = structs[1] if structs[1:] else Workspace()
    size = workspace.bytes

    def call(_alive: object = kept) -> Any:
        workspace.bytes = size  # which a call that runs sets to 0
        if run():
            raise RuntimeError(library.rk_last_error().decode())
        return result

    return call
