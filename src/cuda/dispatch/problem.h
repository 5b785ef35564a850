// A pass or a gradient, with the facts about it that the choice of a kernel depends on.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/dispatch/params.h"

namespace rk::cuda {

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

// The largest count of threads, blocks, tokens or rows that the fast kernels index in 32 bits.
inline constexpr int64_t kMaxCount = INT32_MAX - 4096;

struct Problem {
  explicit Problem(const Pass& pass);
  // Operands [first, first + count) of a gradient.
  Problem(const Backward& backward, int first, int count);

  const Pass& pass() const { return call.pass; }
  std::span<const Operand> operands() const {
    return {call.pass.operands, static_cast<size_t>(call.pass.operand_count)};
  }
  int64_t tokens() const { return call.pass.batch * call.pass.tokens; }
  int element_bytes() const { return call.pass.dtype() == DType::kFloat32 ? 4 : 2; }
  // The channels of the widest access there is.
  int full_vec() const { return element_bytes() == 4 ? kVecBytes / 4 : kVecBytes / 2; }

  // As given, but the heads of a norm across them are one head where they lie end to end, and an
  // axis of one element has the stride 0.
  Backward call;
  bool is_gradient = false;

  Settings settings[kMaxOperands];
  Options options = 0;  // of any operand
  // The most channels that one access can take, in the inputs and in everything else. 0 if channels
  // are not adjacent, or if strides or counts need more than 32 bits.
  int input_vec = 0;
  int vec = 0;
  uint32_t table_dtypes = 0;  // a bit for each DType that occurs
  uint32_t weight_dtypes = 0;
  bool only_normalises = false;    // one operand, head by head, with no rotation or cache
  bool heads_are_segments = true;  // of every operand with a norm: see is_one_segment()

 private:
  void analyse();
};

inline uint32_t bit_of(DType dtype) { return 1U << static_cast<int>(dtype); }

// The most elements, up to eight, that aligned accesses can take from anywhere in the view.
int alignment_of(const View& view);

// Those of a norm whose rows have `length` elements.
Settings settings_of(const Norm& norm, int length);

// The elements of one row of the operand's norm.
inline int row_length(const Operand& operand) {
  return operand.width * (operand.norm.across_heads ? operand.heads : 1);
}

// Whether a head is one segment of a sum, and each of its fragments has a Vec of either half.
inline bool is_one_segment(const Pass& pass, const Operand& operand) {
  return operand.width == kSegment && (!operand.rotate || 2 * pass.rotation.pairs == kSegment);
}

}  // namespace rk::cuda
