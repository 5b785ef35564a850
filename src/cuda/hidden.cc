#include "cuda/hidden.h"

#include <algorithm>
#include <array>

#include "cuda/deal.h"
#include "cuda/kernels.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

// Whether all heads of all tokens are one stride apart.
bool heads_are_rows(const Pass& pass) {
  const Operand& operand = pass.operands[0];
  const auto is_even = [&](const View* view) { return view->token == view->head * operand.heads; };
  return operand.heads == 1 || pass.tokens == 1 ||
         std::ranges::all_of(
             std::array{&operand.in, &operand.out, &pass.extras.residual, &pass.extras.sum},
             is_even);
}

bool suits(const Plan& plan) {
  const Pass& pass = plan.pass;
  const Operand& operand = pass.operands[0];
  const View& weight = operand.norm.weight;
  const Settings& settings = plan.layouts[0].settings;
  const bool narrow = operand.width <= kNarrowWidth;
  return only_normalises(pass) && pass.batch == 1 && !operand.norm.across_heads &&
         heads_are_rows(pass) && weight && weight.dtype == pass.dtype() && weight.token == 0 &&
         is_aligned(weight, chunk_size(pass)) && operand.out.dtype == pass.dtype() &&
         settings.has(Option::kRoundSum) && !pass.extras.bias && !pass.extras.widened &&
         !pass.extras.inverse_rms &&
         (narrow ? operand.width % kPartials == 0 && operand.width >= kNarrowWidth / 2
                 : segment_threads(pass, plan.layouts[0]) <= int64_t{4} * kMostThreads);
}

}  // namespace

bool try_hidden(const Plan& plan, bool aligned, int device, const rk_context& context) {
  if (!suits(plan) || (!aligned && plan.layouts[0].count <= kNarrowWidth)) return false;
  const Pass& pass = plan.pass;
  const Operand& operand = pass.operands[0];
  const auto rows = [&](const View& view) {
    return HiddenPlan::Rows{static_cast<char*>(view.data),
                            (operand.heads > 1 ? view.head : view.token) * size_of(pass.dtype())};
  };
  const int64_t count = countable(int64_t{plan.total} * operand.heads);
  Layout layout = plan.layouts[0];
  Variant variant = {Kernel::kHidden, aligned};
  Geometry geometry;
  if (operand.width <= kNarrowWidth) {
    variant.run = 0;
    geometry = {dim3(ceil_div(count, tuning::kHiddenWarps)),
                static_cast<unsigned>(tuning::kHiddenWarps * kWarp)};
  } else {
    const int64_t threads = segment_threads(pass, layout);
    const int64_t most =
        count >= tuning::kManyRows ? tuning::kHiddenThreads / 2 : tuning::kHiddenThreads;
    variant.run = threads <= most ? 1 : threads <= kMostThreads ? 2 : 4;
    geometry = {dim3(count), static_cast<unsigned>(whole_warps(ceil_div(threads, variant.run))),
                use_segment_sums(layout, 1)};
  }
  const HiddenPlan hidden = {
      .in = rows(operand.in),
      .out = rows(operand.out),
      .residual = rows(pass.extras.residual),
      .sum = rows(pass.extras.sum),
      .weight = rows(operand.norm.weight),
      .heads = Divisor::of(operand.heads),
      .settings = layout.settings,
      .rows = static_cast<uint32_t>(count),
      .ahead = std::min(plan.ahead, plan.total) * operand.heads,
      .width = operand.width,
      .segments = segments_of(layout),
  };
  launch(find_kernel(pass.dtype(), variant), geometry, &hidden, device, context);
  return true;
}

}  // namespace rk::cuda
