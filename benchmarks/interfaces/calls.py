"""For each interface, ropekit's call and its peers' calls on one workload, all of them checked."""

from __future__ import annotations

import copy
import dataclasses
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import from_dlpack

from benchmarks.common.harness import Call
from benchmarks.common.timing import OURS
from benchmarks.interfaces import c_api
from benchmarks.kernels.compare import CONTENDERS, checked
from benchmarks.peers import COMBINED, COMPILED, EAGER, available, pytorch
from benchmarks.peers.serving import Contender
from benchmarks.workloads import (
    EPS,
    Buffers,
    HiddenBuffers,
    LayerBuffers,
    assert_near,
    verify,
)
from benchmarks.workloads.layer import PLAIN, side_by_side

Calls: TypeAlias = dict[str, Call]

DIFFERENTIABLE = (OURS, EAGER, COMPILED, COMBINED, "Liger")


def from_c(buffers: Buffers) -> Calls:
    """None of the peers has a C interface."""
    return checked(buffers, {OURS: c_api.ropekit})


def _is_plain(buffers: Buffers) -> bool:
    """Neither an engine's cache nor an fp32 residual."""
    if isinstance(buffers, HiddenBuffers):
        return not buffers.hidden.fp32_residual
    return not isinstance(buffers, LayerBuffers) or buffers.layer.serving == PLAIN


def _as_arrays(value: Any) -> Any:
    """With NumPy's arrays in place of tensors, or CuPy's on a GPU."""
    if isinstance(value, Tensor):
        return value.numpy() if value.is_cpu else importlib.import_module("cupy").asarray(value)
    if isinstance(value, list):
        return list(map(_as_arrays, value))
    if isinstance(value, Buffers):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("ropekit"):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return value
    result = copy.copy(value)
    for name in names:
        setattr(result, name, _as_arrays(getattr(value, name)))
    return result


def _numpy_norm(x: Any, weight: Any) -> Any:
    result = x / np.sqrt(np.vecdot(x, x) / x.shape[-1] + EPS)[..., None]
    result *= weight
    return result


def _numpy_hidden(arrays: HiddenBuffers) -> Any:
    if arrays.residual is None:
        return _numpy_norm(arrays.x, arrays.weight)
    total = arrays.x + arrays.residual
    return _numpy_norm(total, arrays.weight), total


def _numpy_layer(arrays: LayerBuffers, cos: Any, sin: Any) -> Any:
    results = []
    for x, norm in zip(arrays.inputs, arrays.norms, strict=False):
        halves = (_numpy_norm(x, norm.weight) if norm else x).reshape(*x.shape[:-1], 2, -1)
        rotated = halves * cos
        rotated += halves[..., ::-1, :] * sin
        results.append(rotated.reshape(x.shape))
    if not arrays.layer.cache:
        return results
    for cache, x in (arrays.cache.k, results[1]), (arrays.cache.v, arrays.inputs[2]):
        cache.reshape(-1, *x.shape[1:])[arrays.slots] = x
    return results[0]


def from_arrays(buffers: Buffers) -> Calls:
    """NumPy is the peer for the plain norm and pass. Neither library has an fp8 of its own."""
    if isinstance(buffers, LayerBuffers) and buffers.layer.serving.fp8_q:
        return {}
    if buffers.device != "cpu" and not importlib.util.find_spec("cupy"):
        return {}
    arrays = _as_arrays(buffers)
    calls: Calls = {OURS: arrays.bind()}
    if buffers.device == "cpu" and _is_plain(buffers):
        if isinstance(buffers, LayerBuffers):
            cos, sin = (x.numpy()[:, None, None] for x in buffers.table_rows())
            calls["NumPy"] = partial(_numpy_layer, arrays, cos, np.concatenate([-sin, sin], -2))
        elif isinstance(buffers, HiddenBuffers) and buffers.gate is None:
            calls["NumPy"] = partial(_numpy_hidden, arrays)
    for name, call in calls.items():
        verify(buffers, partial(lambda f: tree_map(from_dlpack, f()), call), name == OURS)
    return calls


def _eager(buffers: Buffers) -> dict[str, Contender]:
    names = OURS, *available(buffers.device)
    return {name: CONTENDERS[name] for name in names if COMPILED not in name}


def _run(buffers: Buffers) -> Any:
    """A compiled model splits a packed projection or cache inside the graph, as the peers do."""
    if isinstance(buffers, LayerBuffers) and buffers.layer.layout == "packed":
        cache = None
        if buffers.layer.serving.arrangement == "side_by_side":
            k, v = side_by_side(buffers.rows)
            cache = dataclasses.replace(buffers.cache, k=k, v=v)
        return buffers.bind(buffers.split(buffers.projection), cache)()
    return buffers.run()


def _compiled(buffers: Buffers) -> dict[str, Contender]:
    def ours(buffers: Buffers) -> Call:
        return partial(pytorch.compile_once(_run), buffers)

    return {OURS: ours, COMPILED: pytorch.compiled, COMBINED: pytorch.combined}


def _inference(contenders: Callable[[Buffers], dict[str, Contender]], buffers: Buffers) -> Calls:
    return checked(buffers, contenders(buffers))


def _step(forward: Any, leaves: list[Tensor], upstream: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(forward(), leaves, upstream)


def _training(contenders: Callable[[Buffers], dict[str, Contender]], buffers: Buffers) -> Calls:
    """Forward and backward, with the gradients of the weights."""
    if isinstance(buffers, HiddenBuffers) and _is_plain(buffers):
        inputs = buffers.x, buffers.residual, buffers.gate, buffers.weight
        leaves = [x for x in inputs if x is not None]
    elif not isinstance(buffers, LayerBuffers) or buffers.layer.inplace or buffers.layer.cache:
        return {}
    else:
        leaves = [*buffers.inputs, *(norm.weight for norm in buffers.norms if norm)]
    upstream = list(map(torch.randn_like, tree_leaves(buffers.run())))
    for leaf in leaves:
        leaf.requires_grad_()

    def check(buffers: Buffers, forward: Call, _: bool) -> None:
        expected = [x.clone() for x in _step(pytorch.eager(buffers), leaves, upstream)]
        for actual, wanted in zip(_step(forward, leaves, upstream), expected, strict=True):
            assert_near(actual, wanted)

    differentiable = {name: f for name, f in contenders(buffers).items() if name in DIFFERENTIABLE}
    forwards = checked(buffers, differentiable, check)
    return {name: partial(_step, forward, leaves, upstream) for name, forward in forwards.items()}


def from_onnx_runtime(buffers: Buffers) -> Calls:
    from benchmarks.interfaces import onnx_runtime

    return onnx_runtime.calls(buffers)


INTERFACES: dict[str, Callable[[Buffers], Calls]] = {
    "C API": from_c,
    "NumPy or CuPy": from_arrays,
    "torch eager": partial(_inference, _eager),
    "torch eager, with backward": partial(_training, _eager),
    "torch.compile": partial(_inference, _compiled),
    "torch.compile, with backward": partial(_training, _compiled),
    "ONNX Runtime": from_onnx_runtime,
}
