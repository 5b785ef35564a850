// The one way from a described pass to a back end.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"

namespace rk {

// Drops empty operands, rejects outputs that overlap anything they must not, checks positions and
// slots that are in host memory, and then runs. `context` may be null.
void run(Pass& pass, DLDevice device, const rk_context* context);

// Likewise for a gradient. Unlike a back end, this takes any norm, or none, on each operand.
void run(const Backward& backward, DLDevice device, rk_workspace* workspace,
         const rk_context* context);

// Checks `context`, which may be null.
const rk_context& context_or_default(const rk_context* context);

// Fails if `device` is a GPU and this build has no CUDA.
void require_backend(DLDevice device);

}  // namespace rk
