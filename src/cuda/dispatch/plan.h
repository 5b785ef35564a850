// How one variant would run a problem: its grid, and what each block and thread takes.
#pragma once

#include <cstddef>
#include <optional>

#include "cuda/dispatch/problem.h"
#include "cuda/dispatch/variants.h"
#include "cuda/runtime/device.h"

namespace rk::cuda {

// Each kernel uses some of these, as its parameters in params.h show.
struct Plan {
  const Variant* variant = nullptr;  // in variants_of()
  LaunchConfig launch;
  TokenRange tokens;
  HeadLayout layouts[kMaxOperands];
  SmemLayout smem[kMaxOperands];
  uint32_t rows = 0;
  Partials partials[kMaxOperands];  // with no data yet
  int32_t stages = 0;
  int32_t stages_start = 0;
};

// Of a count that is known to fit.
inline int narrowed(int64_t count) { return static_cast<int>(count); }

// Rows of `count` terms, as sum_by_four() reads them.
SmemRows smem_rows(int count);

// The operand's fragments at `vec` channels an access, with `group` heads to a group.
HeadLayout layout_of(const Pass& pass, const Operand& operand, int vec, int group);

// The threads that hold a wide row with one fragment each.
inline int64_t segment_threads(const Problem& problem) {
  return ceil_div(problem.operands()[0].width, kSegment) * kPartials / problem.full_vec();
}

// Nothing if the problem's rows do not fit the variant's block on this device. The variant must be
// compiled for its options, dtypes and alignment.
std::optional<Plan> plan_for(const Variant& variant, const Problem& problem,
                             const DeviceInfo& device);

}  // namespace rk::cuda
