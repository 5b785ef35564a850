#include "cuda/direct.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/deal.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

// Turns strides into Steps, and notices offsets that 32 bits cannot hold.
class Narrower {
 public:
  // The view is indexed up to these extents. A step is 2^shift elements, or with -1 half of one.
  Steps operator()(const View& view, int64_t batch, int64_t tokens, int64_t heads, int shift) {
    const auto scaled = [&](int64_t stride) { return shift < 0 ? stride * 2 : stride >> shift; };
    const int64_t reach = (std::abs(view.batch) * (batch - 1)) +
                          (std::abs(view.token) * (tokens - 1)) +
                          (std::abs(view.head) * (heads - 1));
    fits_ = fits_ && scaled(reach) < (int64_t{1} << 30);
    return {static_cast<int32_t>(scaled(view.batch)), static_cast<int32_t>(scaled(view.token)),
            static_cast<int32_t>(scaled(view.head))};
  }

  bool fits() const { return fits_; }

 private:
  bool fits_ = true;
};

bool suits(const Plan& plan) {
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  const Extras& extras = pass.extras;
  const auto suits_stream = [&](const Stream& stream) {
    const View& weight = stream.norm.weight;
    return is_cut_at(pass, stream, chunk_size(pass)) && stream.in.channel == 1 &&
           stream.out.channel == 1 && !regroups(pass, stream) &&
           stream.norm.stage != NormStage::kAfterRotation && (weight.batch | weight.token) == 0 &&
           (stream.out.dtype == pass.dtype() || stream.to_cache);
  };
  return plan.vector_table && rotation.scale == 1 && !rotation.full_width &&
         rotation.rounding != Rounding::kFp32TiesAway && rotation.cos.batch == rotation.sin.batch &&
         rotation.cos.token == rotation.sin.token && is_aligned(extras.widened, chunk_size(pass)) &&
         !extras.residual && !extras.inverse_rms &&
         std::ranges::all_of(streams_of(pass), suits_stream);
}

// The kernel is compiled for tables and weights of T or of float32, if they agree among streams.
bool choose_dtypes(const Pass& pass, Variant& variant) {
  const auto compiled = [&](DType type) { return type == pass.dtype() || type == DType::kFloat32; };
  variant.table = pass.rotation.cos.dtype;
  for (const Stream& stream : streams_of(pass)) {
    if (!stream.norm) continue;
    const View& weight = stream.norm.weight;
    if (!weight || !compiled(weight.dtype) || !is_aligned(weight, chunk_size(pass)) ||
        (variant.weight != DType::kOther && variant.weight != weight.dtype)) {
      return false;
    }
    variant.weight = weight.dtype;
  }
  return compiled(variant.table);
}

int choose_run(const Plan& plan, const Variant& variant, const DeviceInfo& info) {
  const auto streams = streams_of(plan.pass);
  // Two heads share their weights, and their sums are staged only if the rows are narrow.
  const auto stands_alone = [](const Stream& stream) {
    return stream.norm.across_heads || stream.width > kNarrowWidth || stream.norm.weight.head != 0;
  };
  const auto is_unusual = [](const Layout& layout) {
    return (layout.settings.options & kNotForOneHead) != 0;
  };
  if (variant.staged && std::ranges::any_of(streams, stands_alone)) return 1;
  if (!variant.aligned || (!variant.staged && std::ranges::any_of(plan.layouts, is_unusual)))
    return 2;
  const int threads =
      variant.weight == DType::kOther ? tuning::kRotationThreads : tuning::kNormThreads;
  return total_items(plan) >= int64_t{2} * threads * info.multiprocessors ? 2 : 1;
}

void digest_tokens(const Plan& plan, Narrower& narrow, int shift, DirectPlan& direct) {
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  const auto index_steps = [&](const View& ids) {
    return narrow(ids, pass.batch, pass.tokens, 1, ids.dtype == DType::kInt64 ? -1 : 0);
  };
  direct.position_steps = index_steps(pass.positions.ids);
  direct.slot_steps = index_steps(pass.slots.ids);
  direct.positions = static_cast<const int32_t*>(pass.positions.ids.data);
  direct.slots = static_cast<const int32_t*>(pass.slots.ids.data);

  const bool own_rows = pass.positions.source == PositionSource::kTableRows;
  direct.table_steps =
      narrow(rotation.cos, pass.batch, own_rows ? pass.tokens : rotation.rows, 1, shift - 1);
  direct.table_steps.head = rotation.read_interleaved ? 1 : 2;
  direct.table_gap = rotation.read_interleaved ? rotation.pairs >> shift : 1;
  direct.cos = static_cast<const char*>(rotation.cos.data);
  direct.sin = static_cast<const char*>(rotation.sin.data);
}

DirectStream digest_stream(const Pass& pass, const Stream& stream, const Layout& layout,
                           Narrower& narrow, int shift, bool aligned) {
  const Slots& slots = pass.slots;
  const bool paged = stream.to_cache && !slots.dense;
  const int64_t out_batch = paged ? slots.capacity / slots.block_size : pass.batch;
  const int64_t out_tokens = paged             ? slots.block_size
                             : stream.to_cache ? slots.capacity
                                               : pass.tokens;
  return {
      .first_block = layout.first_block,
      .threads = static_cast<uint32_t>(layout.threads),
      .items = layout.items,
      .groups = layout.groups,
      .heads = stream.heads,
      .rotated_items = layout.rotated_items,
      .plain_items = layout.plain_items,
      .leading_chunks = layout.leading_chunks,
      .chunks = stream.width >> shift,
      .in_steps = narrow(stream.in, pass.batch, pass.tokens, stream.heads, aligned ? shift : 0),
      .out_steps = narrow(stream.out, out_batch, out_tokens, stream.heads, aligned ? shift : 0),
      .settings = layout.settings,
      .weight_step = narrow(stream.norm.weight, 1, 1, stream.heads, shift).head,
      .scale_step = narrow(stream.scale, 1, 1, stream.heads, 0).head,
      .in = static_cast<const char*>(stream.in.data),
      .out = static_cast<char*>(stream.out.data),
      .weight = static_cast<const char*>(stream.norm.weight.data),
      .scale = static_cast<const float*>(stream.scale.data),
  };
}

}  // namespace

bool try_direct(Plan& plan, bool aligned, int device, const rk_context& context) {
  const Pass& pass = plan.pass;
  Variant variant = {Kernel::kDirect, aligned};
  if (!suits(plan) || !choose_dtypes(pass, variant)) return false;
  const bool norms = variant.weight != DType::kOther;
  variant.staged = norms && (!aligned || !folds_directly(pass) || pass.extras.widened);
  // Wide rows that are only normalised have a faster way to their sums.
  if (variant.staged &&
      widest_row(plan) > (only_normalises(pass) ? kMaxHeadThreads / 4 : kMaxRowThreads)) {
    return false;
  }
  variant.run = choose_run(plan, variant, device_info(device));
  if (!aligned && variant.run == 1) return false;
  const Geometry geometry = deal_heads(plan, variant.run, variant.staged ? variant.run : 0);

  DirectPlan direct = {.second_block = plan.layouts[1].first_block,
                       .third_block = plan.layouts[2].first_block,
                       .tokens = plan.tokens,
                       .total = plan.total,
                       .slab = plan.slab,
                       .ahead = plan.ahead,
                       .lookup = plan.lookup,
                       .faults = plan.faults,
                       .pass = pass};
  const int shift = std::countr_zero(static_cast<unsigned>(chunk_size(pass)));
  Narrower narrow;
  digest_tokens(plan, narrow, shift, direct);
  for (int i = 0; i < pass.stream_count; ++i) {
    direct.streams[i] =
        digest_stream(pass, pass.streams[i], plan.layouts[i], narrow, shift, aligned);
    if (variant.staged) direct.layouts[i] = plan.layouts[i];
  }
  direct.widened = static_cast<char*>(pass.extras.widened.data);
  direct.widened_steps =
      narrow(pass.extras.widened, pass.batch, pass.tokens, pass.streams[0].heads, shift);
  if (!narrow.fits()) return false;
  launch(find_kernel(pass.dtype(), variant), geometry, &direct, device, context);
  return true;
}

}  // namespace rk::cuda
