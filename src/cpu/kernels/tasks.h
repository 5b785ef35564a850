// What one task does, compiled for each instruction set.
#pragma once

#include <cstdint>

#include "core/pass.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/tiles.h"

namespace rk::cpu {

// Each task of a backward pass adds up its own rows' weight gradients, and the tasks' totals are
// then added in order.
struct WeightTotals {
  static constexpr int64_t kPadding = 32;  // a whole number of blocks on every instruction set

  float* data = nullptr;  // [tasks, heads, width], the last in lane order; null without a gradient
  int64_t heads = 0;      // 1 if they are summed too
  int64_t width = 0;      // padded

  float* at(int64_t task, int64_t head) const {
    return data + (((task * heads) + (heads == 1 ? 0 : head)) * width);
  }
};

RK_DECLARE_PER_ISA(void run_task(const Pass& pass, const TaskRange& range))
RK_DECLARE_PER_ISA(void run_backward_task(const Backward& backward, const TaskRange& range,
                                          const WeightTotals* totals, int64_t index))
RK_DECLARE_PER_ISA(void store_weight_gradient(const Operand& operand, const View& gradient,
                                              const WeightTotals& totals, int64_t tasks))

}  // namespace rk::cpu
