// Chooses the kernel for a pass, and deals its work to blocks and threads.
#include <algorithm>

#include "core/error.h"
#include "cuda/cuda.h"
#include "cuda/device.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

constexpr int kMaxSlabs = 65535;

bool all_aligned(const Pass& pass) {
  const Extras& extras = pass.extras;
  const int chunk = chunk_size(pass);
  return std::all_of(pass.streams, pass.streams + pass.stream_count,
                     [&](const Stream& stream) { return is_aligned(pass, stream); }) &&
         is_aligned(extras.residual, chunk) && is_aligned(extras.bias, chunk) &&
         is_aligned(extras.sum, chunk) && is_aligned(extras.widened, chunk);
}

bool only_normalises(const Pass& pass) {
  const Stream& stream = pass.streams[0];
  return pass.stream_count == 1 && stream.norm && !stream.rotate && !stream.to_cache;
}

int most_items(const Plan& plan) {
  uint32_t most = 0;
  for (int i = 0; i < plan.pass.stream_count; ++i) {
    if (plan.pass.streams[i].norm || regroups(plan.pass, plan.pass.streams[i])) {
      most = std::max(most, plan.layouts[i].items.value);
    }
  }
  return static_cast<int>(most);
}

Kernel choose_head_kernel(const Plan& plan, bool aligned) {
  const Pass& pass = plan.pass;
  if (pass.rotation.full_width || pass.rotation.rounding == Rounding::kFp32TiesAway) {
    if (pass.streams[0].norm || pass.stream_count > 1 || pass.dtype() == DType::kFloat32) {
      fail(RK_UNSUPPORTED, "a full-width table or ties away take one 16-bit stream with no norm");
    }
    return Kernel::kFullWidthHeads;
  }
  if (aligned && is_direct(plan)) return Kernel::kDirectHeads;
  return only_normalises(pass) ? Kernel::kNarrowNorm : Kernel::kHeads;
}

void cut_slabs(Plan& plan, Geometry& geometry) {
  const int64_t slabs = std::min<int64_t>(ceil_div(plan.total, tuning::kSlabTokens), kMaxSlabs);
  // Whole multiples of 32 tokens fill the last block of each stream.
  plan.slab = slabs == 1 ? plan.total : whole_warps(ceil_div(plan.total, slabs));
  geometry.grid = dim3(0, ceil_div(plan.total, plan.slab));
}

void deal_heads(Plan& plan, Kernel kernel, const DeviceInfo& info, Geometry& geometry) {
  const Pass& pass = plan.pass;
  int64_t items = 0;
  for (int i = 0; i < pass.stream_count; ++i) {
    items += int64_t{plan.total} * pass.streams[i].heads * plan.layouts[i].items.value;
  }
  const int64_t wanted = int64_t{info.multiprocessors} * tuning::kThreadsPerMultiprocessor;
  const int64_t longest =
      kernel == Kernel::kNarrowNorm ? 1 : std::min<int64_t>(items / wanted, tuning::kLongestRun);
  // Blocks that hold whole heads waste what is left over, so they are larger for wide heads.
  const int threads = most_items(plan) * 4 > tuning::kHeadThreads ? kMaxHeadThreads
                                                                  : tuning::kHeadThreads;
  geometry.threads = kWarp;
  for (int i = 0; i < pass.stream_count; ++i) {
    const Stream& stream = pass.streams[i];
    Layout& layout = plan.layouts[i];
    const auto per_head = static_cast<int>(layout.items.value);
    layout.run = even_run(stream.heads, longest);
    layout.groups = Divisor::of(ceil_div(stream.heads, layout.run));
    layout.rows = threads / per_head;
    layout.threads = stream.norm || regroups(pass, stream) ? layout.rows * per_head : threads;
    layout.first_block = geometry.grid.x;
    const uint32_t work = countable(int64_t{plan.slab} * layout.groups.value * per_head);
    geometry.grid.x = countable(geometry.grid.x + ceil_div(work, layout.threads));
    geometry.threads = std::max<unsigned>(geometry.threads, whole_warps(layout.threads));
    if (stream.norm && kernel != Kernel::kDirectHeads) {
      geometry.shared_bytes = std::max(geometry.shared_bytes, stage_bytes(layout, layout.rows));
    }
  }
}

void deal_rows(Plan& plan, const DeviceInfo& info, Geometry& geometry) {
  const Pass& pass = plan.pass;
  int64_t items = 0;
  int least_threads = kWarp;
  for (int i = 0; i < pass.stream_count; ++i) {
    const Stream& stream = pass.streams[i];
    Layout& layout = plan.layouts[i];
    layout.run = stream.norm && !stream.norm.across_heads ? 1 : stream.heads;
    layout.groups = Divisor::of(stream.heads / layout.run);
    layout.first_block = geometry.grid.x;
    geometry.grid.x = countable(geometry.grid.x + (int64_t{plan.slab} * layout.groups.value));
    items = std::max(items, int64_t{layout.run} * layout.items.value);
    if (regroups(pass, stream)) least_threads = std::max<int>(least_threads, layout.items.value);
  }
  const bool fills = int64_t{geometry.grid.x} * geometry.grid.y >= 8 * info.multiprocessors;
  const int64_t rounds = std::max<int64_t>(ceil_div(items, kMaxRowThreads),
                                           fills ? tuning::kRowItems : 1);
  geometry.threads = whole_warps(std::max<int64_t>(ceil_div(items, rounds), least_threads));
  geometry.shared_bytes = sizeof(float) * kPartials;
  for (int i = 0; i < pass.stream_count; ++i) {
    Layout& layout = plan.layouts[i];
    layout.rows = std::max<int>(1, geometry.threads / layout.items.value);
  }
}

// Either all norms of the pass have wide rows, or none has.
void launch_pass(const Pass& pass, bool wide, int device, const rk_context& context,
                 FaultRecord* faults) {
  const DeviceInfo info = device_info(device);
  Plan plan = {.faults = faults, .pass = pass};
  lay_out_channels(plan);
  bool aligned = all_aligned(pass);
  Geometry geometry;
  cut_slabs(plan, geometry);
  Kernel kernel = only_normalises(pass) ? Kernel::kWideNorm : Kernel::kRows;
  if (wide) {
    aligned &= std::none_of(pass.streams, pass.streams + pass.stream_count, [](const Stream& s) {
      return s.norm.stage == NormStage::kAfterRotation;
    });
    deal_rows(plan, info, geometry);
  } else {
    kernel = choose_head_kernel(plan, aligned);
    deal_heads(plan, kernel, info, geometry);
  }
  launch(find_kernel(kernel, pass.dtype(), aligned), geometry, &plan, device, context);
}

Pass with_streams(const Pass& pass, bool wide) {
  Pass part = pass;
  part.stream_count = static_cast<int>(
      std::copy_if(pass.streams, pass.streams + pass.stream_count, part.streams,
                   [&](const Stream& stream) { return has_wide_rows(stream) == wide; }) -
      part.streams);
  return part;
}

}  // namespace

void run(const Pass& pass, int device, const rk_context& context) {
  FaultRecord* faults = open_sink(context, device);
  bool wide = false;
  bool narrow = false;
  for (int i = 0; i < pass.stream_count; ++i) {
    if (pass.streams[i].norm) (has_wide_rows(pass.streams[i]) ? wide : narrow) = true;
  }
  if (wide && narrow) {
    launch_pass(with_streams(pass, true), true, device, context, faults);
    launch_pass(with_streams(pass, false), false, device, context, faults);
  } else {
    launch_pass(pass, wide, device, context, faults);
  }
}

}  // namespace rk::cuda
