#include "cuda/deal.h"

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

bool needs_whole_rows(const Pass& pass, const Stream& stream) {
  return stream.norm || regroups(pass, stream);
}

}  // namespace

int64_t total_items(const Plan& plan) {
  int64_t items = 0;
  for (int i = 0; i < plan.pass.stream_count; ++i) {
    items += int64_t{plan.total} * plan.pass.streams[i].heads * plan.layouts[i].items.value;
  }
  return items;
}

void set_run(Layout& layout, int heads, int64_t longest) {
  const int64_t groups = ceil_div(heads, std::max<int64_t>(longest, 1));
  layout.groups = Divisor::of(groups);
  layout.run = static_cast<int>(ceil_div(heads, groups));
}

size_t use_staged_sums(Layout& layout, int sums) {
  constexpr int kSharedFloats = 8 * 1024;  // with padding, within the 48 KiB that need no opting in
  const auto segments = static_cast<int>(layout.segments.value);
  const int unit =
      segments > 1 ? kSegment : static_cast<int>(ceil_div(layout.count, kPartials) * kPartials);
  layout.pitch = unit * segments;
  layout.rows = std::min(layout.rows, kSharedFloats / (sums * layout.pitch));
  layout.units = static_cast<int>(ceil_div(int64_t{sums} * layout.rows * segments, 4) * 4);
  return sizeof(float) * layout.units * (unit + 2);
}

size_t use_segment_sums(Layout& layout, int sums) {
  layout.pitch = static_cast<int>(ceil_div(layout.segments.value, 8) * 8);
  return sizeof(float) * 2 * sums * layout.pitch;
}

size_t use_row_sums(const Stream& stream, Layout& layout, int sums) {
  // Otherwise the terms are read one by one.
  layout.vector_weight &= layout.whole_chunks;
  set_run(layout, stream.heads, stream.norm && !stream.norm.across_heads ? 1 : stream.heads);
  return sizeof(float) * 2 * sums * kPartials;
}

int block_threads(int64_t row_threads) {
  // What is left over after the last whole row is wasted, so wide rows get larger blocks.
  if (row_threads * 4 <= tuning::kHeadThreads) return tuning::kHeadThreads;
  return std::max(kMaxHeadThreads, whole_warps(row_threads));
}

void add_blocks(Layout& layout, int64_t count, Geometry& geometry) {
  layout.first_block = geometry.grid.x;
  geometry.grid.x = countable(geometry.grid.x + count);
}

int64_t widest_row(const Plan& plan) {
  int64_t widest = 1;
  for (int i = 0; i < plan.pass.stream_count; ++i) {
    const Stream& stream = plan.pass.streams[i];
    if (needs_whole_rows(plan.pass, stream))
      widest = std::max(widest, row_threads(stream, plan.layouts[i]));
  }
  return widest;
}

Geometry deal_heads(Plan& plan, int64_t longest, int staged) {
  const Pass& pass = plan.pass;
  const int threads = block_threads(widest_row(plan));
  Geometry geometry = {dim3(0, ceil_div(plan.total, plan.slab))};
  for (int i = 0; i < pass.stream_count; ++i) {
    const Stream& stream = pass.streams[i];
    Layout& layout = plan.layouts[i];
    // A thread reads its weights once.
    const bool one_head = stream.norm.across_heads || stream.norm.weight.head != 0;
    set_run(layout, stream.heads, one_head ? 1 : longest);
    layout.threads = threads;
    if (staged > 0 && needs_whole_rows(pass, stream)) {
      layout.row_threads = Divisor::of(row_threads(stream, layout));
      layout.rows = layout.row_threads.divide(threads).quotient;
      if (stream.norm)
        geometry.shared_bytes = std::max(geometry.shared_bytes, use_staged_sums(layout, staged));
      layout.threads = layout.rows * static_cast<int>(layout.row_threads.value);
    }
    const uint32_t work = countable(int64_t{plan.slab} * layout.groups.value * layout.items.value);
    add_blocks(layout, ceil_div(work, layout.threads), geometry);
    geometry.threads = std::max<unsigned>(geometry.threads, whole_warps(layout.threads));
  }
  return geometry;
}

}  // namespace rk::cuda
