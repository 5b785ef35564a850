// Checks the arguments that all heads of a token share, and describes them in a pass whose `batch`
// and `tokens` are set. `q` gives the device.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"
#include "core/tensor.h"

namespace rk {

// The table, the positions and the options.
void describe_rotation(const rk_rotation& rotation, const Tensor& q, Pass& pass);

// The slots, and the outputs of operands 1 and 2. The operands and the rotation come first.
void describe_cache(const rk_cache& cache, const Tensor& q, Pass& pass);

}  // namespace rk
