"""What a launch does to the kernels and the thread around it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ropekit as rk

# Lets the next kernel start, and only much later writes what that one reads.
FILL_AFTER_RELEASE = """
extern "C" __global__ void fill(float* x, float value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  x[threadIdx.x] = value;
}
"""


def test_reads_nothing_stale_behind_a_kernel_that_releases_early(cuda):
    cupy = pytest.importorskip("cupy")
    fill = cupy.RawKernel(FILL_AFTER_RELEASE, "fill")
    with cupy.cuda.Stream():
        x = cupy.ones(128, np.float32)
        for sign in [-1, 1] * 50:
            fill((1,), (128,), (x, np.float32(2 * sign)))
            assert (rk.rms_norm(x, None, eps=0.0).get() == sign).all()


def test_leaves_a_fresh_thread_without_a_context(cuda):
    x = torch.full((128,), 2.0, device=cuda)
    driver = ctypes.CDLL("libcuda.so.1")

    def context_after_a_call():
        rk.rms_norm(x, None, eps=0.0, inplace=True)
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(context_after_a_call).result() is None
    assert (x == 1).all()
