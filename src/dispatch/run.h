// The one way from a described pass to a back end.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"
#include "core/strides.h"
#include "dispatch/backend.h"

namespace rk {

// With this as its `errors`, a context ends a forward pass after the checks that read no memory. It
// is for the Python package's tensors that have none. Being the context's own address, it is
// neither a sink that the C API hands out nor a constant that a caller could hit upon.
inline rk_error_sink* check_only_mark(const rk_context& context) {
  return reinterpret_cast<rk_error_sink*>(const_cast<rk_context*>(&context));
}

// Rejects outputs that overlap anything they must not, checks the values that are in host memory,
// and only then writes.
void run(Pass& pass, const Device& device, const OuterAxes& outer = {});

// Likewise for a gradient. Unlike a back end, this takes any norm, or none, on each operand.
void run(const Backward& backward, const Device& device, rk_workspace* workspace);

// ---- The steps of run(), for a call that checks once and then writes in several steps ----

inline bool is_empty(const Pass& pass, const Operand& operand) {
  return pass.batch == 0 || pass.tokens == 0 || operand.heads == 0 || operand.width == 0;
}

// Checks the back ends' limits, and the values that are in host memory. On a GPU, raises the error
// that an earlier call left pending.
void require_runnable(const Pass& pass, const Device& device);

// False, with the size in the workspace, if the caller must first supply memory. Fails with
// `missing` if there is no way to say so.
bool has_workspace(rk_workspace* workspace, size_t needed, const char* missing);

// Drops empty and unchanged operands, and hands the rest to the back end.
void submit(Pass& pass, const Device& device);

}  // namespace rk
