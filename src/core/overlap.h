// Rejects outputs that share memory with themselves, with each other or with an input.
#pragma once

#include "core/pass.h"

namespace rk {

// An output may be exactly its own operand's input, and the sum exactly the residual.
void reject_overlap(const Pass& pass);
// Gradients share memory with nothing.
void reject_overlap(const Backward& backward);

}  // namespace rk
