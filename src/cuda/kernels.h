// The compiled kernels, for the planners to choose from.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace rk::cuda {

enum class Kernel : uint8_t {
  kDirect,  // takes a DirectPlan
  kPieces,  // likewise
  kHidden,  // takes a HiddenPlan

  // These take a Plan. A thread takes one item of several heads:
  kHeads,
  kFullWidthHeads,  // full-width tables and ties away from zero; no norm
  // A norm and its extras, with no rotation:
  kNarrowNorm,
  kWideNorm,
  // Rows that a block cannot hold, and so reads twice:
  kLongNorm,
  kLongRows,

  // These take a BackwardPlan.
  kHeadsBackward,
  kNarrowNormBackward,
  kWideNormBackward,
  kLongNormBackward,
};

// Threads of a block. The kernels for wide norms need fewer registers, and take kMostThreads.
inline constexpr int kMaxHeadThreads = 256;
inline constexpr int kMaxRowThreads = 512;
inline constexpr int kMostThreads = 1024;

// A gradient's kernel holds a hidden state up to this width.
inline constexpr int kWidestHeldRow = 16384;
constexpr int most_backward_items(int chunk) {
  return kWidestHeldRow / kMaxRowThreads / (2 * chunk);
}

// Options that the direct kernels are compiled for apart, since they cost registers.
enum class Mode : uint8_t {
  kPlain,
  // Several axes. Forward, also a scaled table, a pairing that moves channels, a norm after the
  // rotation, and kNotForOneHead.
  kExtra,
  kFullWidth,  // full-width tables and ties away from zero; no norm
  kShifted,    // inputs at any address
  kAcross,     // every norm spans heads
};

struct Variant {
  Kernel kernel;
  // Every chunk is whole, and aligned in every tensor but weights and tables. A gradient whose rows
  // a block holds is also digested.
  bool aligned = true;
  // Where the kernel is compiled for them: T or float32. The weight's is kOther if no operand has a
  // norm.
  DType table = DType::kOther;
  DType weight = DType::kOther;
  // Pairs of chunks for each thread. For kHidden, 0 is a warp to each row.
  int run = 1;
  bool staged = false;  // norms take StagedSums, not DirectSums
  Mode mode = Mode::kPlain;
  int piece = 0;  // the channels of one access
};

const void* float32_kernel(Variant variant);
const void* float16_kernel(Variant variant);
const void* bfloat16_kernel(Variant variant);

inline const void* find_kernel(DType dtype, Variant variant) {
  if (dtype == DType::kFloat32) return float32_kernel(variant);
  return dtype == DType::kFloat16 ? float16_kernel(variant) : bfloat16_kernel(variant);
}

// Takes a Reduction, with kWideColumns or kColumns to a block.
const void* reduction_kernel(bool wide);

}  // namespace rk::cuda
