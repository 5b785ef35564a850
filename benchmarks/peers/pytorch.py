"""Any workload as PyTorch does it, eagerly or compiled.

For every peer, whatever a model could prepare once for all its layers, such as each
token's row of the table, is prepared outside the timed call. ropekit is given no such help.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common.harness import Call
from benchmarks.peers import formulas
from benchmarks.workloads import EPS, Buffers, HiddenBuffers, LayerBuffers, ProjectedBuffers
from benchmarks.workloads.layer import BLOCK_SIZE
from ropekit import Norm
from testing.reference import REVERSED_PAIRING


def _index(buffers: LayerBuffers) -> tuple[Any, ...]:
    slots = buffers.slots[:-1] if buffers.pads else buffers.slots.view(buffers.leading)
    if buffers.layer.cache != "paged":
        size = buffers.cache.k.shape[2]
        return slots // size, slice(None), slots % size
    size = buffers.caches()[0].shape[1]
    if buffers.tokens == 1:  # Inductor joins two stores only if they share more than 8 bytes.
        return slots // size, slots % size
    return (slots,)


def _side_by_side(buffers: LayerBuffers) -> list[formulas.Destination]:
    """As rows of one tensor, because Inductor copies a cache that it is given as two views."""
    k, slots = buffers.caches()[0], buffers.slots[: buffers.tokens - buffers.pads, None]
    blocks, _, heads, width = k.shape
    rows = k.as_strided((2 * blocks * BLOCK_SIZE * heads, width), (width, 1))
    head = slots // BLOCK_SIZE * heads + torch.arange(heads, device=buffers.device)
    index = 2 * (head * BLOCK_SIZE + slots % BLOCK_SIZE)
    indices = buffers.once("indices", lambda: (index, index + 1))
    return [formulas.Destination(rows, (each,), buffers.cache.k_scale) for each in indices]


def destinations(buffers: LayerBuffers) -> list[formulas.Destination]:
    if buffers.layer.serving.arrangement == "side_by_side":
        return _side_by_side(buffers)
    cache, index = buffers.cache, buffers.once("index", partial(_index, buffers))
    caches = [x.flatten(0, 1) if len(index) == 1 else x for x in buffers.caches()]
    return [formulas.Destination(x, index, cache.k_scale) for x in caches]


def _rotation(buffers: LayerBuffers) -> formulas.Rotation:
    layer, (cos, sin) = buffers.layer, buffers.table_rows()
    if layer.backward:
        pairing = REVERSED_PAIRING[layer.pairing]
        return formulas.Rotation(cos, -sin, pairing, layer.offset, alone=True)
    alone = layer.norm is None and not layer.cache
    return formulas.Rotation(cos, sin, layer.pairing, layer.offset, alone)


def _layer(buffers: LayerBuffers) -> partial[Any]:
    layer, inputs, norms = buffers.layer, buffers.inputs, buffers.norms
    rotation = buffers.once("rotation", partial(_rotation, buffers))
    if layer.backward:
        pairs = zip(inputs, norms, strict=True)
        saved = [(x, formulas.inverse_rms(x, norm), norm) for x, norm in pairs if norm]
        if saved:
            return partial(formulas.rope_backward, buffers.upstream, saved, rotation)
        return partial(formulas.rope, buffers.upstream, norms, rotation)
    if not layer.cache:
        return partial(formulas.rope, inputs, norms, rotation)
    norms, caches = [*norms, buffers.v_norm], destinations(buffers)
    wanted = rotation if layer.serving.table else None
    return partial(formulas.rope_append, inputs, norms, wanted, caches, layer.serving.fp8_q)


def _gated(buffers: HiddenBuffers) -> partial[Any]:
    hidden, x, gate = buffers.hidden, buffers.x, buffers.gate
    first, group_size = hidden.gate == "first", hidden.group_size or hidden.width
    norm = formulas.GatedNorm(buffers.weight, EPS, first, group_size)
    if not hidden.backward:
        return partial(formulas.gated_norm, x, gate, norm)
    inverse = formulas.inverse_rms(norm.groups(x, gate), Norm(eps=EPS))
    return partial(formulas.gated_norm_backward, buffers.upstream, x, gate, inverse, norm)


def _hidden(buffers: HiddenBuffers) -> partial[Any]:
    if buffers.hidden.gate:
        return _gated(buffers)
    if not buffers.hidden.backward:
        return partial(formulas.rms_norm, buffers.x, buffers.weight, EPS, buffers.residual)
    norm = Norm(buffers.weight, EPS)
    saved = buffers.x, formulas.inverse_rms(buffers.x, norm), norm
    return partial(formulas.normalise_backward, buffers.upstream, *saved, buffers.residual)


def _projected(buffers: ProjectedBuffers) -> partial[Any]:
    x, weight = buffers.x, buffers.weight
    if buffers.residual is not None:
        return partial(formulas.project_residual, x, weight, buffers.residual)
    if buffers.layer is None:
        return partial(formulas.project_gate, x, weight, buffers.norm)
    heads = [heads for heads, _ in buffers.layer.layer.shapes]
    rest = _layer(buffers.layer).args[1:]
    return partial(formulas.project_append, x, weight, buffers.norm, heads, *rest)


def _statement(buffers: Buffers) -> partial[Any]:
    if isinstance(buffers, ProjectedBuffers):
        return _projected(buffers)
    if isinstance(buffers, LayerBuffers):
        return _layer(buffers)
    assert isinstance(buffers, HiddenBuffers)
    return _hidden(buffers)


def _fused_norm_backward(buffers: HiddenBuffers) -> Call:
    """What autograd calls for `F.rms_norm` on a GPU."""
    x, weight = buffers.x, buffers.weight
    inverse = torch.ops.aten._fused_rms_norm(x, weight.shape, weight, EPS)[1]
    arguments = buffers.upstream, x, weight.shape, inverse, weight, [True, True]

    def call() -> tuple[Tensor, Tensor]:
        dx, dweight = torch.ops.aten._fused_rms_norm_backward.default(*arguments)
        return dx if buffers.residual is None else dx.add_(buffers.residual), dweight

    return call


def eager(buffers: Buffers) -> Call:
    on_gpu = buffers.device == "cuda"
    if on_gpu and buffers.backward and isinstance(buffers, HiddenBuffers) and buffers.gate is None:
        return _fused_norm_backward(buffers)
    return _statement(buffers)


@cache
def compile_once(function: Any, combo_kernels: bool = False) -> Any:
    """Each size is compiled on its own, which gives the fastest code."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    options: Any = {"combo_kernels": combo_kernels}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def compiled(buffers: Buffers, combo_kernels: bool = False) -> Call:
    statement = _statement(buffers)
    return partial(compile_once(statement.func, combo_kernels), *statement.args)


def combined(buffers: Buffers) -> Call | None:
    """With Inductor's option, off by default, that makes one GPU kernel of those for q and k."""
    applies = buffers.device == "cuda" and isinstance(buffers, LayerBuffers)
    return compiled(buffers, combo_kernels=True) if applies else None
