"""Writes down the operators that a model's code calls, and stops at what a replay would miss."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from ropekit.hf._decode.program import STATE, Constant, Eager, Leaf, Node, Ref, flat, mapped
from ropekit.hf._decode.snapshot import Snapshot

aten = torch.ops.aten
_READS_BACK = "a step reads a value back from the device"


def _storage(x: Tensor) -> StorageWeakRef:
    """A weak reference holds no data, but keeps a later storage from taking the same identity."""
    return StorageWeakRef(x.untyped_storage())


def _require_replayable(op: Any, args: dict[str, Any]) -> None:
    indices = flat([args.get("indices")], Tensor)
    by_position = op is aten.index.Tensor and all(x.dtype.itemsize > 1 for x in indices)
    if torch.Tag.data_dependent_output in op.tags or (
        torch.Tag.dynamic_output_shape in op.tags and not by_position
    ):
        raise Eager(_READS_BACK)
    if torch.Tag.nondeterministic_seeded in op.tags and args.get("dropout_p") != 0:
        raise Eager("a step draws random numbers, as dropout does")
    if "c10d" in op.namespace:
        raise Eager("a step talks to other processes")


class Recorder(TorchDispatchMode):
    sees_ropekit = True  # the patcher gives any other mode the model's own code

    def __init__(self, snapshot: Snapshot, state: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.paused = False
        self._snapshot, self._device = snapshot, state.device
        self._numbers = itertools.count()
        self._storages: dict[StorageWeakRef, Hashable] = {_storage(state): STATE}
        for place, tensor in enumerate(snapshot.tensors):
            if tensor.device == state.device:
                self._storages.setdefault(_storage(tensor), Leaf(place))

    def name(self, x: Tensor, storage: Hashable) -> Ref:
        self._storages[_storage(x)] = storage
        return Ref.of(storage, x)

    def ref(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.is_conj() or x.is_neg():
            raise Eager("a step reads a conjugate or negative view")
        unknown = "a tensor that is not the model's, or is on another device"
        return Ref.of(self._storages.get(_storage(x), unknown), x)

    def add(self, op: Any, args: dict[str, Any], results: Any, writes: tuple[Any, ...]) -> None:
        refs = {name: mapped(self.ref, value) for name, value in args.items()}
        made = [
            None if _storage(x) in self._storages else self.name(x, next(self._numbers))
            for x in flat([results], Tensor)
        ]
        self.nodes.append(Node(op, refs, made, writes))

    def _overwrites_frequencies(self, op: Any, args: dict[str, Any]) -> bool:
        """LongRoPE picks its frequencies anew in each step, and keeps them in a buffer."""
        if op is not aten.copy_.default:
            return False
        old, new = self.ref(args["self"]), self.ref(args["src"])
        return (
            isinstance(old.storage, Leaf)
            and self._snapshot.names[old.storage.place].endswith("inv_freq")
            and old.layout() == new.layout()
            and not any(old.storage in node.reads() for node in self.nodes)
        )

    def __torch_dispatch__(self, op: Any, types: Any, values: Any = (), named: Any = None) -> Any:
        named = named or {}
        if self.paused:
            return op(*values, **named)
        schema = op._schema.arguments
        args = dict(zip((each.name for each in schema), values, strict=False)) | named
        tensors = list(flat(args.values(), Tensor))
        if any(map(is_traceable_wrapper_subclass, tensors)):
            return NotImplemented  # the subclass then calls operators on the tensors in it
        _require_replayable(op, args)
        if op is aten.lift_fresh.default:
            self.add(aten.clone.default, {"self": Constant(values[0].clone())}, values[0], ())
            return values[0]
        if self._overwrites_frequencies(op, args):
            self.name(args["self"], self.ref(args["src"]).storage)
            return op(*values, **named)
        written = (args.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write)
        reshapes = torch.Tag.inplace_view in op.tags
        writes = () if reshapes else tuple(self.ref(x).storage for x in flat(written, Tensor))
        if not all(type(storage) is int for storage in writes):
            raise Eager("a step changes a tensor that outlasts it")
        results = op(*values, **named)
        outputs = list(flat([results], Tensor))
        if any(x.device != self._device for x in outputs) and any(x.is_cuda for x in tensors):
            raise Eager(_READS_BACK)
        read = set(map(_storage, tensors))
        if writes or not all(_storage(x) in read for x in outputs):
            self.add(op, args, results, writes)
        return results
