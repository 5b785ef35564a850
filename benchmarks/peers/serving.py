"""What the kernels of FlashInfer, vLLM and SGLang have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.common.harness import Call
from benchmarks.workloads import Buffers, HiddenBuffers, Layer, LayerBuffers
from benchmarks.workloads.layer import PLAIN

Contender = Callable[[Buffers], Call | None]
"""Takes one set of buffers, and returns the call that is timed on it, or None if it has none."""


def is_usual(layer: Layer) -> bool:
    """Libraries want rows of whole heads, rotated from their start after any plain norm."""
    forms = {"unit_offset", "across_heads", "after_rotation"}
    return (
        layer.layout in ("packed", "dense")
        and layer.offset == 0
        and layer.serving == PLAIN
        and "_to_" not in layer.pairing
        and len({width for _, width in layer.shapes}) == 1
        and not forms.intersection(layer.norm or ())
        and not (layer.fp8 or layer.v_norm or layer.batch > 1)
    )


def contender(
    on_layer: Callable[[LayerBuffers], Call | None],
    on_hidden: Callable[[HiddenBuffers], Call | None] = lambda _: None,
) -> Contender:
    """Offers the two functions only what these libraries do: usual forward passes in 16 bits."""

    def bind(buffers: Buffers) -> Call | None:
        if buffers.backward or buffers.fresh[0].dtype == torch.float32:
            return None
        if isinstance(buffers, HiddenBuffers):
            hidden = buffers.hidden
            unusual = hidden.unaligned or hidden.gate or hidden.fp32_residual
            return None if unusual else on_hidden(buffers)
        if not isinstance(buffers, LayerBuffers):
            return None
        layer = buffers.layer
        # They work in place, which would leave out the copy of the channels that do not rotate.
        spared = not layer.inplace and (layer.rotated or layer.width) < layer.width
        return on_layer(buffers) if is_usual(layer) and not spared else None

    return bind


def in_turn(steps: Sequence[Call], result: Any) -> Call:
    """For kernels that work in place, and so leave their `result` in known tensors."""

    def call() -> Any:
        for step in steps:
            step()
        return result

    return call


def layer_result(buffers: LayerBuffers) -> Any:
    return buffers.inputs[0] if buffers.layer.cache else buffers.inputs


def norm_weights(buffers: LayerBuffers) -> list[Any]:
    return [norm.weight for norm in buffers.norms if norm]


def joined_table(buffers: LayerBuffers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's cosines and then its sines, and the positions that look those rows up."""

    def make() -> tuple[Tensor, Tensor]:
        table = torch.cat(buffers.table_rows(), dim=1).to(dtype)
        return table, torch.arange(len(table), device=table.device)

    return buffers.once(f"joined table of {dtype}", make)
