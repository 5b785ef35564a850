// The parts of the C API that are about the library, not about an operator.
#include <ropekit/ropekit.h>

#include "core/error.h"
#include "core/fault.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

const char* rk_version() { return RK_VERSION; }

int rk_built_with_cuda() { return rk::cuda::kBuilt ? 1 : 0; }

rk_status rk_error_sink_create(rk_error_sink** sink) {
  return rk::guarded("error_sink_create", [&] {
    rk::require(sink != nullptr, "sink is required");
    *sink = new rk_error_sink;
  });
}

void rk_error_sink_destroy(rk_error_sink* sink) {
  if constexpr (rk::cuda::kBuilt) {
    if (sink != nullptr) rk::cuda::release(*sink);
  }
  delete sink;
}

rk_status rk_check([[maybe_unused]] rk_error_sink* sink) {
  return rk::guarded("check", [&] {
    if constexpr (rk::cuda::kBuilt) rk::cuda::check(sink);
  });
}

const char* rk_cpu_target_name(int32_t index) { return rk::cpu::target_name(index); }

rk_status rk_set_cpu_target(const char* name) {
  return rk::guarded("set_cpu_target", [&] { rk::cpu::set_target(name); });
}
