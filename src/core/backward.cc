// Composes a gradient from what the back ends have: passes, and the fused gradient of a norm.
#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/overlap.h"
#include "core/run.h"
#include "core/submit.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace rk {
namespace {

// An operand takes one of these ways, with y its `out`:
//
//   no norm                  y = unrotate(g)
//   fused                    y = norm'(x, unrotate(g))
//   other norms, before      y = unrotate(g);  y = norm'(x, y)
//   after the rotation       y = rotate(x);    y = norm'(y, g);  y = unrotate(y)
struct Steps {
  Pass rotate;
  Pass unrotate_first;
  Backward fused;
  Backward separate;
  Pass unrotate_last;
};

void add_rotation(Pass& pass, const Operand& operand, const View& in) {
  Operand& added = pass.operands[pass.operand_count++];
  added = operand;
  added.in = in;
  added.norm = {};
}

void add_norm(Backward& backward, const Operand& operand, const View& upstream,
              const View& weight) {
  const int index = backward.pass.operand_count++;
  backward.pass.operands[index] = operand;
  backward.upstream[index] = upstream;
  backward.weight_gradient[index] = weight;
}

// Whether the back end reverses the operand's rotation inside the gradient of its norm.
bool fuses(const Pass& pass, const Operand& operand, DLDevice device) {
  if constexpr (cuda::kBuilt) {
    if (device.device_type != kDLCPU) return cuda::fuses_gradient(pass, operand);
  }
  return !operand.norm.across_heads && operand.width <= kMaxFusedBackwardWidth;
}

Steps compose(const Backward& whole, DLDevice device) {
  Pass blank = whole.pass;
  blank.operand_count = 0;
  Steps steps = {blank, blank, {blank}, {{blank.batch, blank.tokens}}, blank};
  steps.rotate.rotation = reversed(blank.rotation);
  steps.separate.upstream_sum = whole.upstream_sum;

  for (int i = 0; i < whole.pass.operand_count; ++i) {
    Operand operand = whole.pass.operands[i];
    View upstream = whole.upstream[i];
    if (is_empty(whole.pass, operand)) continue;
    if (operand.norm.stage == NormStage::kAfterRotation) {
      add_rotation(steps.rotate, operand, operand.in);
      add_rotation(steps.unrotate_last, operand, operand.out);
      operand.in = operand.out;
      operand.norm.stage = NormStage::kBeforeRotation;
    } else if (operand.rotate) {
      if (operand.norm && fuses(whole.pass, operand, device)) {
        add_norm(steps.fused, operand, upstream, whole.weight_gradient[i]);
        continue;
      }
      add_rotation(steps.unrotate_first, operand, upstream);
      upstream = operand.out;
    }
    operand.rotate = false;
    if (operand.norm) add_norm(steps.separate, operand, upstream, whole.weight_gradient[i]);
  }
  return steps;
}

size_t workspace_bytes(const Steps& steps, DLDevice device) {
  if constexpr (cuda::kBuilt) {
    if (device.device_type == kDLCPU) return 0;
    return std::max(cuda::workspace_bytes(steps.fused), cuda::workspace_bytes(steps.separate));
  }
  return 0;
}

void submit(const Backward& backward, DLDevice device, void* workspace, const rk_context& context) {
  if (backward.pass.operand_count == 0) return;
  if (device.device_type == kDLCPU) {
    cpu::run(backward, context);
  } else if constexpr (cuda::kBuilt) {
    cuda::run(backward, workspace, device.device_id, context);
  }
}

// A weight's gradient over no rows.
void fill_zero(const View& view, const Operand& operand, DLDevice device,
               const rk_context& context) {
  const int heads = view.head == 0 ? 1 : operand.heads;
  if (device.device_type == kDLCPU) {
    const int size = size_of(view.dtype);
    for (int64_t i = 0; i < int64_t{heads} * operand.width; ++i) {
      const int64_t offset = (i / operand.width * view.head) + (i % operand.width * view.channel);
      std::memset(static_cast<char*>(view.data) + (offset * size), 0, size);
    }
  } else if constexpr (cuda::kBuilt) {
    cuda::fill_zero(view, heads, operand.width, device.device_id, context);
  }
}

}  // namespace

void run(const Backward& backward, DLDevice device, rk_workspace* workspace,
         const rk_context* optional_context) {
  const rk_context& context = context_or_default(optional_context);
  reject_overlap(backward);
  require_runnable(backward.pass, device, context);
  Steps steps = compose(backward, device);

  const size_t needed = workspace_bytes(steps, device);
  void* scratch = workspace != nullptr ? workspace->data : nullptr;
  if (needed > 0) {
    require(workspace != nullptr, "weight gradients on a GPU need a workspace");
    if (scratch == nullptr) {
      workspace->bytes = needed;
      return;
    }
    require(workspace->bytes >= needed, "the workspace must have ", needed, " bytes, got ",
            workspace->bytes);
    require(reinterpret_cast<uintptr_t>(scratch) % 16 == 0,
            "the workspace must be aligned to 16 bytes");
  }

  submit(steps.rotate, device, context);
  submit(steps.unrotate_first, device, context);
  submit(steps.fused, device, scratch, context);
  submit(steps.separate, device, scratch, context);
  submit(steps.unrotate_last, device, context);
  for (int i = 0; i < backward.pass.operand_count; ++i) {
    const Operand& operand = backward.pass.operands[i];
    if (backward.weight_gradient[i] && is_empty(backward.pass, operand)) {
      fill_zero(backward.weight_gradient[i], operand, device, context);
    }
  }
  if (workspace != nullptr) workspace->bytes = 0;
}

}  // namespace rk
