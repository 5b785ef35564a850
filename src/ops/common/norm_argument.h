// Checks an rk_norm, and describes it for a pass.
#pragma once

#include <ropekit/ropekit.h>

#include <cstdint>

#include "core/pass.h"
#include "core/tensor.h"

namespace rk {

// What messages call the parts of a norm.
struct NormNames {
  const char* norm;
  const char* weight;
  const char* weight_gradient;
};

// `heads` is how many rows of x may each have a weight of their own.
Norm describe_norm(const NormNames& names, const rk_norm& norm, const Tensor& x, int64_t heads);

// An absent view if `gradient` is null. `norm`, which may be null, has been checked.
View describe_weight_gradient(const NormNames& names, const rk_norm* norm, const DLTensor* gradient,
                              const Tensor& x);

}  // namespace rk
