// Telling the caller about bad positions and slots.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/pass.h"
#include "core/token.h"

struct rk_error_sink {
  std::atomic<void*> record =
      nullptr;                        // mapped host memory, made by the CUDA back end on first use
  std::atomic<uint64_t> devices = 0;  // a bit for each GPU that was given the sink
};

namespace rk {

// Throws the error for `fault`. `token` counts on across the batch.
[[noreturn]] void raise_fault(const Fault& fault, int64_t token, const char* prefix = "");

void require_usable_scale(const char* name, float scale, int64_t head);

// For a pass in host memory. Fails at the first token whose action is kPoison, at a slot that
// repeats, and at an fp8 scale that is 0 or not finite.
void reject_faults(const Pass& pass);

}  // namespace rk
