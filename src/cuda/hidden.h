// The norm of a hidden state: rows one stride apart, a weight and a result of T, and no
// extras but a residual and its rounded sum. Like cuda/direct.h, it is digested for a short kernel.
#pragma once

#include <cstdint>

#include "cuda/plan.h"

namespace rk::cuda {

struct HiddenPlan {
  struct Rows {
    char* first = nullptr;
    int64_t stride = 0;  // in bytes
  };

  Rows in;
  Rows out;
  Rows residual;
  Rows sum;
  Rows weight;  // one for each head
  Divisor heads;
  Settings settings;
  uint32_t rows = 0;
  uint32_t ahead = 0;
  int32_t width = 0;
  Segments segments;
};

// Launches the kernel for hidden states if it suits the plan, whose chunks are whole. Only their
// addresses in the input may not be `aligned`.
bool try_hidden(const Plan& plan, bool aligned, int device, const rk_context& context);

}  // namespace rk::cuda
