// What the forward and backward planners share: cutting heads into items, and telling which tensors
// allow wide accesses.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "cuda/plan.h"

namespace rk::cuda {

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int whole_warps(int64_t threads) {
  return static_cast<int>(ceil_div(threads, kWarp) * kWarp);
}

inline std::span<const Operand> operands_of(const Pass& pass) {
  return {pass.operands, static_cast<size_t>(pass.operand_count)};
}

inline int chunk_size(const Pass& pass) { return pass.dtype() == DType::kFloat32 ? 4 : 8; }

// Whether the operand's rotated channels, their halves and its plain channels all start and end at
// multiples of `elements`, a power of two.
bool is_cut_at(const Pass& pass, const Operand& operand, int elements);

// Whether any `elements` channels from a multiple of that many are one aligned piece.
bool is_aligned(const View& view, int elements);

// Whether every piece of `elements` channels is whole, and aligned in the operand's input and
// output.
bool is_aligned(const Pass& pass, const Operand& operand, int elements);

// Makes one head of a token's heads, if a norm spans them and they lie end to end in the operand's
// views and in `others`.
void merge_heads(Operand& operand, std::initializer_list<View*> others);

// The threads that hold a row, with one item each.
inline int64_t row_threads(const Operand& operand, const Layout& layout) {
  return int64_t{layout.items.value} * (operand.norm.across_heads ? operand.heads : 1);
}

// Likewise for a row laid out by segments.
inline int64_t segment_threads(const Pass& pass, const Layout& layout) {
  return int64_t{layout.segments.value} * kPartials / chunk_size(pass);
}

// Cuts a head into items of two pieces, each of `piece` channels.
void cut_items(const Pass& pass, const Operand& operand, int piece, Layout& layout);

// Fills in everything but the threads, for the plan's pass.
void lay_out_channels(Plan& plan);

// Whether, in a digested pass, every norm's items are laid out as DirectSums wants.
bool folds_directly(const Pass& pass);

inline bool needs_full_width(const Pass& pass) {
  return pass.rotation.full_width || pass.rotation.rounding == Rounding::kFp32TiesAway;
}

inline bool only_normalises(const Pass& pass) {
  const Operand& operand = pass.operands[0];
  return pass.operand_count == 1 && operand.norm && !operand.rotate && !operand.to_cache;
}

// Fails beyond the 32 bits that kernels count threads, blocks and tokens in.
uint32_t countable(int64_t count);

}  // namespace rk::cuda
