"""Calls of the projections whose sums are exact, so that their bits do not depend on the order.

Without a norm, x and the weights are small multiples of powers of two. A norm's result is not, so
it meets either weights with one entry a row, or an x whose norm is its weight with other signs.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
import pytest

import ropekit as rk
from testing import projection
from testing.arrays import assert_same_bits
from tests.cases import Case, Form, Pass, make_values
from tests.catalogue import APPEND_CHANGES, FUSED, LAYOUTS, PASS_CHANGES, ROW_FORMS
from tests.memory import Mirror, host, place


@dataclass(frozen=True, repr=False)
class Projection(Case):
    """A call of `project` or, with `then`, of `project_append`. `layout` is x's."""

    batch: int | None = None
    tokens: int = 3
    hidden: int = 256
    outputs: int = 72
    norm: Form | None = None
    sparse: bool = False  # one entry in each row of a weight, and any values in x
    weight_layout: str = "dense"  # or "packed"
    bias: str | None = None  # its layout, as is `residual`
    gate: bool = False
    residual: str | None = None
    then: Pass | None = None  # which gives the dtype and the tokens

    def build(self):
        if self.then:
            return self._build_append()
        rng = np.random.default_rng(self.seed)
        arguments = self._input(rng)
        weights, biases = self._linears(rng, [self.outputs] * (1 + self.gate))
        arguments |= dict(zip(("weight", "gate"), weights, strict=False))
        arguments |= dict(zip(("bias", "gate_bias"), biases, strict=False))
        if self.residual:
            values = make_values(rng, (*arguments["x"].shape[:-1], self.outputs), self.dtype)
            arguments["residual"] = place(values, self.residual, self.margin)
        return arguments

    def _build_append(self):
        rng, then = np.random.default_rng(self.seed), self.then
        case = self.but(dtype=then.dtype, batch=then.batch, tokens=then.tokens)
        arguments = then.but(margin=self.margin, layout="dense").build()
        rows = [int(np.prod(arguments.pop(name).shape[-2:])) for name in "qkv"]
        weights, biases = case._linears(rng, rows)
        return arguments | case._input(rng) | {"weights": weights, "biases": biases}

    def _small(self, rng, shape, unit):
        return (rng.integers(-4, 5, shape, np.int8) * np.float32(unit)).astype(self.dtype)

    def _input(self, rng):
        shape = (*(() if self.batch is None else (self.batch,)), self.tokens, self.hidden)
        norm = self.norm and self.norm.build(rng, 1, self.hidden, self)
        if self.sparse:
            x = make_values(rng, shape, self.dtype)
        elif norm:
            x = rng.choice([-1, 1], shape) * 2.0 ** rng.integers(-3, 4, (*shape[:-1], 1))
            x, norm.eps = x.astype(self.dtype), 0
            if norm.weight is not None:
                norm.weight[...] = self._small(rng, self.hidden, 0.5)
        else:
            x = self._small(rng, shape, 0.5)
        return {"x": place(x, self.layout, self.margin), "norm": norm}

    def _linears(self, rng, rows):
        whole = self._small(rng, (sum(rows), self.hidden), 1 / 32)
        if self.sparse:
            whole[...] = 0
            whole[range(len(whole)), rng.permutation(len(whole)) % self.hidden] = -2
        cuts = np.cumsum(rows[:-1], dtype=int)
        if self.weight_layout == "packed":
            weights = np.split(place(whole, margin=self.margin), cuts)
        else:
            weights = [place(x, self.weight_layout, self.margin) for x in np.split(whole, cuts)]
        biases = [self._small(rng, count, 0.25) for count in rows]
        return weights, [self.bias and place(x, self.bias, self.margin) for x in biases]


def run(case, arguments):
    if case.then:
        return rk.project_append(**arguments)
    return rk.project(**arguments, inplace=case.inplace)


def kernel_library(device):
    """The library whose arrays reach the kernel at all its token counts."""
    return "numpy" if device == "cpu" else "torch"


def check(case, device, library=None):
    """Compares the result, and every byte of every argument's buffer, with the reference."""
    arguments = case.build()
    mirror = Mirror(device, library or kernel_library(device))
    copy = mirror.of(arguments)
    refused = case.then is not None and case.then.faults in ("error", "slots")
    if refused and device == "cpu":
        with pytest.raises(IndexError):
            run(case, copy)
        mirror.assert_equals_host()
        return
    result = run(case, copy)
    with pytest.raises(IndexError) if refused else contextlib.nullcontext():
        rk.check()
    if case.then:
        cache = arguments["cache"]
        expected, cache.k[...], cache.v[...] = projection.project_append(**arguments)
    else:
        expected = projection.project(**arguments)
        if case.inplace:
            assert result is copy["residual"]
            arguments["residual"][...] = expected
    assert_same_bits(host(result), expected, case)
    mirror.assert_equals_host()


DTYPES = ("bfloat16", "float16", "float32")
HIDDEN_SIZES = (1, 7, 8, 40, 896, 1001, 1024, 1152, 2880, 4104)
EVERYTHING = Projection(norm=Form(), bias="dense", gate=True, residual="dense")
APPEND = Projection(hidden=136, norm=Form(), then=FUSED.but(cache="paged", heads=4, kv_heads=2))

PROJECT_CASES = {
    "plain": Projection(),
    "bias": Projection(bias="dense"),
    "norm and gate": Projection(norm=Form(), gate=True),
    "residual": Projection(residual="dense"),
    "in place": EVERYTHING.but(inplace=True),
    "in place, strided": EVERYTHING.but(inplace=True, residual="transposed", batch=2),
    "packed gate": EVERYTHING.but(weight_layout="packed"),
    "many rows": Projection(hidden=64, outputs=9001, residual="dense"),
    "long rows": Projection(hidden=28672, outputs=24, tokens=16, norm=Form()),
    "many long rows": Projection(hidden=2880, outputs=173, tokens=7, gate=True),
    **{f"{n} tokens": EVERYTHING.but(tokens=n) for n in (1, 2, 4, 5, 8, 9, 16)},
    "batch": EVERYTHING.but(batch=3, tokens=5, layout="padded"),
    "batch of single tokens": EVERYTHING.but(batch=16, tokens=1),
    **{f"{n} outputs": EVERYTHING.but(outputs=n) for n in (1, 15, 17, 1000)},
    **{
        f"hidden {hidden}, {dtype}": EVERYTHING.but(dtype=dtype, hidden=hidden)
        for hidden in HIDDEN_SIZES
        for dtype in DTYPES
    },
    **{
        f"the norm's bits, hidden {n}": Projection(hidden=n, outputs=300, norm=Form(), sparse=True)
        for n in HIDDEN_SIZES
    },
    **{
        f"the norm's bits, {name}": Projection(hidden=1152, outputs=300, norm=form, sparse=True)
        for name, form in ROW_FORMS.items()
    },
    **{
        f"{layout} {part}": EVERYTHING.but(batch=2, hidden=1160, **{part: layout})
        for layout in LAYOUTS
        for part in ("layout", "weight_layout", "bias", "residual")
    },
    **{f"no {size}": EVERYTHING.but(**{size: 0}) for size in ("batch", "tokens", "outputs")},
    "no hidden channels": EVERYTHING.but(hidden=0),
}


def _append(**changes):
    return APPEND.but(then=APPEND.then.but(**changes))


APPEND_CASES = {
    # These two would change the values or the layout of q, k and v, which are not arguments here.
    **{
        name: _append(**change)
        for name, change in (PASS_CHANGES | APPEND_CHANGES).items()
        if "layout" not in change and ("values" not in change or "fp8" in change)
    },
    **{f"{n} tokens": _append(tokens=n) for n in (0, 1, 8, 9, 16)},
    **{f"one KV head of {n}": _append(kv_heads=1, width=n) for n in (64, 80, 96, 128, 256)},
    **{f"hidden {n}": APPEND.but(hidden=n, bias="dense") for n in (0, 7, 896, 1001, 1152, 2880)},
    **{f"{x} weights": APPEND.but(weight_layout=x) for x in ("packed", "padded", "transposed")},
    "unaligned x": APPEND.but(layout="unaligned"),
    "no norm of x": APPEND.but(norm=None),
    "the norm's bits": APPEND.but(hidden=1152, sparse=True),
    "no q heads": _append(heads=0),
}
