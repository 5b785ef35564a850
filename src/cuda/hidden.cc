#include "cuda/hidden.h"

#include <algorithm>
#include <bit>

#include "cuda/deal.h"
#include "cuda/kernels.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

bool suits(const Plan& plan) {
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const View& weight = stream.norm.weight;
  const Settings& settings = plan.layouts[0].settings;
  const bool narrow = stream.width <= kNarrowWidth;
  return only_normalises(pass) && pass.batch == 1 && stream.heads == 1 && weight &&
         weight.dtype == pass.dtype() && weight.token == 0 &&
         is_aligned(weight, chunk_size(pass)) && stream.out.dtype == pass.dtype() &&
         settings.has(Option::kRoundSum) && !pass.extras.bias && !pass.extras.widened &&
         !pass.extras.inverse_rms &&
         (narrow ? stream.width % kPartials == 0 && stream.width > kSegment
                 : segment_threads(pass, plan.layouts[0]) <= int64_t{4} * kMostThreads);
}

}  // namespace

bool try_hidden(const Plan& plan, int device, const rk_context& context) {
  if (!suits(plan)) return false;
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const auto rows = [&](const View& view) {
    return HiddenPlan::Rows{static_cast<char*>(view.data), view.token * size_of(pass.dtype())};
  };
  Layout layout = plan.layouts[0];
  Variant variant = {Kernel::kHidden};
  Geometry geometry;
  if (stream.width <= kNarrowWidth) {
    variant.run = 0;
    geometry = {dim3(ceil_div(plan.total, tuning::kHiddenWarps)),
                static_cast<unsigned>(tuning::kHiddenWarps * kWarp)};
  } else {
    const int64_t threads = segment_threads(pass, layout);
    const auto items = static_cast<unsigned>(ceil_div(threads, tuning::kHiddenThreads));
    variant.run = std::min(4, static_cast<int>(std::bit_ceil(items)));
    geometry = {dim3(plan.total),
                static_cast<unsigned>(whole_warps(ceil_div(threads, variant.run))),
                use_segment_sums(layout, 1)};
  }
  const HiddenPlan hidden = {
      .in = rows(stream.in),
      .out = rows(stream.out),
      .residual = rows(pass.extras.residual),
      .sum = rows(pass.extras.sum),
      .weight = static_cast<const char*>(stream.norm.weight.data),
      .settings = layout.settings,
      .rows = plan.total,
      .ahead = plan.ahead,
      .width = stream.width,
      .segments = segments_of(layout),
  };
  launch(find_kernel(pass.dtype(), variant), geometry, &hidden, device, context);
  return true;
}

}  // namespace rk::cuda
