// Barriers against the optimisers, for where they save registers at too high a price in time.
#pragma once

#include "cuda/device/vec.cuh"

namespace rk::cuda {

// nvcc moves arithmetic and parameter loads down to their first use, which may be inside a loop or
// behind a load that they could have overlapped. These compute a value where they are called.
RK_DEVICE uint32_t keep_in_register(uint32_t value) { return ptx::opaque(value); }
RK_DEVICE int32_t keep_in_register(int32_t value) { return ptx::opaque(value); }
RK_DEVICE char* keep_in_register(char* global) { return ptx::opaque_global(global); }
RK_DEVICE const char* keep_in_register(const char* global) { return ptx::opaque_global(global); }
template <typename Element, int N>
RK_DEVICE Array<Element, N> keep_in_register(const Array<Element, N>& values) {
  return tabulate<N>([&](int i) { return keep_in_register(values[i]); });
}
template <typename Element>
RK_DEVICE Element* keep_smem_address(Element* shared) {
  return ptx::smem_at<Element>(ptx::opaque(ptx::smem_offset(shared)));
}

// ptxas does not see keep_in_register(), and in every turn of a loop recomputes what it can from
// threadIdx, however long that takes. It cannot recompute a shuffle. The whole warp calls.
RK_DEVICE int32_t keep_across_loop(int32_t value) {
  return __shfl_sync(~0U, value, threadIdx.x % kWarp);
}
template <typename Element>
RK_DEVICE Element* keep_across_loop(Element* shared) {
  return ptx::smem_at<Element>(keep_across_loop(ptx::smem_offset(shared)));
}

// A word that cannot be computed without the address.
RK_DEVICE uint32_t depend_on(const void* address) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  return bits ^ (bits >> 32);
}

}  // namespace rk::cuda
