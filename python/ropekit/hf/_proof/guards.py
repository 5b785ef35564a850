"""Records what a model's code reads, as a function that reads and checks the same things."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ropekit.hf._proof.terms import Graph, Mismatch

__all__ = ["Input", "Mismatch", "Size", "Trace", "source_of"]


class Input(NamedTuple):
    """A tensor that the code read."""

    variable: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]  # of ints and Sizes
    channels: tuple[int, ...]  # the shape of its ids: 1 for each axis of rows


class Trace:
    """One run of a model's code: the guard's lines, the tensors read and the formulas made."""

    def __init__(self, trial: bool) -> None:
        self.trial = trial
        self.graph = Graph()
        self.inputs: list[Input] = []
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._constants: dict[int, tuple[str, Any]] = {}

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def read(self, expression: str) -> str:
        """A variable of the guard that holds the expression's value."""
        if expression.isidentifier():
            return expression
        variable = self._variables.setdefault(expression, f"v{len(self._variables)}")
        self._lines[f"{variable} = {expression}"] = None
        return variable

    def unpack(self, expression: str, count: int) -> list[str]:
        """Likewise for each item. Another count fails the guard."""
        variable = self._variables.setdefault(f"*{expression}", f"v{len(self._variables)}")
        names = [f"{variable}_{index}" for index in range(count)]
        self._lines[f"[{', '.join(names)}] = {expression}"] = None
        return names

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def require_same(self, expression: str, value: Any) -> None:
        self.require(f"{expression} is {self.constant(value)}")

    def decide(self, condition: str, outcome: bool) -> bool:
        self.require(condition if outcome else f"not ({condition})")
        return outcome

    def guard(self) -> Any:
        tensors = "".join(f"{each.variable}, " for each in self.inputs)
        body = "".join(f"  {line}\n" for line in [*self._lines, f"return ({tensors})"])
        text = f"def guard(callee, arguments, keywords):\n try:\n{body} except Exception: pass"
        names = dict(self._constants.values())
        exec(compile(text, "<ropekit guard>", "exec"), names)
        return names["guard"]


def source_of(value: Any) -> str:
    return value.source if type(value) is Size else repr(value)


def _value_of(value: Any) -> Any:
    return value.value if type(value) is Size else value


def _arithmetic(sign: str, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) is float or sign == "/":
            return apply(other, int(self)) if reflected else apply(int(self), other)
        if type(other) not in (int, Size):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        source = f"({source_of(a)} {sign} {source_of(b)})"
        return Size(self.trace, apply(_value_of(a), _value_of(b)), source)

    return method


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) not in (int, float, bool, Size):
            return NotImplemented
        outcome = apply(self.value, _value_of(other))
        if self.source == source_of(other):
            return outcome
        return self.trace.decide(f"{self.source} {sign} {source_of(other)}", outcome)

    return method


class Size:
    """An int that follows the length of an axis, so that one proof serves every prompt length."""

    def __init__(self, trace: Trace, value: int, source: str) -> None:
        self.trace, self.value, self.source = trace, value, source

    def __index__(self) -> int:
        self.trace.require(f"{self.source} == {self.value}")
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__, __mod__ = _arithmetic("//", operator.floordiv), _arithmetic("%", operator.mod)
    __truediv__ = _arithmetic("/", operator.truediv)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
