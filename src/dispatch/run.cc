#include "dispatch/run.h"

#include <array>

#include "core/error.h"
#include "core/fault.h"
#include "core/overlap.h"

namespace rk {
namespace {

// Such as the q of an append in place, in a layer that does not rotate.
bool is_unchanged(const Operand& operand) {
  return !operand.rotate && !operand.norm && !operand.to_cache &&
         operand.in.data == operand.out.data;
}

void submit_along(const OuterAxes& outer, Pass& pass, const Device& device) {
  std::array<char*, Axis::kMaxViews> origins{};
  for (size_t i = 0; i < outer.views.size(); ++i) {
    origins[i] = static_cast<char*>(outer.views[i]->data);
  }
  int64_t launches = 1;
  for (const Axis& axis : outer.axes) launches *= axis.size;
  for (int64_t launch = 0; launch < launches; ++launch) {
    for (size_t i = 0; i < outer.views.size(); ++i) {
      int64_t offset = 0;
      int64_t rest = launch;
      for (const Axis& axis : outer.axes) {
        offset += rest % axis.size * axis.strides[i];
        rest /= axis.size;
      }
      outer.views[i]->data = origins[i] + (offset * size_of(outer.views[i]->dtype));
    }
    submit(pass, device);
  }
}

}  // namespace

void require_runnable(const Pass& pass, const Device& device) {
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
  if (device.backend.in_host_memory && !empty) reject_faults(pass);
  device.backend.begin_call(device.context);
}

bool has_workspace(rk_workspace* workspace, size_t needed, const char* missing) {
  if (needed == 0) return true;
  require(workspace != nullptr, missing);
  if (workspace->data == nullptr) {
    workspace->bytes = needed;
    return false;
  }
  require(workspace->bytes >= needed, "the workspace must have ", needed, " bytes, got ",
          workspace->bytes);
  require(reinterpret_cast<uintptr_t>(workspace->data) % 16 == 0,
          "the workspace must be aligned to 16 bytes");
  return true;
}

void submit(Pass& pass, const Device& device) {
  int kept = 0;
  for (int i = 0; i < pass.operand_count; ++i) {
    if (is_empty(pass, pass.operands[i]) || is_unchanged(pass.operands[i])) continue;
    if (kept != i) pass.operands[kept] = pass.operands[i];
    ++kept;
  }
  pass.operand_count = kept;
  if (kept > 0) device.backend.forward(pass, device.index, device.context);
}

void run(Pass& pass, const Device& device, const OuterAxes& outer) {
  reject_overlap(pass, outer);
  if (device.context.errors == check_only_mark(device.context)) return;
  require_runnable(pass, device);
  if (outer.axes.empty()) return submit(pass, device);
  submit_along(outer, pass, device);
}

}  // namespace rk
