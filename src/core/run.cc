#include "core/run.h"

#include "core/error.h"
#include "core/fault.h"
#include "core/overlap.h"
#include "core/submit.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace rk {

void require_backend(DLDevice device) {
  if (device.device_type != kDLCPU && !cuda::kBuilt) {
    fail(RK_UNSUPPORTED, "the tensors are on a GPU, but this build of ropekit is CPU-only: ",
         "install it again with nvcc on the PATH");
  }
}

const rk_context& context_or_default(const rk_context* context) {
  static constexpr rk_context kDefault{};
  if (context == nullptr) return kDefault;
  require(context->threads >= 0, "the context's threads must not be negative, got ",
          context->threads);
  return *context;
}

void require_runnable(const Pass& pass, DLDevice device,
                      [[maybe_unused]] const rk_context& context) {
  require_backend(device);
  bool empty = true;
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    empty = empty && is_empty(pass, operand);
    require(int64_t{operand.heads} * operand.width <= kMaxTokenElements,
            "heads x width must be at most 2^30, got ", operand.heads, " x ", operand.width);
    require(!regroups(pass, operand) || operand.width <= kMaxRegroupedWidth,
            "a pairing that moves channels takes heads up to ", kMaxRegroupedWidth, " wide, got ",
            operand.width);
  }
  if (device.device_type == kDLCPU) {
    if (!empty) reject_faults(pass);
  } else if constexpr (cuda::kBuilt) {
    cuda::begin_call(context);
  }
}

void submit(Pass& pass, DLDevice device, const rk_context& context) {
  int kept = 0;
  for (int i = 0; i < pass.operand_count; ++i) {
    if (is_empty(pass, pass.operands[i])) continue;
    if (kept != i) pass.operands[kept] = pass.operands[i];
    ++kept;
  }
  pass.operand_count = kept;
  if (kept == 0) return;
  if (device.device_type == kDLCPU) {
    cpu::run(pass, context);
  } else if constexpr (cuda::kBuilt) {
    cuda::run(pass, device.device_id, context);
  }
}

void run(Pass& pass, DLDevice device, const rk_context* optional_context) {
  const rk_context& context = context_or_default(optional_context);
  reject_overlap(pass);
  require_runnable(pass, device, context);
  submit(pass, device, context);
}

}  // namespace rk
