"""Lets a compiler write a view of a graph's input in place, and in the right place.

Left to itself, torch rebuilds such a view at the storage offset that it traced, which Inductor 2.11
adds to the input's own. It copies the whole input if the view has another dtype, or if one call
writes two inputs of one storage, and may take that copy from the wrong offset.

So functionalisation gets the operator's `_in_base` twin, which takes each written tensor's base and
its place there. A base with a storage offset is *held*: `hold_` declares its write, before and
after the twin, which then need not. Saved programs name these schemas, so none may change.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._python_dispatch import _disable_current_modes

_WRITTEN = re.compile(r"(Tensor\(\w!\))\?? (\w+)")
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def written(schema: str) -> list[str]:
    return [name for _, name in _WRITTEN.findall(schema)]


def twin_schema(schema: str) -> str:
    """A place is which argument brings the base, the bytes from its start, sizes, and strides.

    A base is passed only once, or Inductor might compute it twice.
    """
    added = "".join(
        f", Tensor? {x}_held, SymInt[]? {x}_place, ScalarType? {x}_type" for x in written(schema)
    )
    optional = _WRITTEN.sub(r"\1? \2", schema)
    return optional.replace("(", "_in_base(", 1).replace(") ->", f"{added}) ->")


def with_views(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    """The operator's arguments, from its twin's. Those at the indices are written."""
    at = len(values) - 3 * len(indices)
    result, bases = list(values[:at]), {}
    for index in indices:
        held, place, dtype = values[at : (at := at + 3)]
        bases[index] = values[index] if held is None else held
        if place is not None:
            result[index] = _view(bases[place[0]], tuple(place), dtype)
    return result


def _view(base: Tensor, place: tuple[Any, ...], dtype: torch.dtype) -> Any:
    middle, size = len(place) // 2 + 1, dtype.itemsize
    shape, strides = place[2:middle], place[middle:]
    if type(base) is Tensor and base.dtype is dtype:  # a sixth of the time of `as_strided`
        return _reinterpret(base, shape, strides, place[1] // size)
    offset = (base.storage_offset() * base.itemsize + place[1]) // size
    return base.as_strided((0,), (1,), 0).view(dtype).as_strided(shape, strides, offset)


def _base(mode: Any, tensor: Any) -> Any:
    nearest = tensor if tensor._base is None else tensor._base
    return mode._storage_to_base.get(tensor.elem.untyped_storage(), nearest)


def _note_base(mode: Any, view: Any, types: Any, values: Any, keywords: Any) -> Any:
    """For the views that have no `_base`. In inference mode, torch keeps this note itself."""
    if hasattr(values[0], "elem") and (base := _base(mode, values[0])).is_base_tensor():
        mode._storage_to_base[base.elem.untyped_storage()] = base
    return mode.__torch_dispatch__(view, types, values, keywords)


def _hold(base: Tensor, source: Tensor, after: Tensor | None) -> None:
    """The two are one tensor, unless the compiler made a copy: too early, or at a wrong offset."""
    if base.data_ptr() != source.data_ptr():
        base.copy_(source)


def prepare(library: torch.library.Library) -> None:
    name = library.define("hold_(Tensor(a!) base, Tensor source, Tensor? after) -> ()")
    library.impl(name, _hold, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ropekit::{name}", lambda *_: None, lib=library)
    for view in "aten::view.dtype", "aten::detach":
        torch.library.register_torch_dispatch(view, FunctionalTensorMode, _note_base)


def _distance(tensor: Any, base: Any) -> Any:
    """In bytes. It is traced from the graph's sizes alone, as Inductor may move either offset."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    with _disable_current_modes():
        distance = tensor.storage_offset() * tensor.itemsize - base.storage_offset() * base.itemsize
    if not isinstance(distance, torch.SymInt):
        return distance
    formula, shapes = distance.node.expr, base.fake_mode.shape_env
    sizes = {x: shapes.create_symintnode(x, hint=None) for x in formula.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, sizes, formula)


def _place(tensor: Any, base: Any, slot: int) -> tuple[list[Any], torch.dtype]:
    # A wrapper keeps the layout that it had before any write. Its present value may have another.
    tensor, base = tensor.from_functional(), base.from_functional()
    return [slot, _distance(tensor, base), *tensor.shape, *tensor.stride()], tensor.dtype


def rule(twin: Any, indices: Sequence[int]) -> Callable[..., Any]:
    """What `FunctionalTensorMode` does with the operator."""

    def functionalise(mode: Any, operator: Any, types: Any, values: Any, _: Any) -> Any:
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        def call(function: Any, *arguments: Any) -> Any:
            return mode.__torch_dispatch__(function, types, arguments)

        if not all(values[i] is None or hasattr(values[i], "elem") for i in indices):
            return call(operator, *values)  # a subclass, which unwraps itself first
        bases = {i: _base(mode, values[i]) for i in indices if values[i] is not None}
        shifted = dict.fromkeys(
            x for x in bases.values() if not statically_known_true(x.storage_offset() == 0)
        )
        if not shifted and all(values[i] is base for i, base in bases.items()):
            return call(operator, *values)
        # The twin declares at least one write, which orders the later holds after it.
        declared = min(bases.values(), key=shifted.__contains__)
        slots = {base: i for i, base in reversed(bases.items())}
        arguments = list(values)
        for i in indices:
            base = bases.get(i)
            brought = base if slots.get(base) == i else None
            is_held = base in shifted and base is not declared
            arguments[i], held = (None, brought) if is_held else (brought, None)
            place = (None, None) if base is None else _place(values[i], base, slots[base])
            arguments += held, *place
        for base in shifted:
            call(torch.ops.ropekit.hold_.default, base, base, None)
        result = call(twin, *arguments)
        for base in shifted:
            if base is not declared:
                call(torch.ops.ropekit.hold_.default, base, base, declared)
        return result

    return functionalise
