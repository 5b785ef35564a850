// Composes a gradient from what the back ends have: passes, and the fused gradient of a norm.
#include <algorithm>

#include "core/overlap.h"
#include "dispatch/run.h"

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

Steps compose(const Backward& whole, const Device& device) {
  Pass blank = whole.pass;
  blank.operand_count = 0;
  Steps steps = {blank, blank, {blank}, {{blank.batch, blank.tokens}}, blank};
  steps.rotate.rotation = reversed(blank.rotation);
  steps.separate.upstream_sum = whole.upstream_sum;
  steps.separate.pass.extras = blank.extras;
  steps.separate.gate_gradient = whole.gate_gradient;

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
      if (operand.norm && device.backend.fuses_gradient(whole.pass, operand, device.index)) {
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

void submit(const Backward& backward, const Device& device, void* workspace) {
  if (backward.pass.operand_count == 0) return;
  device.backend.backward(backward, workspace, device.index, device.context);
}

}  // namespace

void run(const Backward& backward, const Device& device, rk_workspace* workspace) {
  const Backend& backend = device.backend;
  require_runnable(backward.pass, device);
  Steps steps = compose(backward, device);

  const size_t needed = std::max(backend.workspace_bytes(steps.fused, device.index),
                                 backend.workspace_bytes(steps.separate, device.index));
  void* scratch = workspace != nullptr ? workspace->data : nullptr;
  reject_overlap(backward, {scratch, needed});
  if (!has_workspace(workspace, needed, "weight gradients on a GPU need a workspace")) return;

  submit(steps.rotate, device);
  submit(steps.unrotate_first, device);
  submit(steps.fused, device, scratch);
  submit(steps.separate, device, scratch);
  submit(steps.unrotate_last, device);
  for (int i = 0; i < backward.pass.operand_count; ++i) {
    const Operand& operand = backward.pass.operands[i];
    const View& weight = backward.weight_gradient[i];
    if (weight && is_empty(backward.pass, operand)) {  // a sum over no rows
      backend.fill_zero(weight, weight.head == 0 ? 1 : operand.heads, operand.width, device.index,
                        device.context);
    }
  }
  if (workspace != nullptr) workspace->bytes = 0;
}

}  // namespace rk
