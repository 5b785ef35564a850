// A kernel's side of launch() in cuda/device.h.
#pragma once

#include <cuda_runtime.h>

#include "cuda/device.h"

#define RK_DEVICE __device__ __forceinline__

namespace rk::cuda {

// Waits until the previous kernel's writes are visible. No kernel releases the next one early,
// since an attention kernel may read cache rows before its own wait.
RK_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same whatever `needed` is, but that has to be computed first.
RK_DEVICE void wait_for_previous_kernel([[maybe_unused]] unsigned needed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 1; @p griddepcontrol.wait; @!p griddepcontrol.wait; }" ::
          "r"(needed)
      : "memory");
#endif
}

// The launch's dynamic shared memory, aligned to 32 bytes.
RK_DEVICE float* shared_floats() {
  extern __shared__ __align__(32) float4 shared_memory[];
  return reinterpret_cast<float*>(shared_memory);
}

RK_DEVICE uint32_t shared_offset(const float* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}
RK_DEVICE float* shared_at(uint32_t offset) {
  return static_cast<float*>(__cvta_shared_to_generic(offset));
}

}  // namespace rk::cuda
