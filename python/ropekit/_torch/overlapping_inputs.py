"""Ties a compiled graph to the storage offsets of written inputs that torch takes for overlapping.

Torch passes such inputs as one base, and rebuilds them at the offsets that it traced. Neither its
guards nor its cache's key hold those, so a call on another layer of a pool would write the first.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def guard(written: Iterable[Tensor | None]) -> None:
    """Does nothing unless Dynamo is tracing. It waits for the graph's end, to see every input."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    if translator := dynamo and getattr(dynamo.tls, "current_tx", None):
        for storage in {x.untyped_storage() for x in written if x is not None}:
            translator.output.add_graph_finalizer(partial(_guard, storage))


def _guard(storage: torch.UntypedStorage, module: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    offsets = vars(module).setdefault("ropekit_offsets", {})  # which puts them into the key
    inputs = {
        index: (each.source, each.fake_tensor)
        for index, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if (each := node.meta["grapharg"]).is_tensor
        and each.fake_tensor is not None
        and each.fake_tensor.untyped_storage() is storage
    }
    if len(inputs) < 2 or not offsets.keys().isdisjoint(inputs):
        return
    examples = [example for _, example in inputs.values()]
    with examples[0].fake_mode.shape_env.suppress_guards():
        if not torch._C._dynamo.guards.compute_overlapping_tensors(examples):
            return
        for index, (source, example) in inputs.items():
            offsets[index] = int(example.storage_offset())
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
