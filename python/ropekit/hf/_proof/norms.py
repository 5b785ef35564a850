"""Compares a formula with ropekit's RMS norms."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ropekit import _native
from ropekit._torch.arguments import NormOptions
from ropekit.hf._proof.guards import Mismatch, Trace
from ropekit.hf._proof.symbols import DTYPES, Symbol
from ropekit.hf._proof.terms import Term

_NO = "it is not an RMS norm"
_ROUNDS = "it is an RMS norm, but rounds in a way that ropekit does not"


class NormForm(NamedTuple):
    """x, the weight and the gate are indices of a guard's tensors."""

    x: int
    weight: int | None
    gate: int | None
    options: NormOptions
    flags: int  # the same, as the pass takes them
    dtype: torch.dtype  # of the result: under autocast an fp32 weight may widen it
    packed: bool
    is_special: bool  # gated or grouped, so that it joins no other step

    def __str__(self) -> str:
        options = self.options
        x = "x * silu(z)" if options.gate_first else "x"
        text = f"{x} / rms"
        if self.weight is not None:
            text = f"{'round' * options.round_before_weight}({text}) * "
            text += "(1 + w)" if options.unit_offset else "w"
        text += " * silu(z)" if self.gate is not None and x == "x" else ""
        return text + (", in groups" if options.group_size else "")


def check_tensors(trace: Trace, indices: Iterable[int]) -> None:
    """That ropekit has kernels for these inputs."""
    devices = {trace.inputs[index].device for index in indices}
    if trace.trial:
        return
    if len(devices) > 1:
        raise Mismatch("its tensors are on several devices")
    device = devices.pop()
    gpu = _native.built_with_cuda() and torch.version.hip is None
    if device.type != "cpu" and not (device.type == "cuda" and gpu):
        raise Mismatch(f"this build has no kernel for {device.type}")


def has_layout(trace: Trace, result: Symbol, index: int) -> bool:
    """Whether each row of the result stands where the input's does."""
    source = trace.inputs[index]
    return result.ids.shape == source.channels and all(
        len(axis) == 1 and (index, dim) in axis[0].origins if axis else type(size) is int
        for dim, (axis, size) in enumerate(zip(result.axes, source.shape, strict=True))
    )


class _Reader:
    """Takes a formula apart from the outside in, noting each rounding that it passes."""

    def __init__(self, trace: Trace, width: int) -> None:
        self.trace, self.width = trace, width
        self.roundings: dict[str, list[torch.dtype]] = {}

    def bare(self, term: Term, place: str = "") -> Term:
        while term.operation == "round":
            source = term.operands[0]
            exact = (
                source.operation == "input" and self.trace.inputs[source.data].dtype is term.data
            )
            if place and not exact:
                self.roundings.setdefault(place, []).append(term.data)
            term = source
        return term

    def input(self, term: Term) -> int:
        term = self.bare(term, "inside")
        if term.operation != "input" or not np.array_equal(term.at, np.arange(self.width)):
            raise Mismatch(_NO)
        return int(term.data)

    def factor(self, term: Term, *operations: str) -> tuple[Term, Term] | None:
        """The factor of a product that is one of `operations`, and the other one."""
        orders = term.orders("mul")
        return next(((a, b) for a, b in orders if self.bare(a).operation in operations), None)

    def gated(self, term: Term) -> tuple[Term, int | None]:
        if found := self.factor(term, "silu"):
            return found[1], self.input(self.bare(found[0], "inside").operands[0])
        return term, None

    def number_plus(self, term: Term) -> tuple[float, Term]:
        for a, b in self.bare(term, "inside").orders("add"):
            if a.operation == "number":
                return float(a.data), b
        raise Mismatch(_NO)

    def source(self, term: Term) -> tuple[int, int | None]:
        x, gate = self.gated(self.bare(term, "inside"))
        return self.input(x), gate

    def statistic(self, term: Term, source: tuple[int, int | None]) -> tuple[float, int]:
        """The epsilon, and the length of a group."""
        eps, mean = self.number_plus(self.bare(term, "inside").operands[0])
        mean = self.bare(mean, "inside")
        if mean.operation != "mean" or not 0 <= eps < math.inf:
            raise Mismatch(_NO)
        size = mean.data.shape[1]
        (_, square), *others = self.trace.graph.terms(mean.data)
        square = self.bare(square, "inside")
        if (
            others
            or not np.array_equal(mean.at, np.arange(self.width) // size)
            or square.operation != "mul"
            or any(self.source(each) != source for each in square.operands)
        ):
            raise Mismatch(_NO)
        return eps, size


def match_norm(trace: Trace, result: Any) -> NormForm:
    if type(result) is not Symbol or result.dtype not in DTYPES:
        raise Mismatch(_NO)
    (_, term), *others = trace.graph.terms(result.ids)
    reader = _Reader(trace, result.ids.size)
    flags = dict.fromkeys(("divide", "round_before_weight", "unit_offset"), False)
    term, gate = reader.gated(reader.bare(term, "result"))
    term, weight = reader.bare(term, "before gate"), None
    if not reader.factor(term, "rsqrt") and (found := reader.factor(term, "input", "add")):
        scale, term = found[0], reader.bare(found[1], "before weight")
        if reader.bare(scale).operation == "add":
            one, scale = reader.number_plus(scale)
            flags["unit_offset"] = True
            if one != 1:
                raise Mismatch(_NO)
        weight = reader.input(scale)
    if found := reader.factor(term, "rsqrt"):
        root, term = found
    elif term.operation == "div" and reader.bare(term.operands[1]).operation == "sqrt":
        (term, root), flags["divide"] = term.operands, True
    else:
        raise Mismatch(_NO)
    x, first_gate = reader.source(term)
    eps, group = reader.statistic(root, (x, first_gate))

    extras: dict[str, Any] = {"group_size": group} if group < reader.width else {}
    if first_gate is not None:
        others += [gate] * (gate is not None)  # type: ignore[list-item]
        gate, extras["gate_first"] = first_gate, True
    inputs, dtype = trace.inputs, result.dtype
    if (
        others
        or inputs[x].channels[-1] != reader.width
        or not all(has_layout(trace, result, each) for each in (x, gate) if each is not None)
        or (weight is not None and inputs[weight].shape != (reader.width,))
    ):
        raise Mismatch(_NO)

    narrow, seen = inputs[x].dtype, reader.roundings
    places = ["result", *["before gate"] * (gate is not None and first_gate is None)]
    if dtype is torch.float32:  # x is widened first, which leaves out any rounding to its dtype
        places = [place for place in seen if place != "inside"]
    elif "before weight" in seen:
        flags["round_before_weight"] = True
        places.append("before weight")
    if seen != {place: [narrow] for place in places} or dtype not in (narrow, torch.float32):
        raise Mismatch(_ROUNDS)
    if gate is not None and dtype not in (inputs[gate].dtype, torch.float32):
        raise Mismatch("its gate has another dtype")
    check_tensors(trace, (each for each in (x, weight, gate) if each is not None))
    is_special = gate is not None or bool(extras)
    bits = sum(_native.NORM_FLAGS[name] for name, is_set in flags.items() if is_set)
    options = NormOptions(eps, **flags, **extras)
    return NormForm(x, weight, gate, options, bits, dtype, result.packed, is_special)
