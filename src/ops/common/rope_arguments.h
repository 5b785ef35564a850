// Checks the arguments that all heads of a token share, and describes them in a pass whose `batch`
// and `tokens` are set. `q` gives the device.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"
#include "core/tensor.h"

namespace rk {

// The table, the positions and the options.
void describe_rotation(const rk_rotation& rotation, const Tensor& q, Pass& pass);

// The scale of operand 0, which must be present just if its output is fp8.
void describe_q_scale(const DLTensor* scale, const Tensor& q, Pass& pass);

// The slots, and the outputs of the other operands. The operands and the rotation come first.
void describe_cache(const rk_rope_args& args, const rk_serving& serving, const Tensor& q,
                    Pass& pass);

}  // namespace rk
