// Rejects outputs that share memory with themselves, with each other or with an input.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"
#include "core/projection.h"
#include "core/strides.h"
#include "core/tensor.h"

namespace rk {

// An output may be exactly its own operand's input, and the sum exactly the residual.
void reject_overlap(const Pass& pass, const OuterAxes& outer = {});
// Gradients share memory with nothing, and neither does the workspace, which may have no data.
void reject_overlap(const Backward& backward, const rk_workspace& workspace);
// The output may be exactly the residual.
void reject_overlap(const Projection& projection);
// The projection feeds the pass, through its `out` if that is present.
void reject_overlap(const Projection& projection, const Pass& pass);
// For an output that no pass describes.
void reject_overlap(const Tensor& out, const Tensor& other);

}  // namespace rk
