"""The wall time of one call of a whole model."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


def milliseconds(call: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return (time.perf_counter() - start) * 1e3
