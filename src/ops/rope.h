#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"
#include "core/tensor.h"

namespace rk {

// Checks rk_rope's arguments, and describes them in the blank `pass`. `q` is args.q.in.
void describe_rope(const rk_rope_args& args, const rk_serving& serving, const Tensor& q,
                   Pass& pass);

}  // namespace rk
