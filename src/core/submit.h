// The steps of run(), for a gradient that checks once and then submits several passes.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"

namespace rk {

inline bool is_empty(const Pass& pass, const Operand& operand) {
  return pass.batch == 0 || pass.tokens == 0 || operand.heads == 0 || operand.width == 0;
}

// Checks the back ends' limits, and positions and slots that are in host memory. On a GPU, raises
// the error that an earlier call left pending.
void require_runnable(const Pass& pass, DLDevice device, const rk_context& context);

// Drops empty operands, and hands the rest to the device's back end.
void submit(Pass& pass, DLDevice device, const rk_context& context);

}  // namespace rk
