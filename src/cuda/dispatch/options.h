// The options of a pass, as bits. A clear bit is always the cheaper case, so a kernel that is
// compiled for a mask of options runs every pass that sets none outside it.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace rk::cuda {

using Options = uint32_t;

enum Option : Options {
  kNorm = 1U << 0,
  kWeighted = 1U << 1,
  kDivide = 1U << 2,
  kRoundBeforeWeight = 1U << 3,
  kUnitOffset = 1U << 4,
  kInexactMean = 1U << 5,  // a row's length is no power of two
  kNormAfterRotation = 1U << 6,
  kWeightPerHead = 1U << 7,  // or the weight's gradient is, or the norm spans heads
  kWeightPerToken = 1U << 8,

  kReadInterleaved = 1U << 9,
  kWriteInterleaved = 1U << 10,
  kMovesChannels = 1U << 11,  // exactly one of the two above
  kInverse = 1U << 12,
  kStepwise = 1U << 13,
  kTiesAway = 1U << 14,
  kFullWidthTable = 1U << 15,
  kScaledTable = 1U << 16,
  kMultiAxis = 1U << 17,

  kToCache = 1U << 18,
  kQuantise = 1U << 19,  // to fp8, or from fp32 to 16 bits

  kResidual = 1U << 20,  // in a gradient, the sum's own gradient
  kSum = 1U << 21,
  kBias = 1U << 22,
  kUnroundedSum = 1U << 23,
  kGateAfter = 1U << 24,
  kGateFirst = 1U << 25,
  kWidened = 1U << 26,
  kInverseRms = 1U << 27,
  kConvertedOutput = 1U << 28,  // to a compute type other than T

  kUnalignedInput = 1U << 29,  // for the kernel's access width; the other tensors are aligned

  kWideResidual = 1U << 30,  // it and the sum are fp32, and T is not
  kFixedIndices = 1U << 31,  // a start or a padding slot by value, or slots that end early
};

inline constexpr Options kGate = kGateAfter | kGateFirst;
inline constexpr Options kAllOptions = ~Options{0};

// What one operand's arithmetic depends on, small enough to stay in registers.
struct Settings {
  Options options = 0;
  float eps = 0;
  float mean_factor = 1;  // 1 / a row's length, or with kInexactMean the length

  // Whether any of the options is set.
  RK_HOST_DEVICE bool has(Options any) const { return (options & any) != 0; }
};

}  // namespace rk::cuda
