// Chooses the kernel for a pass, and deals its work to blocks and threads.
#include <algorithm>

#include "core/error.h"
#include "cuda/cuda.h"
#include "cuda/deal.h"
#include "cuda/device.h"
#include "cuda/direct.h"
#include "cuda/hidden.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/pieces.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

constexpr int kMaxSlabs = 65535;

bool has_aligned_inputs(const Pass& pass) {
  return std::ranges::all_of(operands_of(pass), [&](const Operand& operand) {
    return is_aligned(operand.in, chunk_size(pass));
  });
}

// Whether every chunk is whole, and aligned but perhaps for its address in the input.
bool has_whole_chunks(const Pass& pass) {
  const Extras& extras = pass.extras;
  const int chunk = chunk_size(pass);
  const auto is_whole = [&](const Operand& operand) {
    return is_cut_at(pass, operand, chunk) && operand.in.channel == 1 &&
           is_aligned(operand.out, chunk);
  };
  return std::ranges::all_of(operands_of(pass), is_whole) && is_aligned(extras.residual, chunk) &&
         is_aligned(extras.bias, chunk) && is_aligned(extras.sum, chunk) &&
         is_aligned(extras.widened, chunk);
}

Kernel choose_kernel(const Plan& plan) {
  const Pass& pass = plan.pass;
  const Operand& first = pass.operands[0];
  if (needs_full_width(pass)) return Kernel::kFullWidthHeads;
  if (!only_normalises(pass))
    return widest_row(plan) <= kMaxRowThreads ? Kernel::kHeads : Kernel::kLongRows;
  if (first.norm.across_heads) return Kernel::kLongNorm;
  if (first.width <= kNarrowWidth) return Kernel::kNarrowNorm;
  return segment_threads(pass, plan.layouts[0]) <= kMostThreads ? Kernel::kWideNorm
                                                                : Kernel::kLongNorm;
}

void cut_slabs(Plan& plan) {
  const int64_t slabs = std::min<int64_t>(ceil_div(plan.total, tuning::kSlabTokens), kMaxSlabs);
  // Whole multiples of 32 tokens fill the last block of each operand.
  plan.slab = slabs == 1 ? plan.total : whole_warps(ceil_div(plan.total, slabs));
}

// Only for inputs that are too large to be in L2 already.
void look_ahead(Plan& plan) {
  const Pass& pass = plan.pass;
  int64_t bytes = 0;
  for (const Operand& operand : operands_of(pass)) {
    bytes += int64_t{operand.heads} * operand.width * size_of(pass.dtype());
  }
  if (pass.extras.residual) bytes *= 2;
  if (plan.total > tuning::kLargeBytes / bytes) plan.ahead = ceil_div(tuning::kAheadBytes, bytes);
}

void deal_wide_rows(Plan& plan, Geometry& geometry) {
  Layout& layout = plan.layouts[0];
  set_run(layout, plan.pass.operands[0].heads, 1);
  add_blocks(layout, int64_t{plan.slab} * layout.groups.value, geometry);
  geometry.threads = whole_warps(segment_threads(plan.pass, layout));
  geometry.shared_bytes = use_segment_sums(layout, 1);
}

void deal_long_rows(Plan& plan, Geometry& geometry) {
  geometry.threads = whole_warps(std::min<int64_t>(widest_row(plan), kMaxRowThreads));
  for (int i = 0; i < plan.pass.operand_count; ++i) {
    const Operand& operand = plan.pass.operands[i];
    Layout& layout = plan.layouts[i];
    geometry.shared_bytes = use_row_sums(operand, layout, 1);
    layout.rows = std::max(1, layout.items.divide(geometry.threads).quotient);
    add_blocks(layout, int64_t{plan.slab} * layout.groups.value, geometry);
  }
}

}  // namespace

void run(const Pass& pass, int device, const rk_context& context) {
  if (needs_full_width(pass) &&
      (pass.operands[0].norm || pass.operand_count > 1 || pass.dtype() == DType::kFloat32)) {
    fail(RK_UNSUPPORTED, "a full-width table or ties away take one 16-bit operand with no norm");
  }
  Plan plan = {.faults = open_sink(context, device), .pass = pass};
  Extras& extras = plan.pass.extras;
  merge_heads(plan.pass.operands[0],
              {&extras.residual, &extras.bias, &extras.sum, &extras.widened});
  lay_out_channels(plan);
  cut_slabs(plan);
  look_ahead(plan);
  const bool whole = has_whole_chunks(plan.pass);
  const bool aligned = whole && has_aligned_inputs(plan.pass);
  if (whole && try_hidden(plan, aligned, device, context)) return;
  if (whole && try_direct(plan, aligned, device, context)) return;
  if (!aligned && try_pieces(plan, device, context)) return;

  const Kernel kernel = choose_kernel(plan);
  Geometry geometry = {dim3(0, ceil_div(plan.total, plan.slab))};
  if (kernel == Kernel::kWideNorm) {
    deal_wide_rows(plan, geometry);
  } else if (kernel == Kernel::kLongNorm || kernel == Kernel::kLongRows) {
    deal_long_rows(plan, geometry);
  } else {
    const int64_t wanted = int64_t{device_info(device).multiprocessors} * tuning::kNormThreads;
    const int64_t longest = std::min<int64_t>(total_items(plan) / wanted, tuning::kLongestRun);
    geometry = deal_heads(plan, kernel == Kernel::kNarrowNorm ? 1 : longest, 1);
  }
  launch(find_kernel(pass.dtype(), {kernel, aligned}), geometry, &plan, device, context);
}

}  // namespace rk::cuda
