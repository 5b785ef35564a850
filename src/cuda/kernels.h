// The compiled kernels, for the planners to choose from.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace rk::cuda {

enum class Kernel : uint8_t {
  // A thread takes one item of several heads. These take a Plan.
  kDirectHeads,  // the common options; sums, if any, need no shared memory
  kHeads,
  kFullWidthHeads,  // full-width tables and ties away from zero; no norm
  kNarrowNorm,      // a norm and its extras, with no rotation
  // A block takes a row, and reads it twice.
  kWideNorm,
  kRows,
  // These take a BackwardPlan.
  kDirectHeadsBackward,
  kHeadsBackward,
  kRowsBackward,
};

inline constexpr int kMaxHeadThreads = 256;
inline constexpr int kMaxRowThreads = 512;

// `aligned` promises that every chunk is whole, and aligned in every tensor of T.
const void* float32_kernel(Kernel kernel, bool aligned);
const void* float16_kernel(Kernel kernel, bool aligned);
const void* bfloat16_kernel(Kernel kernel, bool aligned);

inline const void* find_kernel(Kernel kernel, DType dtype, bool aligned) {
  if (dtype == DType::kFloat32) return float32_kernel(kernel, aligned);
  if (dtype == DType::kFloat16) return float16_kernel(kernel, aligned);
  return bfloat16_kernel(kernel, aligned);
}

// Takes a Reduction.
const void* reduction_kernel();

}  // namespace rk::cuda
