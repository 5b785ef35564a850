// The two back ends, and the parts of the C API that speak to one of them directly.
#include "dispatch/backend.h"

#include <cstring>
#include <new>

#include "core/error.h"
#include "core/fault.h"
#include "cpu/cpu.h"

#if RK_WITH_CUDA
#include "cuda/cuda.h"
#endif

namespace rk {
namespace {

constexpr Backend kCpu = {
    .in_host_memory = true,
    .begin_call = [](const rk_context&) {},
    .forward = cpu::run,
    .fuses_gradient = [](const Pass& pass, const Operand& operand,
                         int) { return cpu::fuses_gradient(pass, operand); },
    .workspace_bytes = [](const Backward&, int) { return size_t{0}; },
    .backward = cpu::run,
    .fill_zero = cpu::fill_zero,
    .project = cpu::project,
    .project_append = [](const Projection&, const Pass&, int, const rk_context&) { return false; },
    .test_bits = cpu::test_bits,
    .copy = cpu::copy,
    .fill = cpu::fill,
    .is_capturing = [](int, const rk_context&) { return false; },
    .read_back = [](void* host, const void* data, size_t bytes, int,
                    const rk_context&) { std::memcpy(host, data, bytes); },
    .allocate = [](size_t bytes, int, const rk_context&) { return ::operator new(bytes); },
    .deallocate = [](void* data, int, const rk_context&) noexcept { ::operator delete(data); },
};

#if RK_WITH_CUDA
constexpr Backend kCuda = {
    .in_host_memory = false,
    .begin_call = cuda::begin_call,
    .forward = cuda::run,
    .fuses_gradient = cuda::fuses_gradient,
    .workspace_bytes = cuda::workspace_bytes,
    .backward = cuda::run,
    .fill_zero = cuda::fill_zero,
    .project = cuda::project,
    .project_append = cuda::project_append,
    .test_bits = cuda::test_bits,
    .copy = cuda::copy,
    .fill = cuda::fill,
    .is_capturing = cuda::is_capturing,
    .read_back = cuda::read_back,
    .allocate = cuda::allocate,
    .deallocate = cuda::deallocate,
};
#endif

}  // namespace

const Backend& backend_of(DLDevice device) {
  if (device.device_type == kDLCPU) return kCpu;
#if RK_WITH_CUDA
  return kCuda;
#else
  fail(RK_UNSUPPORTED, "the tensors are on a GPU, but this build of ropekit is CPU-only: ",
       "install it again with nvcc on the PATH");
#endif
}

const rk_context& context_or_default(const rk_context* context) {
  static constexpr rk_context kDefault{};
  if (context == nullptr) return kDefault;
  require(context->threads >= 0, "the context's threads must not be negative, got ",
          context->threads);
  return *context;
}

}  // namespace rk

int rk_built_with_cuda() { return RK_WITH_CUDA; }

rk_status rk_error_sink_create(rk_error_sink** sink) {
  return rk::guarded("error_sink_create", [&] {
    rk::require(sink != nullptr, "sink is required");
    *sink = new rk_error_sink;
  });
}

void rk_error_sink_destroy(rk_error_sink* sink) {
#if RK_WITH_CUDA
  if (sink != nullptr) rk::cuda::release(*sink);
#endif
  delete sink;
}

rk_status rk_check([[maybe_unused]] rk_error_sink* sink) {
#if RK_WITH_CUDA
  return rk::guarded("check", [&] { rk::cuda::check(sink); });
#else
  return RK_OK;
#endif
}

const char* rk_cpu_target_name(int32_t index) { return rk::cpu::target_name(index); }

rk_status rk_set_cpu_target(const char* name) {
  return rk::guarded("set_cpu_target", [&] { rk::cpu::set_target(name); });
}
