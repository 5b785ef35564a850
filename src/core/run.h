// The one way from a described pass to a back end.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"

namespace rk {

// Drops empty streams, rejects outputs that overlap anything they must not, checks positions and
// slots that are in host memory, and then runs. `context` may be null.
void run(Pass pass, DLDevice device, const rk_context* context);

// Fails if `device` is a GPU and this build has no CUDA.
void require_backend(DLDevice device);

}  // namespace rk
