// Instantiates every kernel of one dtype.
#pragma once

#include "cuda/backward_kernel.cuh"
#include "cuda/direct_kernel.cuh"
#include "cuda/head_kernel.cuh"
#include "cuda/hidden_kernel.cuh"
#include "cuda/kernels.h"
#include "cuda/long_kernels.cuh"
#include "cuda/norm_kernel.cuh"
#include "cuda/piece_kernel.cuh"

namespace rk::cuda {

template <typename Parameter>
const void* erased(void (*kernel)(Parameter)) {
  return reinterpret_cast<const void*>(kernel);
}

template <typename T, typename Table, typename Weight, Mode kMode>
const void* direct_kernel_in(Variant variant) {
  constexpr bool kNorms = !std::is_void_v<Weight>;
  if (variant.run == 1) {
    return variant.staged ? erased(direct_kernel<T, Table, Weight, 1, kNorms, kMode>)
                          : erased(direct_kernel<T, Table, Weight, 1, false, kMode>);
  }
  return variant.staged ? erased(direct_kernel<T, Table, Weight, 2, kNorms, kMode>)
                        : erased(direct_kernel<T, Table, Weight, 2, false, kMode>);
}

template <typename T, typename Table, typename Weight>
const void* direct_kernel_of(Variant variant) {
  if constexpr (std::is_void_v<Weight> || std::is_same_v<Weight, T>) {
    if (variant.mode == Mode::kExtra)
      return direct_kernel_in<T, Table, Weight, Mode::kExtra>(variant);
  }
  if constexpr (std::is_void_v<Weight> && sizeof(T) == 2) {
    if (variant.mode == Mode::kFullWidth)
      return erased(direct_kernel<T, Table, Weight, 2, false, Mode::kFullWidth>);
  }
  if constexpr (!std::is_void_v<Weight>) {
    if (variant.mode == Mode::kShifted)
      return erased(direct_kernel<T, Table, Weight, 2, true, Mode::kShifted>);
  }
  if constexpr (std::is_same_v<Weight, T>) {
    if (variant.mode == Mode::kAcross)
      return erased(direct_kernel<T, Table, Weight, 2, true, Mode::kAcross>);
  }
  return direct_kernel_in<T, Table, Weight, Mode::kPlain>(variant);
}

template <typename T, typename Table>
const void* direct_kernel_of(Variant variant) {
  if (variant.weight == DType::kOther) return direct_kernel_of<T, Table, void>(variant);
  if (variant.weight == DType::kFloat32) return direct_kernel_of<T, Table, float>(variant);
  return direct_kernel_of<T, Table, T>(variant);
}

template <typename T, bool kNorms, int kPiece = kChunk<T> / 2>
const void* piece_kernel_of(Variant variant) {
  if constexpr (kPiece > 1) {
    if (variant.piece < kPiece) return piece_kernel_of<T, kNorms, kPiece / 2>(variant);
    if (variant.run == 2) return erased(piece_kernel<T, kPiece, 2, kNorms>);
  }
  return erased(piece_kernel<T, kPiece, 1, kNorms>);
}

template <typename T, typename Rows>
const void* narrow_backward_of(Variant variant) {
  return variant.staged ? erased(backward_kernel<T, Rows, StagedSums<2, sizeof(T) == 2>>)
                        : erased(backward_kernel<T, Rows, DirectSums<2>>);
}

template <typename T, bool kAligned>
const void* kernel_of(Variant variant) {
  switch (variant.kernel) {
    case Kernel::kDirect:
      return variant.table == DType::kFloat32 ? direct_kernel_of<T, float>(variant)
                                              : direct_kernel_of<T, T>(variant);
    case Kernel::kPieces:
      return variant.staged ? piece_kernel_of<T, true>(variant)
                            : piece_kernel_of<T, false>(variant);
    case Kernel::kHeads:
      return erased(head_kernel<T, kAligned, Tables::kAny>);
    case Kernel::kFullWidthHeads:
      if constexpr (sizeof(T) == 2) return erased(head_kernel<T, false, Tables::kFullWidth>);
      break;
    case Kernel::kHidden:
      if (variant.run == 0) return erased(hidden_kernel<T, WarpCut<T>>);
      if (variant.run == 1) return erased(hidden_kernel<T, BlockCut<T, 1>, kAligned>);
      if (variant.run == 2) return erased(hidden_kernel<T, BlockCut<T, 2>, kAligned>);
      return erased(hidden_kernel<T, BlockCut<T, 4>, kAligned>);
    case Kernel::kNarrowNorm:
      return erased(narrow_norm_kernel<T, kAligned>);
    case Kernel::kWideNorm:
      return erased(wide_norm_kernel<T, kAligned>);
    case Kernel::kLongNorm:
      return erased(long_norm_kernel<T, kAligned>);
    case Kernel::kLongRows:
      return erased(long_row_kernel<T>);
    case Kernel::kHeadsBackward:
      if (!kAligned) return erased(backward_kernel<T, AnyRows<T, true, false>, StagedSums<2>>);
      if (variant.mode == Mode::kExtra)
        return narrow_backward_of<T, DirectRows<T, T, false, true>>(variant);
      return variant.table == DType::kFloat32 ? narrow_backward_of<T, DirectRows<T, float>>(variant)
                                              : narrow_backward_of<T, DirectRows<T, T>>(variant);
    case Kernel::kNarrowNormBackward:
      if (!kAligned) return erased(backward_kernel<T, AnyRows<T, false, false>, StagedSums<2>>);
      return narrow_backward_of<T, DirectRows<T, void>>(variant);
    case Kernel::kWideNormBackward: {
      using Rows = std::conditional_t<kAligned, DirectRows<T, void, true>, AnyRows<T, false, true>>;
      constexpr int kMost = most_backward_items(kChunk<T>);
      return variant.run == 1 ? erased(backward_kernel<T, Rows, SegmentSums<2>>)
                              : erased(backward_kernel<T, Rows, SegmentSums<2>, kMost>);
    }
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
