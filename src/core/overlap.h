// Rejects outputs that share memory with themselves, with each other or with an input.
#pragma once

#include "core/pass.h"
#include "core/strides.h"
#include "core/tensor.h"

namespace rk {

// An output may be exactly its own operand's input, and the sum exactly the residual.
void reject_overlap(const Pass& pass, const OuterAxes& outer = {});
// Gradients share memory with nothing.
void reject_overlap(const Backward& backward);
// For an output that no pass describes.
void reject_overlap(const Tensor& out, const Tensor& other);

}  // namespace rk
