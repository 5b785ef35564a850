// How a kernel's bad position or slot reaches the host without the host waiting for it.
#pragma once

#include <ropekit/ropekit.h>

#include <cstdint>

namespace rk::cuda {

// In mapped host memory. A kernel writes it with one 16-byte store.
struct alignas(16) ErrorFlag {
  static constexpr int kKindBits = 3;
  static constexpr uint32_t kLastToken = UINT32_MAX >> kKindBits;

  int64_t value;
  uint32_t limit;
  uint32_t tag;  // the token above the FaultKind; 0 when nothing is pending
};

// The flag of the context's sink, for kernels to write.
ErrorFlag* error_flag(const rk_context& context, int device);

}  // namespace rk::cuda
