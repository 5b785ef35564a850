"""Runs every named case on the GPU, for `make sanitize-cuda`.

Each array has an allocation of exactly its own size, so that memcheck sees any access past it.
"""

import contextlib
import os
import sys

import ropekit as rk
from tests.cases import Rows
from tests.catalogue import ACROSS, CASES, FUSED
from tests.checks import run
from tests.memory import Mirror
from tests.projection import cases as projections

# Large enough for the launch plans that small inputs never get.
LARGE = [
    FUSED.but(tokens=1031, heads=32, kv_heads=8, cache="paged", inplace=True),
    FUSED.but(tokens=1031, heads=31, kv_heads=1, width=80, q_norm=None, k_norm=None),
    FUSED.but(tokens=701, heads=31, kv_heads=5, width=72, cache="paged", inplace=True),
    FUSED.but(tokens=701, heads=31, kv_heads=8, **ACROSS),
    FUSED.but(tokens=701, heads=31, kv_heads=5, layout="unaligned"),
    FUSED.but(tokens=601, backward=True),
    FUSED.but(tokens=601, width=64, backward=True),
    Rows(shape=(1201, 1152), residual="dense"),
    Rows(shape=(601, 1152), backward=True),
    Rows(shape=(601, 1152), gate="padded", group_size=128),
    Rows(shape=(601, 1152), gate="padded", gate_first=True, backward=True),
]
PROJECTIONS = [
    *projections.PROJECT_CASES.values(),
    *projections.APPEND_CASES.values(),
    projections.APPEND.but(hidden=4096, then=FUSED.but(cache="paged", heads=32, kv_heads=8)),
]


def main(device="cuda"):
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    cases = [*CASES.values(), *LARGE, *PROJECTIONS]
    for case in cases:
        arguments = Mirror(device).of(case.but(margin=0).build())
        faults = getattr(getattr(case, "then", case), "faults", None)
        expected = [IndexError] if faults in ("error", "slots") else []
        try:
            with contextlib.suppress(*expected):
                (projections.run if case in PROJECTIONS else run)(case, arguments)
                rk.check()
        except Exception as error:
            sys.exit(f"{case}: {error}")
    print(f"ran {len(cases)} cases")


if __name__ == "__main__":
    main(*sys.argv[1:])
