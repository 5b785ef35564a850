// Instantiates every kernel of one dtype.
#pragma once

#include "cuda/backward_kernels.cuh"
#include "cuda/head_kernel.cuh"
#include "cuda/kernels.h"
#include "cuda/norm_kernel.cuh"
#include "cuda/row_kernel.cuh"

namespace rk::cuda {

template <typename T, bool kAligned>
const void* kernel_of(Kernel kernel) {
  const auto erased = [](auto* function) { return reinterpret_cast<const void*>(function); };
  switch (kernel) {
    case Kernel::kDirectHeads:
      return erased(head_kernel<T, true, Tables::kPlain>);
    case Kernel::kHeads:
      return erased(head_kernel<T, kAligned, Tables::kAny>);
    case Kernel::kFullWidthHeads:
      if constexpr (sizeof(T) == 2) return erased(head_kernel<T, kAligned, Tables::kFullWidth>);
      break;
    case Kernel::kNarrowNorm:
      return erased(narrow_norm_kernel<T, kAligned>);
    case Kernel::kWideNorm:
      return erased(wide_norm_kernel<T, kAligned>);
    case Kernel::kRows:
      return erased(row_kernel<T, kAligned>);
    case Kernel::kDirectHeadsBackward:
      if constexpr (sizeof(T) == 2) return erased(head_backward_kernel<T, true, Tables::kPlain>);
      break;
    case Kernel::kHeadsBackward:
      return erased(head_backward_kernel<T, kAligned, Tables::kAny>);
    case Kernel::kRowsBackward:
      return erased(row_backward_kernel<T, kAligned>);
  }
  return nullptr;
}

template <typename T>
const void* kernel_of(Kernel kernel, bool aligned) {
  return aligned ? kernel_of<T, true>(kernel) : kernel_of<T, false>(kernel);
}

}  // namespace rk::cuda
