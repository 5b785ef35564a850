"""Registers the named operators as `torch.ops.ropekit.*`, for tensors that need the dispatcher.

Each takes its inputs, then its attributes. One with several outputs also takes a mask of the wanted
ones, and returns a list. None has a gradient: asking for one is an error.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch

from ropekit import _native
from ropekit._torch.from_numpy import as_tensor
from ropekit._torch.registry import below_autograd, define, has_tangent
from ropekit.ops._query import Schema, describe, schemas

_TYPES = {int: "int", float: "float", str: "str", tuple: "int[]"}
_SEVERAL_OUTPUTS = {name for name, schema in schemas().items() if len(schema.outputs) > 1}
_INPUTS = {name: schema.inputs for name, schema in schemas().items()}
_WRITTEN_INPUT = {
    name: schema.inputs.index(written)
    for name, schema in schemas().items()
    for written in schema.written_inputs
}


def run(name: str, inputs: tuple[Any, ...], attributes: tuple[Any, ...], outputs: int) -> Any:
    operator = getattr(torch.ops.ropekit, name).default
    inputs = tuple([as_tensor(_INPUTS[name][i], value) for i, value in enumerate(inputs)])
    if name in _SEVERAL_OUTPUTS:
        results = operator(*inputs, *attributes, outputs)
        return results[0] if outputs == 1 else tuple(results)
    result = operator(*inputs, *attributes)
    return inputs[_WRITTEN_INPUT[name]] if name in _WRITTEN_INPUT else result


def _refuse_gradient(name: str) -> NoReturn:
    raise NotImplementedError(
        f"ropekit.ops.{name} has no gradient: train with ropekit.rope and ropekit.rms_norm, or call"
        " it under torch.no_grad()"
    )


class _WithoutGradient(torch.autograd.Function):
    """Lets inference run on parameters, and fails if a gradient ever comes back."""

    @staticmethod
    def forward(context: Any, name: str, operator: Any, *arguments: Any) -> Any:
        context.operator_name = name
        result = operator(*arguments)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        _refuse_gradient(context.operator_name)


class _Operator:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.name = schema.name
        self.inputs = [name for name in schema.inputs if name not in schema.attributes]
        self.several = self.name in _SEVERAL_OUTPUTS
        self.writes = self.name in _WRITTEN_INPUT

    def register(self) -> None:
        host_inputs = self.schema.host_inputs
        define(self.signature(), self.native, self.fake, self.differentiate, host_inputs)

    def signature(self) -> str:
        def tensor(name: str) -> str:
            if name in self.schema.written_inputs:
                return f"Tensor(a!) {name}"
            return f"Tensor? {name}" if name in self.schema.optional_inputs else f"Tensor {name}"

        arguments = [tensor(name) for name in self.inputs]
        arguments += [f"{_TYPES[type(v)]} {name}" for name, v in self.schema.attributes.items()]
        arguments += ["int outputs"] if self.several else []
        result = "()" if self.writes else "Tensor[]" if self.several else "Tensor"
        return f"{self.name}({', '.join(arguments)}) -> {result}"

    def split(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
        inputs, rest = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        return (inputs, rest[:-1], rest[-1]) if self.several else (inputs, rest, 1)

    def returned(self, results: list[torch.Tensor]) -> Any:
        return None if self.writes else results if self.several else results[0]

    def native(self, arguments: Any, *, inplace: bool, guard: bool) -> Any:
        result = _native.run_op(self.name, *self.split(arguments), guard)
        if result is NotImplemented:
            return result
        return self.returned(list(result) if isinstance(result, tuple) else [result])

    def fake(self, arguments: Any) -> Any:
        inputs, attributes, outputs = self.split(arguments)
        described = [describe(tensor) for tensor in inputs]
        *_, results = _native.query_op(self.name, described, attributes, outputs, False, True)
        first = inputs[0]

        def size(factor: int, axes: int) -> Any:
            if factor < 0:
                return torch.library.get_ctx().new_dynamic_size()
            return factor * math.prod(n for i, n in enumerate(first.shape) if axes >> i & 1)

        tensors = [
            first.new_empty([size(*extent[1:]) for extent in extents], dtype=getattr(torch, dtype))
            for dtype, extents in filter(None, results)
        ]
        return self.returned(tensors)

    def differentiate(self, arguments: Any) -> Any:
        operator = getattr(torch.ops.ropekit, self.name).default
        if self.name.startswith("is_"):  # a predicate's result is bool, which has no gradient
            return below_autograd(operator, *arguments)
        if self.writes or has_tangent(arguments):
            _refuse_gradient(self.name)
        result = _WithoutGradient.apply(self.name, operator, *arguments)
        return list(result) if self.several else result


for _schema in schemas().values():
    _Operator(_schema).register()
