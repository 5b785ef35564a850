"""Bad input is refused in the same words at any token count, and nothing is written."""

import dataclasses

import pytest
import torch

import ropekit as rk
from tests.memory import Mirror
from tests.projection.cases import APPEND, EVERYTHING

pytestmark = pytest.mark.parametrize("tokens", [2, 17])

# The changed arguments, the exception and a part of its message.
BAD_PROJECT = [
    (lambda a: {"x": a["x"][0]}, ValueError, r"x must have shape \[tokens, hidden\]"),
    (lambda a: {"x": a["x"][None, None]}, ValueError, r"x must have shape \[tokens, hidden\]"),
    (lambda a: {"x": a["x"].double()}, TypeError, "x must be float32, float16 or bfloat16"),
    (lambda a: {"weight": None}, TypeError, "weight must be a NumPy array"),
    (lambda a: {"weight": a["weight"].T}, ValueError, r"weight must have shape \[outputs, 72\]"),
    (lambda a: {"weight": a["weight"][0]}, ValueError, r"weight must have shape \[outputs, 72\]"),
    (lambda a: {"weight": a["weight"].half()}, TypeError, "weight must be bfloat16, got float16"),
    (lambda a: {"bias": a["bias"][:1]}, ValueError, r"bias must have shape \[40\], got \[1\]"),
    (lambda a: {"bias": a["bias"].float()}, TypeError, "bias must be bfloat16"),
    (lambda a: {"gate": a["gate"][1:], "gate_bias": None}, ValueError, "weight's 40 rows, got 39"),
    (lambda a: {"gate": None}, ValueError, "gate_bias needs a gate"),
    (lambda a: {"activation": "relu"}, ValueError, "activation must be 'silu', 'gelu_tanh' or"),
    (lambda a: {"residual": a["residual"][:1]}, ValueError, "residual must have shape"),
    (lambda a: {"residual": a["residual"].float()}, TypeError, "residual must be bfloat16"),
    (lambda a: {"residual": None}, ValueError, "inplace needs a residual"),
    (lambda a: {"residual": a["x"][:, :40]}, ValueError, "the output overlaps x"),
    (lambda a: {"residual": a["gate"][: len(a["x"]), :40]}, ValueError, "overlaps a weight"),
    (lambda a: {"bias": a["residual"][0]}, ValueError, "the output overlaps a bias"),
    (lambda a: {"residual": a["bias"].clone().expand(len(a["x"]), 40)}, ValueError, "share memory"),
    (lambda a: {"norm": a["x"][0]}, TypeError, "norm must be a ropekit.Norm"),
    (lambda a: {"norm": rk.Norm(a["bias"])}, ValueError, r"norm's weight must have shape \[72\]"),
    (lambda a: {"norm": rk.Norm(eps=-1)}, ValueError, "norm's eps must be finite"),
    (lambda a: {"norm": rk.Norm(after_rotation=True)}, ValueError, "norm is of x"),
]


def weights(index, change):
    return lambda a: {
        "weights": [change(w) if i == index else w for i, w in enumerate(a["weights"])]
    }


def cache(**changes):
    def changed(a):
        parts = {name: change(a["cache"]) for name, change in changes.items()}
        return {"cache": dataclasses.replace(a["cache"], **parts)}

    return changed


def x_in_the_cache(a):
    return {"x": a["cache"].v.flatten()[: a["x"].numel()].view(a["x"].shape)}


BAD_APPEND = [
    (lambda a: {"weights": a["weights"][0]}, TypeError, "weights must be a tuple"),
    (lambda a: {"weights": a["weights"][:2]}, ValueError, "one entry each for q, k and v, got 2"),
    (lambda a: {"biases": [None]}, ValueError, "biases must have one entry each"),
    (lambda a: {"biases": [None, a["x"][0], None]}, ValueError, r"k's bias must have shape \[256"),
    (weights(0, lambda w: w[:-1]), ValueError, "wq must have a multiple of the head width, 128"),
    (weights(1, lambda w: w[:128]), ValueError, "the k cache must have shape"),
    (weights(2, lambda w: w[:, 1:]), ValueError, r"wv must have shape \[outputs, 136\]"),
    (weights(2, lambda w: w.float()), TypeError, "wv must be bfloat16"),
    (cache(k=lambda c: c.k.half()), TypeError, "the k cache must be bfloat16, float8"),
    (cache(k=lambda c: c.k[..., :0]), ValueError, "heads of at least one channel"),
    (cache(k=lambda c: c.k[0, 0, 0, 0]), ValueError, "heads of at least one channel"),
    (cache(v=lambda c: None), ValueError, "the v cache is required"),
    (cache(v=lambda c: c.k), ValueError, "the v cache overlaps the k cache"),
    (cache(slots=lambda c: c.slots[1:]), ValueError, "slots must have one entry for each token"),
    (x_in_the_cache, ValueError, "the v cache overlaps x"),
    (lambda a: {"positions": a["positions"][1:]}, ValueError, "positions must have shape"),
    (lambda a: {"offset": 2}, ValueError, "does not fit q's width of 128"),
    (lambda a: {"q_norm": a["norm"]}, ValueError, "q_norm's weight must have shape"),
]


def refuses(function, case, bad, device):
    mirror = Mirror(device)
    arguments = mirror.of(case.build())
    for change, error, message in bad:
        with pytest.raises(error, match=message):
            function(**arguments | change(arguments))
    mirror.assert_equals_host()


def test_project(tokens, device):
    case = EVERYTHING.but(tokens=tokens, hidden=72, outputs=40)
    refuses(lambda **a: rk.project(**a, inplace=True), case, BAD_PROJECT, device)


def test_project_append(tokens, device):
    refuses(rk.project_append, APPEND.but(then=APPEND.then.but(tokens=tokens)), BAD_APPEND, device)


def test_a_weight_on_another_device(tokens, cuda):
    with pytest.raises(ValueError, match="weight must be on x's device"):
        rk.project(torch.ones(tokens, 8, device=cuda), torch.ones(8, 8))
