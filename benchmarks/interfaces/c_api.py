"""Calls libropekit through ctypes, with arguments and outputs made beforehand, as C code would."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import Structure, addressof, c_float, c_int32, c_int64, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ropekit as rk
from benchmarks.common.harness import Call
from benchmarks.workloads import EPS, Buffers, HiddenBuffers, LayerBuffers


def _struct(pointers: str = "", **others: Any) -> Any:
    """A struct of ropekit.h: some pointers, and then other fields."""
    fields = [*((name, c_void_p) for name in pointers.split()), *others.items()]
    return type("Struct", (Structure,), {"_fields_": fields})


Context = _struct("stream parallel_for pool", threads=c_int32, errors=c_void_p)
Norm = _struct("weight", eps=c_float, flags=c_int32)
NormArgs = _struct("x out", norm=Norm, residual=c_void_p, sum=c_void_p)
Positions = _struct("ids starts cu_seqlens axis_map", axis_map_size=c_int64)
Rotation = _struct("cos sin", positions=Positions, offset=c_int64, options=c_int32 * 4)
Cache = _struct("k v slots k_scale v_scale", layout=c_int32)
Operand = _struct("input out norm")
RopeArgs = _struct(q=Operand, k=Operand, v=Operand, rotation=Rotation, cache=c_void_p)

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

Address = Callable[[Any], int | None]


def _rope(buffers: LayerBuffers, at: Address) -> tuple[Structure, Any]:
    layer, (q, k, *v), table = buffers.layer, buffers.inputs, buffers.table
    outputs = [x if layer.inplace else torch.empty_like(x) for x in (q, k)]
    q_norm, k_norm = (norm and at(Norm(at(norm.weight), norm.eps)) for norm in buffers.norms)
    arguments = RopeArgs(
        q=Operand(at(q), at(outputs[0]), q_norm),
        k=Operand(at(k), None if layer.cache else at(outputs[1]), k_norm),
        rotation=Rotation(at(table.cos), at(table.sin), Positions(at(buffers.positions))),
    )
    if layer.cache:
        cache = buffers.cache
        arguments.v.input = at(v[0])
        arguments.cache = at(Cache(at(cache.k), at(cache.v), at(cache.slots)))
    return arguments, outputs[0] if layer.cache else outputs


def _rms_norm(buffers: HiddenBuffers, at: Address) -> tuple[Structure, Any]:
    x, residual = buffers.x, buffers.residual
    out, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    arguments = NormArgs(at(x), at(out), Norm(at(buffers.weight), EPS), at(residual), at(total))
    return arguments, out if total is None else (out, total)


def ropekit(buffers: Buffers) -> Call:
    """For workloads with the default options."""
    library = ctypes.PyDLL(rk._native.__file__)
    library.rk_last_error.restype = ctypes.c_char_p
    kept: list[Any] = []

    def at(value: Tensor | Structure | None) -> Any:
        if value is None:
            return None
        kept.append(value.__dlpack__() if isinstance(value, Tensor) else value)
        if isinstance(value, Tensor):
            return _capsule_pointer(kept[-1], b"dltensor")
        return addressof(value)

    if isinstance(buffers, LayerBuffers):
        function, (arguments, result) = library.rk_rope, _rope(buffers, at)
    else:
        assert isinstance(buffers, HiddenBuffers)
        function, (arguments, result) = library.rk_rms_norm, _rms_norm(buffers, at)
    context = Context(threads=torch.get_num_threads())
    run = partial(function, ctypes.byref(arguments), ctypes.byref(context))

    def call(_alive: object = kept) -> Any:
        if run():
            raise RuntimeError(library.rk_last_error().decode())
        return result

    return call
