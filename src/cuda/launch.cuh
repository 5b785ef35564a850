// A kernel's side of launch() in cuda/device.h.
#pragma once

#include <cuda_runtime.h>

#include "cuda/device.h"

#define RK_DEVICE __device__ __forceinline__

namespace rk::cuda {

// Lets the next kernel start on its index arithmetic. A kernel calls this first of all.
#ifndef RK_TRIGGER
#define RK_TRIGGER 0
#endif
RK_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900 && RK_TRIGGER == 0
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel's writes are visible. Arithmetic before this call is hidden
// behind that kernel.
RK_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  if (RK_TRIGGER == 1) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (RK_TRIGGER == 2) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same whatever `needed` is, but it has to be computed first.
RK_DEVICE void wait_for_previous_kernel([[maybe_unused]] unsigned needed) {
#if __CUDA_ARCH__ >= 900
  if (RK_TRIGGER == 1)
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %0, 1; @p griddepcontrol.launch_dependents; @!p "
        "griddepcontrol.launch_dependents; }" ::"r"(needed));
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 1; @p griddepcontrol.wait; @!p griddepcontrol.wait; }" ::
          "r"(needed)
      : "memory");
  if (RK_TRIGGER == 2) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The launch's dynamic shared memory, aligned to 16 bytes.
RK_DEVICE float* shared_floats() {
  extern __shared__ float4 shared_memory[];
  return reinterpret_cast<float*>(shared_memory);
}

}  // namespace rk::cuda
