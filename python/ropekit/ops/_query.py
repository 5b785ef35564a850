"""What operators there are, and what can be known of a call before it runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ropekit import _native
from ropekit._arguments import Array
from ropekit._table import dtype_spelling


@dataclass(frozen=True)
class Schema:
    """An operator's inputs, outputs and attributes (with their defaults), in ONNX's order.

    Attributes:
        onnx_domain: "" or "com.microsoft", or None where ONNX has no such operator.
        host_inputs: those that may be in host memory when the operator runs on a GPU.
    """

    name: str
    onnx_domain: str | None
    onnx_name: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    optional_inputs: tuple[str, ...]
    host_inputs: tuple[str, ...]
    written_inputs: tuple[str, ...]


@dataclass(frozen=True)
class Spec:
    """An array's dtype, such as "bfloat16", and its shape. None or a name is an unknown size."""

    dtype: Any
    shape: Sequence[int | str | None] | None = None


@dataclass(frozen=True)
class Answer:
    """Whether a call can run, and be replayed in a CUDA graph. Each "no" has its reason.

    Attributes:
        outputs: one for each of the schema's outputs; None if it is not wanted or not supported.
    """

    supported: bool
    reason: str
    capturable: bool
    capture_reason: str
    outputs: tuple[Spec | None, ...]


@functools.cache
def schemas() -> Mapping[str, Schema]:
    """Every operator, by name."""
    return {fields["name"]: Schema(**fields) for fields in _native.op_schemas()}


def describe(value: Any, constant: bool = False) -> tuple[str, list[int] | None, Any] | None:
    """An array or a Spec as the native query takes it."""
    if value is None:
        return None
    if not hasattr(value, "dtype"):
        raise TypeError(f"an input must be an array, a Spec or None, got {type(value).__name__}")
    dtype = dtype_spelling(value.dtype)
    shape = value.shape
    if shape is not None:
        shape = [int(size) if isinstance(size, int | np.integer) else -1 for size in shape]
    on_host = isinstance(value, np.ndarray | np.generic) or getattr(value, "is_cpu", False)
    return dtype, shape, value if constant and on_host else None


def query(
    name: str,
    *inputs: Array | Spec | None,
    device: str = "cpu",
    outputs: Iterable[int] = (0,),
    **attributes: Any,
) -> Answer:
    """Applies an operator's own checks to dtypes, attributes and shapes, and runs nothing.

    Args:
        inputs: in the schema's order. Only of host inputs (Range's) is an array's value read, and
            then it counts as a constant.
        device: "cpu" or "cuda".
        outputs: the indices of the wanted outputs.
    """
    if name not in schemas():
        raise ValueError(f"name must be one of {', '.join(schemas())}, got {name!r}")
    kind = str(device).partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}")
    schema = schemas()[name]
    if unknown := [key for key in attributes if key not in schema.attributes]:
        expected = ", ".join(schema.attributes) or "none"
        reason = f"{name}: unknown attribute {unknown[0]}; expected {expected}"
        return Answer(False, reason, False, reason, (None,) * len(schema.outputs))

    constants = {schema.inputs.index(host) for host in schema.host_inputs}
    supported, reason, capturable, capture_reason, results = _native.query_op(
        name,
        [describe(value, index in constants) for index, value in enumerate(inputs)],
        tuple(attributes.get(key, ...) for key in schema.attributes),
        sum(1 << index for index in set(outputs)),
        kind == "cuda",
        False,
    )
    specs = tuple(result and _spec(*result) for result in results)
    return Answer(supported, reason, capturable, capture_reason, specs)


def _spec(dtype: str, extents: list[tuple[int, int, int]] | None) -> Spec:
    if extents is None:
        return Spec(dtype)
    return Spec(dtype, tuple(None if size < 0 else size for size, _, _ in extents))
