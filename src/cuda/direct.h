// The common passes, on digested tensors.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/digest.h"
#include "cuda/kernels.h"

namespace rk::cuda {

// The plain kernel for one head a thread is compiled without these.
inline constexpr uint32_t kNotForOneHead = bit(Option::kReadInterleaved) |
                                           bit(Option::kWriteInterleaved) | bit(Option::kInverse) |
                                           bit(Option::kQuantise) | bit(Option::kUnitOffset);

struct DirectPlan {
  uint32_t second_block = UINT32_MAX;  // where the second and third operands start
  uint32_t third_block = UINT32_MAX;
  Divisor tokens;
  uint32_t total = 0;
  uint32_t slab = 0;
  uint32_t ahead = 0;
  Lookup lookup;
  DirectTokens direct_tokens;
  DirectOperand operands[kMaxOperands];

  // Read only by the kernels that stage their sums.
  struct Staging {
    Stage stage;
    Divisor row_threads;
  } stagings[kMaxOperands];
  char* widened = nullptr;
  Steps widened_steps;

  // Read only for a token that `lookup` does not vouch for.
  FaultRecord* faults = nullptr;
  Pass pass;
};

// Launches the direct kernel if it suits the plan, which has its slabs and whole chunks. Only their
// addresses in the inputs may not be `aligned`.
bool try_direct(Plan& plan, bool aligned, int device, const rk_context& context);

// Digests a plan that has been dealt, and launches the kernel unless its offsets need more bits.
bool launch_direct(const Plan& plan, const Variant& variant, const Geometry& geometry, int device,
                   const rk_context& context);

}  // namespace rk::cuda
