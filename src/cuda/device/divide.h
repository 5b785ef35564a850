// Division by a shared divisor in three operations. tests/cpp/cuda/divide_test.cc proves it.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace rk::cuda {

// Within these bounds no step overflows or loses a bit to underflow, so only significands matter.
inline constexpr float kSmallestDivisor = 0x1p-40F;
inline constexpr float kLargestDivisor = 0x1p40F;
inline constexpr float kSmallestDividend = 0x1p-60F;
inline constexpr float kLargestDividend = 0x1p60F;

// Equals x / divisor if x has at most 11 significant bits, as fp16 and bf16 have, and `reciprocal`
// is 1 / divisor rounded.
// The signs are placed so that a zero keeps its own.
RK_HOST_DEVICE float divide_short(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(fmaf(estimate, divisor, -x), -reciprocal, estimate);
}

}  // namespace rk::cuda
