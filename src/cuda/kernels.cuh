// Instantiates every kernel of one dtype.
#pragma once

#include "cuda/backward_kernel.cuh"
#include "cuda/direct_kernel.cuh"
#include "cuda/head_kernel.cuh"
#include "cuda/hidden_kernel.cuh"
#include "cuda/kernels.h"
#include "cuda/long_kernels.cuh"
#include "cuda/norm_kernel.cuh"

namespace rk::cuda {

template <typename Parameter>
const void* erased(void (*kernel)(Parameter)) {
  return reinterpret_cast<const void*>(kernel);
}

template <typename T, typename Table, typename Weight>
const void* direct_kernel_of(Variant variant) {
  constexpr bool kNorms = !std::is_void_v<Weight>;
  if (!variant.aligned) return erased(direct_kernel<T, Table, Weight, 2, kNorms, false>);
  if (variant.run == 1) {
    return variant.staged ? erased(direct_kernel<T, Table, Weight, 1, kNorms>)
                          : erased(direct_kernel<T, Table, Weight, 1, false>);
  }
  return variant.staged ? erased(direct_kernel<T, Table, Weight, 2, kNorms>)
                        : erased(direct_kernel<T, Table, Weight, 2, false>);
}

template <typename T, typename Table>
const void* direct_kernel_of(Variant variant) {
  if (variant.weight == DType::kOther) return direct_kernel_of<T, Table, void>(variant);
  if (variant.weight == DType::kFloat32) return direct_kernel_of<T, Table, float>(variant);
  return direct_kernel_of<T, Table, T>(variant);
}

template <typename T, bool kAligned>
const void* kernel_of(Variant variant) {
  switch (variant.kernel) {
    case Kernel::kDirect:
      return variant.table == DType::kFloat32 ? direct_kernel_of<T, float>(variant)
                                              : direct_kernel_of<T, T>(variant);
    case Kernel::kHeads:
      return erased(head_kernel<T, kAligned, Tables::kAny>);
    case Kernel::kFullWidthHeads:
      if constexpr (sizeof(T) == 2) return erased(head_kernel<T, kAligned, Tables::kFullWidth>);
      break;
    case Kernel::kHidden:
      if (variant.run == 0) return erased(hidden_kernel<T, WarpCut<T>>);
      if (variant.run == 1) return erased(hidden_kernel<T, BlockCut<T, 1>>);
      if (variant.run == 2) return erased(hidden_kernel<T, BlockCut<T, 2>>);
      return erased(hidden_kernel<T, BlockCut<T, 4>>);
    case Kernel::kNarrowNorm:
      return erased(narrow_norm_kernel<T, kAligned>);
    case Kernel::kWideNorm:
      return erased(wide_norm_kernel<T, kAligned>);
    case Kernel::kLongNorm:
      return erased(long_norm_kernel<T, kAligned>);
    case Kernel::kLongRows:
      return erased(long_row_kernel<T>);
    case Kernel::kDirectHeadsBackward:
      return erased(backward_kernel<T, true, Tables::kPlain, DirectSums<2>>);
    case Kernel::kHeadsBackward:
      return erased(backward_kernel<T, kAligned, Tables::kAny, StagedSums<2>>);
    case Kernel::kNarrowNormBackward:
      return erased(backward_kernel<T, kAligned, Tables::kNone, StagedSums<2>>);
    case Kernel::kWideNormBackward:
      return erased(backward_kernel<T, kAligned, Tables::kNone, SegmentSums<2>>);
    case Kernel::kLongNormBackward:
      return erased(long_backward_kernel<T, kAligned>);
  }
  return nullptr;
}

template <typename T>
const void* kernel_of(Variant variant) {
  return variant.aligned ? kernel_of<T, true>(variant) : kernel_of<T, false>(variant);
}

}  // namespace rk::cuda
