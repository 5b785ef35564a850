"""Types, symbolic shapes, and the contents of the small tensors that compute shapes.

The TorchScript exporter computes even constant sizes at run time, through operators whose values
ONNX's shape inference does not follow. Everything else is left to that inference.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from ropekit.onnx import _contrib
from ropekit.onnx._dims import Dim, Dims, Fact, broadcast, plain, reshaped, unknown_size
from ropekit.onnx._files import readable

_MAX_CONTENTS = 1024  # repeat_interleave's indices have two for each channel
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's tensor, unless it is computed, the caller may feed another, or it is away."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    tensor: ir.TensorProtocol | None
    if (
        node is not None
        and not node.domain
        and node.op_type == "Constant"
        and "value" in node.attributes
    ):
        # get_const_tensor would rename this tensor, which is part of the caller's ModelProto.
        tensor = node.attributes["value"].as_tensor()
    else:
        tensor = ir.convenience.get_const_tensor(value)
    if isinstance(tensor, ir.ExternalTensor):
        return readable(tensor, tensor.path) if tensor.base_dir else None
    return tensor


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.opsets = model.opset_imports
        self._facts: dict[ir.Value, Fact] = {}
        self._sizes: dict[str, Dim] = {}  # by the name that ONNX's inference sees
        self._divisors: set[Dim] = set()  # a Reshape to -1 beside these fails if one is 0
        self._lost: dict[ir.Value, ir.Node] = {}
        for node in ir.traversal.RecursiveGraphIterator(model.graph):
            self.infer(node)

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self._facts:
            self._facts[value] = _of_source(value)
        return self._facts[value]

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._facts[value] = fact

    def dims(self, value: ir.Value | None) -> Dims:
        """Empty for an unknown rank too."""
        return self[value].dims or ()

    def lost_at(self, value: ir.Value | None) -> ir.Node | None:
        """The node that could not be followed, if that is why the value's width is unknown."""
        return self._lost.get(value) if value else None

    def is_positive(self, dim: Dim) -> bool:
        """Whether the size is above 0 in every run that succeeds."""
        size = sympy.S(dim)
        return bool(size.subs({s: int(s in self._divisors) for s in size.free_symbols}) > 0)

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """The contents, if they are the same in every run."""
        contents = self[value].contents
        if contents is None or not all(isinstance(item, int) for item in contents.flat):
            return None
        return list(contents.ravel())

    def counts_from_0(self, steps: ir.Node) -> bool:
        """Whether a Range starts at 0 and goes up by 1."""
        return [*map(self.integers, steps.inputs[::2])] == [[0], [1]]

    def argument(self, node: ir.Node, index: int, name: str) -> list[int] | None:
        """What is the attribute `name` in older opsets, and input `index` in newer ones."""
        if name in node.attributes:
            return list(node.attributes[name].value)
        return self.integers(node.inputs[index]) if index < len(node.inputs) else None

    def infer(self, node: ir.Node) -> None:
        if node.op_type == "Constant":
            return
        given = [self[value] if value else None for value in node.inputs]
        found = _contrib.infer(node, given) or self._from_onnx(node)
        contents = None
        if not node.domain:
            # A graph that could not run has no facts; ONNX Runtime will say what is wrong with it.
            with contextlib.suppress(
                ValueError, OverflowError, IndexError, TypeError, ZeroDivisionError
            ):
                if (dims := self._dims(node)) is not None:
                    found[0] = Fact(found[0].dtype, dims)
                contents = self._contents(node)
        for value, fact in zip(node.outputs, found, strict=True):
            self._facts[value] = _completed(fact, value)
            if fact.dims is None and not _is_sized(self[value]):
                earlier = (self._lost[v] for v in node.inputs if v in self._lost)
                self._lost[value] = next(earlier, node)
            elif not _is_sized(self[value]):
                self._lost.update((value, self._lost[v]) for v in node.inputs if v in self._lost)
        bits = 32 if found[0].dtype == ir.DataType.INT32 else 64
        if contents is not None and contents.size <= _MAX_CONTENTS and _fit(contents, bits):
            items = np.array([plain(item) for item in contents.flat], object)
            self[node.outputs[0]] = Fact(
                found[0].dtype, contents.shape, items.reshape(contents.shape)
            )

    def _from_onnx(self, node: ir.Node) -> list[Fact]:
        """Unknown sizes are None."""
        unknown = [Fact()] * len(node.outputs)
        inputs = {value.name or "": value for value in node.inputs if value is not None}
        if node.domain or any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
            return unknown
        if any(self[value].dtype is None for value in inputs.values()):
            to = attribute(node, "to") if node.op_type == "Cast" else None
            return unknown if to is None else [Fact(ir.DataType(to))]
        data = {}
        for name, value in inputs.items():
            if (numbers := self.integers(value)) is not None:
                fact = self[value]
                data[name] = onnx.helper.make_tensor(
                    name, fact.dtype or 0, fact.dims or (), numbers
                )
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opsets[""]),
                ir.serde.serialize_node(node),
                {name: self._to_type(self[value]) for name, value in inputs.items()},
                data,
                opset_imports=[onnx.helper.make_opsetid("", self.opsets[""])],
            )
        except (
            ValueError,  # a size past 64 bits
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ):
            return unknown
        return [self._from_type(types.get(value.name or "")) for value in node.outputs]

    def _to_type(self, fact: Fact) -> onnx.TypeProto:
        shape = None
        if fact.dims is not None:
            shape = [dim if isinstance(dim, int) else _name(dim) for dim in fact.dims]
            self._sizes.update((_name(dim), dim) for dim in fact.dims if not isinstance(dim, int))
        return onnx.helper.make_tensor_type_proto(fact.dtype or 0, shape)

    def _from_type(self, proto: onnx.TypeProto | None) -> Fact:
        if proto is None or not proto.tensor_type.elem_type:
            return Fact()
        tensor = proto.tensor_type
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") else self._sizes.get(dim.dim_param)
            for dim in tensor.shape.dim
        )
        return Fact(ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None)

    def _dims(self, node: ir.Node) -> Dims | None:
        """The first output's, where they depend on symbolic contents or arithmetic."""
        facts = [self[value] for value in node.inputs]
        match node.op_type, facts:
            case "Reshape", [x, Fact(contents=np.ndarray() as target)]:
                dims = reshaped(x.dims, list(target), attribute(node, "allowzero", 0))
                if -1 in target:
                    self._divisors.update(d for d, t in zip(dims, target, strict=True) if t != -1)
                return dims
            case "Expand", [Fact(dims=tuple() as dims), Fact(contents=np.ndarray() as target)]:
                return broadcast(dims, tuple(target))
            case "Tile", [Fact(dims=tuple() as dims), Fact(contents=np.ndarray() as times)]:
                return tuple(plain(d * n) for d, n in zip(dims, times, strict=True))
            case "Range", [_, Fact(contents=np.ndarray() as limit), _]:
                from_0 = self.counts_from_0(node)
                return (limit.item(),) if from_0 and sympy.S(limit.item()).is_nonnegative else None
            case "Concat", [Fact(dims=tuple()), *_] if all(f.dims for f in facts):
                axis = attribute(node, "axis") % len(self.dims(node.inputs[0]))
                sizes = list(zip(*map(self.dims, node.inputs), strict=True))
                # The others must agree, so any will do: a number, or else the newest tensor's.
                agreed = [next((d for d in ds if isinstance(d, int)), ds[-1]) for ds in sizes]
                return (*agreed[:axis], plain(sum(sizes[axis])), *agreed[axis + 1 :])
            case "Slice", [Fact(dims=tuple() as dims), _, _, _, *_]:
                axes = self.integers(node.inputs[3])
                if axes is not None and any(self.integers(v) is None for v in node.inputs[1:3]):
                    cut = [axis % len(dims) for axis in axes]
                    return tuple(None if i in cut else dim for i, dim in enumerate(dims))
        return None

    def _contents(self, node: ir.Node) -> NDArray[Any] | None:
        if node.op_type == "Shape":
            dims = self[node.inputs[0]].dims
            span = slice(attribute(node, "start"), attribute(node, "end"))
            return None if dims is None else np.array(dims[span], object)
        arrays: list[Any] = [self[value].contents for value in node.inputs]
        if not arrays or any(array is None for array in arrays):
            return None
        if node.op_type in _ELEMENTWISE and np.broadcast(*arrays).size <= _MAX_CONTENTS:
            function = np.frompyfunc(_ELEMENTWISE[node.op_type], len(arrays), 1)
            return np.asarray(function(*arrays), object)
        x, axis = arrays[0], attribute(node, "axis", 0)
        numbers: list[Any] = [self.integers(value) for value in node.inputs]
        result: Any = None
        match node.op_type:
            case "Identity":
                result = x
            case "Cast" if attribute(node, "to") in (ir.DataType.INT64, ir.DataType.INT32):
                result = x
            case "Concat":
                result = np.concatenate(arrays, axis)
            case "Gather":
                result = np.take(x, arrays[1].astype(np.int64), axis)
            case "Unsqueeze":
                result = np.expand_dims(x, tuple(numbers[1]))
            case "Squeeze":
                result = x.squeeze(tuple(numbers[1]) if numbers[1:] else None)
            case "Reshape" if 0 not in numbers[1]:
                result = x.reshape(numbers[1])
            case "Slice" if x.ndim == 1 and numbers[4:] in ([], [[1]]):
                result = x[numbers[1][0] : numbers[2][0]]
            case "Transpose":
                result = x.transpose(attribute(node, "perm"))
            case "Range" if len(steps := range(*(n[0] for n in numbers))) <= _MAX_CONTENTS:
                result = steps
            case "ReduceMax" if len(arrays) == x.ndim == 1 and not attribute(
                node, "noop_with_empty_axes"
            ):
                result = [max(numbers[0])] if attribute(node, "keepdims", 1) else max(numbers[0])
            case "NonZero":
                result = np.nonzero(x.astype(np.int64))
            case "ConstantOfShape" if math.prod(numbers[0]) <= _MAX_CONTENTS:
                fill = attribute(node, "value")
                if fill is not None and fill.dtype in _INDEX_TYPES:
                    result = np.full(numbers[0], fill.numpy().item(), object)
        return None if result is None else np.asarray(result, object)


def _is_sized(fact: Fact) -> bool:
    return fact.dims is not None and all(isinstance(size, int) for size in fact.dims[-1:])


def _fit(contents: NDArray[Any], bits: int) -> bool:
    limit = 1 << (bits - 1)
    return all(not isinstance(item, int) or -limit <= item < limit for item in contents.flat)


def _divide(a: Dim, b: Dim) -> Dim:
    if not (isinstance(a, int) and isinstance(b, int) and a >= 0 and b >= 0):
        raise ValueError("rounds in a way that is not followed")
    return a // b


# An undecided comparison raises TypeError, which drops the contents.
_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Equal": lambda a, b: a == b if isinstance(a - b, int) else bool(sympy.Eq(a, b)),
    "Less": lambda a, b: bool(a < b),
    "Where": lambda condition, a, b: a if condition else b,
}


@functools.lru_cache(maxsize=4096)
def _name(dim: Dim) -> str:
    return str(sympy.srepr(dim))


def _of_source(value: ir.Value) -> Fact:
    tensor = constant(value)
    if tensor is None and value.const_value is None:
        return _completed(Fact(), value)
    if tensor is None:  # an initializer whose values are not to be read
        held = value.const_value
        assert held is not None
        return _completed(
            Fact(held.dtype, None if value.is_graph_input() else tuple(held.shape)), value
        )
    small = tensor.dtype in _INDEX_TYPES and tensor.size <= _MAX_CONTENTS
    contents = tensor.numpy().astype(np.int64).astype(object) if small else None
    return Fact(tensor.dtype, tuple(tensor.shape), contents)


def _completed(fact: Fact, value: ir.Value) -> Fact:
    """Fills what inference left open from what the model declares."""
    dtype = fact.dtype or (value.dtype if isinstance(value.type, ir.TensorType) else None)
    stated = None if value.shape is None else list(value.shape)
    if fact.dims is None and stated is None:
        return Fact(dtype)
    found = [None] * len(stated or ()) if fact.dims is None else fact.dims
    if stated is None or len(stated) != len(found):
        stated = [-1] * len(found)

    def size(dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else unknown_size()
        # Some exporters give every dynamic axis one name, which then says nothing.
        named = dim.value and stated.count(dim) == 1
        return sympy.Symbol(dim.value, integer=True, nonnegative=True) if named else unknown_size()

    return Fact(
        dtype, tuple(size(s) if f is None else f for f, s in zip(found, stated, strict=True))
    )
