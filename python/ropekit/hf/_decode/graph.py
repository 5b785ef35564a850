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
# Streams are never destroyed, since torch keeps a cuBLAS workspace for each that it has seen.
_idle_streams: dict[int, list[Any]] = collections.defaultdict(list)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} gave CUDA error {status}")


def _release(index: int, stream: Any, pool: Any) -> None:
    torch._C._cuda_releasePool(index, pool)
    _idle_streams[index].append(stream)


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
        self.index, self.pool = device.index, torch.cuda.graph_pool_handle()
        try:
            self.stream = _idle_streams[self.index].pop()
        except IndexError:  # torch's own streams come from a small pool that all its users share
            handle = c_void_p()
            _call("cuStreamCreate", byref(handle), _NON_BLOCKING)
            self.stream = torch.cuda.ExternalStream(handle.value, device)
        self.handle, self.event = c_void_p(self.stream.cuda_stream), torch.cuda.Event()
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.index, self.pool)  # creates the pool
        torch._C._cuda_endAllocateToPool(self.index, self.pool)
        weakref.finalize(self, _release, self.index, self.stream, self.pool).atexit = False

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
