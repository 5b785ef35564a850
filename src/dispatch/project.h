// The way from a described projection to a back end. It has passed reject_overlap().
#pragma once

#include <ropekit/ropekit.h>

#include "core/projection.h"
#include "dispatch/backend.h"

namespace rk {

void run(Projection& projection, const Device& device);

// Linear i feeds the pass's operand i. Neither the projection's `out` nor any `in` has data yet.
void run(Projection& projection, Pass& pass, const Device& device, rk_workspace* workspace);

}  // namespace rk
