"""Describes what is timed, makes its buffers on a device, and checks results on them."""

import ropekit.torch  # noqa: F401  (registers the gradients' operators)
from benchmarks.workloads.buffers import EPS, Buffers, Rearranged, assert_near, verify
from benchmarks.workloads.hidden import Hidden, HiddenBuffers
from benchmarks.workloads.layer import Layer, LayerBuffers
from benchmarks.workloads.projected import Projected, ProjectedBuffers

__all__ = [
    "EPS",
    "Buffers",
    "Hidden",
    "HiddenBuffers",
    "Layer",
    "LayerBuffers",
    "Projected",
    "ProjectedBuffers",
    "Rearranged",
    "assert_near",
    "verify",
]
