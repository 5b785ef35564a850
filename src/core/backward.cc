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

// A stream takes one of these ways, with y its `out`:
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

void add_rotation(Pass& pass, const Stream& stream, const View& in) {
  Stream& added = pass.streams[pass.stream_count++];
  added = stream;
  added.in = in;
  added.norm = {};
}

void add_norm(Backward& backward, const Stream& stream, const View& upstream, const View& weight) {
  const int index = backward.pass.stream_count++;
  backward.pass.streams[index] = stream;
  backward.upstream[index] = upstream;
  backward.weight_gradient[index] = weight;
}

// Whether the back end reverses the stream's rotation inside the gradient of its norm.
bool fuses(const Pass& pass, const Stream& stream, DLDevice device) {
  if constexpr (cuda::kBuilt) {
    if (device.device_type != kDLCPU) return cuda::fuses_gradient(pass, stream);
  }
  return !stream.norm.across_heads && stream.width <= kMaxFusedBackwardWidth;
}

Steps compose(const Backward& whole, DLDevice device) {
  Pass blank = whole.pass;
  blank.stream_count = 0;
  Steps steps = {blank, blank, {blank}, {{blank.batch, blank.tokens}}, blank};
  steps.rotate.rotation = reversed(blank.rotation);
  steps.separate.upstream_sum = whole.upstream_sum;

  for (int i = 0; i < whole.pass.stream_count; ++i) {
    Stream stream = whole.pass.streams[i];
    View upstream = whole.upstream[i];
    if (is_empty(whole.pass, stream)) continue;
    if (stream.norm.stage == NormStage::kAfterRotation) {
      add_rotation(steps.rotate, stream, stream.in);
      add_rotation(steps.unrotate_last, stream, stream.out);
      stream.in = stream.out;
      stream.norm.stage = NormStage::kBeforeRotation;
    } else if (stream.rotate) {
      if (stream.norm && fuses(whole.pass, stream, device)) {
        add_norm(steps.fused, stream, upstream, whole.weight_gradient[i]);
        continue;
      }
      add_rotation(steps.unrotate_first, stream, upstream);
      upstream = stream.out;
    }
    stream.rotate = false;
    if (stream.norm) add_norm(steps.separate, stream, upstream, whole.weight_gradient[i]);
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
  if (backward.pass.stream_count == 0) return;
  if (device.device_type == kDLCPU) {
    cpu::run(backward, context);
  } else if constexpr (cuda::kBuilt) {
    cuda::run(backward, workspace, device.device_id, context);
  }
}

// A weight's gradient over no rows.
void fill_zero(const View& view, const Stream& stream, DLDevice device, const rk_context& context) {
  const int heads = view.head == 0 ? 1 : stream.heads;
  if (device.device_type == kDLCPU) {
    const int size = size_of(view.dtype);
    for (int64_t i = 0; i < int64_t{heads} * stream.width; ++i) {
      const int64_t offset = (i / stream.width * view.head) + (i % stream.width * view.channel);
      std::memset(static_cast<char*>(view.data) + (offset * size), 0, size);
    }
  } else if constexpr (cuda::kBuilt) {
    cuda::fill_zero(view, heads, stream.width, device.device_id, context);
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
  for (int i = 0; i < backward.pass.stream_count; ++i) {
    const Stream& stream = backward.pass.streams[i];
    if (backward.weight_gradient[i] && is_empty(backward.pass, stream)) {
      fill_zero(backward.weight_gradient[i], stream, device, context);
    }
  }
  if (workspace != nullptr) workspace->bytes = 0;
}

}  // namespace rk
