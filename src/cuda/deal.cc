#include "cuda/deal.h"

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

constexpr int kSharedFloats = 12 << 10;  // of a block; more would need opting in

bool needs_whole_rows(const Pass& pass, const Operand& operand) {
  return operand.norm || regroups(pass, operand);
}

}  // namespace

int64_t total_items(const Plan& plan) {
  int64_t items = 0;
  for (int i = 0; i < plan.pass.operand_count; ++i) {
    items += int64_t{plan.total} * plan.pass.operands[i].heads * plan.layouts[i].items.value;
  }
  return items;
}

bool is_busy(const Plan& plan, bool norms, int device) {
  const int threads = norms ? tuning::kNormThreads : tuning::kRotationThreads;
  return total_items(plan) >= int64_t{2} * threads * device_info(device).multiprocessors;
}

void set_run(Layout& layout, int heads, int64_t longest) {
  const int64_t groups = ceil_div(heads, std::max<int64_t>(longest, 1));
  layout.groups = Divisor::of(groups);
  layout.run = static_cast<int>(ceil_div(heads, groups));
}

size_t use_stage(Layout& layout, int sums) {
  const auto rounded_up = [](int64_t count, int size) {
    return static_cast<int>(ceil_div(count, size) * size);
  };
  constexpr int kLongRow = 512;
  const auto rows_of = [&](int count) -> StagedRows {
    const int padded = std::max(kPartials, rounded_up(count, count > kNarrowWidth ? kSegment : 4));
    // An odd multiple of 16 puts the quads that two rows are read by in different banks.
    return {.pitch = rounded_up(padded, 16) | 16, .count = count, .padded = padded};
  };
  Stage& stage = layout.stage;
  const auto segments = static_cast<int>(layout.segments.value);
  stage.folded = layout.folds_heads;
  stage.segments = layout.segments;
  stage.terms = rows_of(stage.folded ? segments : layout.count);
  const bool wide = stage.terms.count > kNarrowWidth;
  stage.last = wide ? rows_of(segments) : stage.terms;
  stage.pads = stage.terms.count != stage.terms.padded || stage.last.count != stage.last.padded;
  stage.lane_shift = stage.last.count >= kLongRow ? 4 : 2;
  const auto floats_for = [&](int rows) {
    stage.rows = sums * rows;
    stage.warp_rows = rounded_up(stage.rows, kWarp >> stage.lane_shift);
    stage.last.start = wide ? stage.rows * stage.terms.pitch : 0;
    stage.totals = stage.last.start + (stage.warp_rows * stage.last.pitch);
    return stage.totals + (2 * stage.warp_rows);
  };
  while (floats_for(layout.rows) > kSharedFloats) --layout.rows;
  return sizeof(float) * floats_for(layout.rows);
}

size_t use_segment_sums(Layout& layout, int sums) {
  layout.pitch = static_cast<int>(ceil_div(layout.segments.value, 8) * 8);
  return sizeof(float) * 2 * sums * layout.pitch;
}

size_t use_row_sums(const Operand& operand, Layout& layout, int sums) {
  // Otherwise the terms are read one by one.
  layout.vector_weight &= layout.whole_chunks;
  set_run(layout, operand.heads, operand.norm && !operand.norm.across_heads ? 1 : operand.heads);
  return sizeof(float) * 2 * sums * kPartials;
}

int block_threads(int64_t row_threads) {
  // What is left over after the last whole row is wasted, so rows that leave much get larger
  // blocks.
  if (row_threads * 4 <= tuning::kHeadThreads || tuning::kHeadThreads % row_threads == 0)
    return tuning::kHeadThreads;
  return std::max(kMaxHeadThreads, whole_warps(row_threads));
}

void add_blocks(Layout& layout, int64_t count, Geometry& geometry) {
  layout.first_block = geometry.grid.x;
  geometry.grid.x = countable(geometry.grid.x + count);
}

void spread_evenly(Geometry& geometry, int device) {
  const DeviceInfo info = device_info(device);
  const int64_t share = ceil_div(int64_t{geometry.grid.x} * geometry.grid.y, info.multiprocessors);
  if (!info.dependent_launch || share < tuning::kFewestSpreadBlocks ||
      share > tuning::kMostSpreadBlocks) {
    return;
  }
  geometry.shared_bytes = std::min<size_t>((int64_t{info.shared_kib} << 10) / (share + 1),
                                           sizeof(float) * kSharedFloats);
}

int64_t widest_row(const Plan& plan) {
  int64_t widest = 1;
  for (int i = 0; i < plan.pass.operand_count; ++i) {
    const Operand& operand = plan.pass.operands[i];
    if (needs_whole_rows(plan.pass, operand))
      widest = std::max(widest, row_threads(operand, plan.layouts[i]));
  }
  return widest;
}

Geometry deal_heads(Plan& plan, int64_t longest, int staged, bool every_weight) {
  const Pass& pass = plan.pass;
  int64_t widest = 1;
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    Layout& layout = plan.layouts[i];
    const bool one_head =
        !every_weight && (operand.norm.across_heads || operand.norm.weight.head != 0);
    set_run(layout, operand.heads, one_head ? 1 : longest);
    const uint32_t row_items =
        layout.items.value * (operand.norm.across_heads ? layout.groups.value : 1);
    layout.row_threads = Divisor::of(row_items);
    if (needs_whole_rows(pass, operand))
      widest = std::max<int64_t>(widest, layout.row_threads.value);
  }
  const int threads = block_threads(widest);
  Geometry geometry = {dim3(0, ceil_div(plan.total, plan.slab))};
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    Layout& layout = plan.layouts[i];
    layout.threads = threads;
    if (staged > 0 && needs_whole_rows(pass, operand)) {
      layout.rows = layout.row_threads.divide(threads).quotient;
      if (operand.norm)
        geometry.shared_bytes = std::max(geometry.shared_bytes, use_stage(layout, staged));
      layout.threads = layout.rows * static_cast<int>(layout.row_threads.value);
    }
    const uint32_t work = countable(int64_t{plan.slab} * layout.groups.value * layout.items.value);
    add_blocks(layout, ceil_div(work, layout.threads), geometry);
    geometry.threads = std::max<unsigned>(geometry.threads, whole_warps(layout.threads));
  }
  return geometry;
}

}  // namespace rk::cuda
