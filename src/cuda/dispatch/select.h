// The choice of a kernel: a pure function of the problem and the device. All variants give the same
// bits, but for a weight's gradient.
#pragma once

#include <optional>

#include "cuda/dispatch/plan.h"

namespace rk::cuda {

Plan select(const Problem& problem, const DeviceInfo& device);

// The entry of variants_of(dtype) that equals `variant`. Fails if there is none.
const Variant& compiled(const Variant& variant, DType dtype);

// The plan with this variant, which must be compiled, or nothing if it cannot run the problem.
std::optional<Plan> force(const Variant& variant, const Problem& problem, const DeviceInfo& device);

}  // namespace rk::cuda
