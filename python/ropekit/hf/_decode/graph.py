"""Captures and launches CUDA graphs, on a stream and with a memory pool of their own.

This calls the driver, because `torch.cuda.CUDAGraph` puts torch's random generator into a capture
mode. That fails another thread's sampling meanwhile, and all sampling after a failed capture.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
_NON_BLOCKING, _RELAXED = 1, 2
# Each stream with its memory pool. torch keeps a cuBLAS workspace for a stream, in the pool of its
# first capture, and may give it back at any time. A later graph needs that memory to stay.
_idle: dict[int, list[tuple[Any, Any]]] = collections.defaultdict(list)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} gave CUDA error {status}")


def _new_stream(device: torch.device) -> tuple[Any, Any]:
    """torch's own streams come from a small set that all its users share."""
    handle, pool = c_void_p(), torch.cuda.graph_pool_handle()
    _call("cuStreamCreate", byref(handle), _NON_BLOCKING)
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)  # creates the pool
    torch._C._cuda_endAllocateToPool(device.index, pool)
    return torch.cuda.ExternalStream(handle.value, device), pool


class Lane:
    """Runs one step at a time. On the CPU a step runs when it is launched."""

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """What launches the step, after all that the caller's stream has queued."""
        return step

    def join(self) -> None:
        """Makes the caller's stream wait for the last launch."""

    def follow(self) -> None:
        """Makes the lane wait for the caller's stream."""


class CudaLane(Lane):
    """Its graphs share their memory, so a launch overwrites the outputs of the one before."""

    def __init__(self, device: torch.device) -> None:
        self.index, idle = device.index, _idle[device.index]
        try:
            self.stream, self.pool = idle.pop()
        except IndexError:
            self.stream, self.pool = _new_stream(device)
        self.handle, self.event = c_void_p(self.stream.cuda_stream), torch.cuda.Event()
        weakref.finalize(self, idle.append, (self.stream, self.pool)).atexit = False

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        graph, executable = c_void_p(), c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.index, self.pool)
        try:
            with torch.cuda.stream(self.stream):
                _call("cuStreamBeginCapture_v2", self.handle, _RELAXED)
                try:
                    outputs = step()
                except BaseException:
                    _driver().cuStreamEndCapture(self.handle, byref(graph))
                    raise
                _call("cuStreamEndCapture", self.handle, byref(graph))
            _call("cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
        finally:
            torch._C._cuda_endAllocateToPool(self.index, self.pool)
            torch._C._cuda_releasePool(self.index, self.pool)
            if graph:
                _driver().cuGraphDestroy(graph)
        lane = weakref.proxy(self)

        def launch() -> Outputs:
            lane.follow()
            _call("cuGraphLaunch", executable, lane.handle)
            return outputs

        weakref.finalize(launch, _driver().cuGraphExecDestroy, executable).atexit = False
        return launch

    def join(self) -> None:
        self.event.record(self.stream)
        self.event.wait(torch.cuda.current_stream(self.index))

    def follow(self) -> None:
        self.event.record(torch.cuda.current_stream(self.index))
        self.event.wait(self.stream)
