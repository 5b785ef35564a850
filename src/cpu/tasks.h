// What one task does, compiled for each instruction set.
#pragma once

#include <cstdint>

#include "core/pass.h"
#include "cpu/isa.h"
#include "cpu/walk.h"

namespace rk::cpu {

// Each share of a backward pass adds up its own rows' weight gradients, and the shares' totals are
// then added in order.
struct WeightTotals {
  static constexpr int64_t kPadding = 32;  // a whole number of blocks on every instruction set

  float* data = nullptr;  // [shares, heads, width], the last in lane order; null without a gradient
  int64_t heads = 0;      // 1 if they are summed too
  int64_t width = 0;      // padded

  float* at(int64_t share, int64_t head) const {
    return data + (((share * heads) + (heads == 1 ? 0 : head)) * width);
  }
};

RK_DECLARE_PER_ISA(void run_share(const Pass& pass, const Share& share))
RK_DECLARE_PER_ISA(void run_backward_share(const Backward& backward, const Share& share,
                                           const WeightTotals* totals, int64_t index))
RK_DECLARE_PER_ISA(void store_weight_gradient(const Operand& operand, const View& gradient,
                                              const WeightTotals& totals, int64_t shares))

}  // namespace rk::cpu
