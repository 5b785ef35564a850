// What the kernels of a gradient are told. Their blocks loop over tasks, and leave their share of
// the weight's gradient in the workspace as rows of a matrix, which a second kernel sums.
#pragma once

#include <cstdint>

#include "cuda/digest.h"
#include "cuda/plan.h"

namespace rk::cuda {

struct GradientLayout {
  uint32_t tasks = 0;
  uint32_t slots = 0;         // tasks in progress at once
  uint32_t token_slots = 0;   // likewise tokens, if each slot keeps to one head; otherwise 0
  bool per_head = false;      // each slot writes its own row of partials
  float* partials = nullptr;  // absent if the weight's gradient is not wanted
  Steps upstream_steps;
  View upstream;
};

struct BackwardPlan {
  // With the Steps of the gradients, only for DirectRows.
  DirectTokens tokens;
  DirectOperand operands[kMaxOperands];
  Steps sum_steps;

  View upstream_sum;
  GradientLayout gradients[kMaxOperands];
  Plan plan;
};

struct Reduction {
  struct Matrix {
    const float* partials = nullptr;
    int rows = 0;
    int columns = 0;  // heads x width, or width
    Divisor width;
    View result;
  };
  static constexpr int kThreads = 512;
  static constexpr int kColumns = 8;  // of a block: one 32-byte sector
  static constexpr int kWideColumns = 64;

  Matrix matrices[kMaxOperands];  // one for each blockIdx.y
};

}  // namespace rk::cuda
