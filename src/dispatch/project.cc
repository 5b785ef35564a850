#include "dispatch/project.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/overlap.h"
#include "dispatch/run.h"

namespace rk {
namespace {

int64_t token_count(const Projection& projection) { return projection.batch * projection.tokens; }

void require_runnable(const Projection& projection) {
  if (token_count(projection) > kMaxProjectedTokens) {
    fail(RK_UNSUPPORTED, "x must have at most ", kMaxProjectedTokens, " tokens, got ",
         token_count(projection), ": for more, use a matrix product between the norm and the pass");
  }
}

// Drops empty linears, and hands the rest to the back end.
void submit(Projection& projection, const Device& device) {
  const std::span linears(projection.linears, projection.linear_count);
  const auto dropped = std::ranges::remove(linears, 0, &Linear::outputs);
  projection.linear_count -= static_cast<int32_t>(dropped.size());
  if (token_count(projection) == 0 || projection.linear_count == 0) return;
  if (projection.hidden == 0) {
    // Every sum is zero, and the gate's must still be taken. These addresses are never read.
    projection.norm = {};
    projection.x.data = projection.out.data;
    for (Linear& linear : linears) linear.weight.data = projection.out.data;
    if (projection.gate.outputs > 0) projection.gate.weight.data = projection.out.data;
  }
  device.backend.project(projection, device.index, device.context);
}

}  // namespace

void run(Projection& projection, const Device& device) {
  require_runnable(projection);
  device.backend.begin_call(device.context);
  submit(projection, device);
}

void run(Projection& projection, Pass& pass, const Device& device, rk_workspace* workspace) {
  const Backend& backend = device.backend;
  require_runnable(projection);
  require_runnable(pass, device);
  int64_t outputs = 0;
  bool whole = projection.hidden > 0;
  for (int i = 0; i < pass.operand_count; ++i) {
    outputs += projection.linears[i].outputs;
    whole = whole && !is_empty(pass, pass.operands[i]);
  }

  if (!whole || !backend.project_append(projection, pass, device.index, device.context)) {
    const int64_t size = size_of(projection.dtype());
    const int64_t bytes = token_count(projection) * outputs * size;
    if (!has_workspace(workspace, bytes, "this call needs a workspace")) return;
    View packed = {.data = bytes > 0 ? workspace->data : nullptr,
                   .batch = projection.tokens * outputs,
                   .token = outputs,
                   .channel = 1,
                   .dtype = projection.dtype()};
    projection.out = packed;
    reject_overlap(projection, pass);  // now with the workspace
    for (Operand& operand : pass.operands) {
      packed.head = operand.width;
      operand.in = packed;
      if (packed)
        packed.data = static_cast<char*>(packed.data) + (packed.head * operand.heads * size);
    }
    submit(projection, device);
    submit(pass, device);
  }
  if (workspace != nullptr) workspace->bytes = 0;
}

}  // namespace rk
