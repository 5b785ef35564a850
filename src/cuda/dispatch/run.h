// Runs a plan: fills in its kernel's parameters, and launches it.
#pragma once

#include <ropekit/ropekit.h>

#include <cstddef>

#include "cuda/dispatch/plan.h"

namespace rk::cuda {

// For launch(). `variant` is in variants_of(dtype).
const void* code_of(const Variant* variant, DType dtype);

QkvParams qkv_params(const Problem& problem, const Plan& plan, ErrorFlag* error);

size_t workspace_bytes(const Plan& plan);

// Only a gradient needs the workspace.
void run(const Problem& problem, const Plan& plan, void* workspace, int device,
         const rk_context& context);

}  // namespace rk::cuda
