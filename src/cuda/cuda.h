// The CUDA back end. Passes arrive valid and not empty. No function allocates device memory, and
// only check() waits.
#pragma once

#include <ropekit/ropekit.h>

#include <cstddef>

#include "core/pass.h"

namespace rk::cuda {

inline constexpr bool kBuilt = RK_WITH_CUDA != 0;

// Defined only where kBuilt holds: call them under `if constexpr`.
void run(const Pass& pass, int device, const rk_context& context);
bool fuses_gradient(const Pass& pass, const Operand& operand);
size_t workspace_bytes(const Backward& backward);
void run(const Backward& backward, void* workspace, int device, const rk_context& context);

void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context);

// Raises what is pending in the context's sink. Each call on a GPU starts with this.
void begin_call(const rk_context& context);
void check(rk_error_sink* sink);
void release(rk_error_sink& sink) noexcept;

}  // namespace rk::cuda
