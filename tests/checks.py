"""Runs a case on a device and compares all that it may have written with the reference."""

import contextlib
import dataclasses

import ml_dtypes
import numpy as np
import pytest

import ropekit as rk
from ropekit import _native
from testing import reference
from testing.arrays import assert_same_bits
from tests.cases import Rows
from tests.memory import Mirror, host


def rope_backward(k_norm=None, **arguments):
    return _native.rope_backward(**arguments, k_norm=k_norm, weight_gradients=True, guard=False)


def rms_norm_backward(**arguments):
    return _native.rms_norm_backward(**arguments, weight_gradient=True, guard=False)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def run(case, arguments):
    """Calls ropekit, and returns its outputs by name."""
    if isinstance(case, Rows):
        if case.backward:
            return dict(zip(("dx", "d_weight", "dz"), rms_norm_backward(**arguments), strict=False))
        results = _as_tuple(rk.rms_norm(**arguments, inplace=case.inplace))
        return dict(zip(("x", "residual"), results, strict=False))
    if case.backward:
        names = "dq", "dk", "d_q_weight", "d_k_weight"
        return dict(zip(names, rope_backward(**arguments), strict=True))
    if case.cache:
        q, cache = rk.rope_append(**arguments, inplace=case.inplace), arguments["cache"]
        return {"q": q, "cache.k": cache.k, "cache.v": cache.v}
    return dict(zip("qk", rk.rope(**arguments, inplace=case.inplace), strict=True))


def expect(case, arguments):
    """The reference's outputs, in the order of `run`'s."""
    if isinstance(case, Rows):
        if not case.backward:
            return _as_tuple(reference.rms_norm(**arguments))
        return reference.rms_norm_backward(**arguments)[: 3 if "gate" in arguments else 2]
    if case.backward:
        return reference.rope_backward(**arguments)
    return reference.rope_append(**arguments) if case.cache else reference.rope(**arguments)


def _assert_sums_to(actual, terms, label):
    """`actual` is `terms` summed over their first axis, in fp32 in some order, and then rounded."""
    info = ml_dtypes.finfo(actual.dtype)
    assert actual.shape == terms.shape[1:], f"{label} has the shape {actual.shape}"
    with np.errstate(all="ignore"):
        exact, magnitude = terms.sum(0, np.float64), np.abs(terms).sum(0, np.float64)
        allowed = magnitude * 2.0**-23 * (4 + np.sqrt(len(terms)))
        allowed += np.abs(exact) * float(info.eps) / 2 + float(info.smallest_subnormal)
        close = np.abs(actual.astype(np.float64) - exact) <= allowed
        # A sum that may overflow on the way has no one right answer.
        wrong = np.argwhere(~close & (magnitude < float(info.max)))
    first = tuple(wrong[:4].T)
    assert not len(wrong), (
        f"{label}: {len(wrong)} of {actual.shape} are off, at {wrong[:4].tolist()}:"
        f" got {actual[first]}, expected {exact[first]}"
    )


def _destination(case, arguments, name):
    """The argument that an output is to overwrite, if any."""
    if name.startswith("cache."):
        return getattr(arguments["cache"], name[-1])
    return arguments.get(name) if case.inplace else None


def _check(case, device):
    arguments = case.build()
    targets = rk.cpu_targets() if device == "cpu" else [None]
    mirrors = [Mirror(device, case.library) for _ in targets]
    copies = [mirror.of(arguments) for mirror in mirrors]
    refused = getattr(case, "faults", None) in ("error", "slots")
    if refused and device == "cpu":
        with pytest.raises(IndexError):
            run(case, copies[0])
        mirrors[0].assert_equals_host()
        return

    expected = expect(case, arguments)
    # All outputs stay alive, or an unwritten one could inherit the right values from the last.
    outputs = []
    for target, mirror, copy in zip(targets, mirrors, copies, strict=True):
        rk.set_cpu_target(target)
        try:
            outputs.append(run(case, copy))
        finally:
            rk.set_cpu_target(None)
        with pytest.raises(IndexError) if refused else contextlib.nullcontext():
            rk.check()
        for (name, actual), wanted in zip(outputs[-1].items(), expected, strict=True):
            label = f"{name} on {target or device}"
            if wanted is None:
                assert actual is None, f"{label} should be None"
            elif name.endswith("weight"):
                _assert_sums_to(host(actual), wanted, label)
            else:
                assert_same_bits(host(actual), wanted, label)
                if (destination := _destination(case, arguments, name)) is not None:
                    destination[...] = wanted
        mirror.assert_equals_host()


def _simplify(case, device, error):
    """Takes out each change from the defaults that the failure does not depend on."""
    for field in reversed(dataclasses.fields(case)):
        if field.name not in case.changes():
            continue
        simpler = case.but(**{field.name: field.default})
        try:
            _check(simpler, device)
        except AssertionError as simpler_error:
            case, error = simpler, simpler_error
        except (Exception, pytest.fail.Exception):  # The simpler case is not a valid call.
            continue
    return case, error


def check(case, device):
    """On the CPU this covers every instruction set. A mismatch names a simpler case that has it."""
    try:
        _check(case, device)
    except AssertionError as error:
        simpler, simpler_error = _simplify(case, device, error)
        report = f"{simpler}\n{simpler_error}"
        if simpler != case:
            report += f"\nsimplified from {case}\n{str(error).splitlines()[0]}"
    except Exception as error:
        raise RuntimeError(f"{case}: {error!r}") from error
    else:
        return
    pytest.fail(report, pytrace=False)
