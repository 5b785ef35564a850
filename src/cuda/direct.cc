#include "cuda/direct.h"

#include <cstdlib>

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
                           Narrower& narrow, int shift) {
  const Slots& slots = pass.slots;
  const bool paged = stream.to_cache && !slots.dense;
  const int64_t out_batch = paged ? slots.capacity / slots.block_size : pass.batch;
  const int64_t out_tokens = paged             ? slots.block_size
                             : stream.to_cache ? slots.capacity
                                               : pass.tokens;
  return {
      .items = layout.items,
      .heads = stream.heads,
      .rotated_items = layout.rotated_items,
      .plain_items = layout.plain_items,
      .leading_chunks = layout.leading_chunks,
      .chunks = stream.width >> shift,
      .in_steps = narrow(stream.in, pass.batch, pass.tokens, stream.heads, shift),
      .out_steps = narrow(stream.out, out_batch, out_tokens, stream.heads, shift),
      .settings = layout.settings,
      .scale_step = narrow(stream.scale, 1, 1, stream.heads, 0).head,
      .in = static_cast<const char*>(stream.in.data),
      .out = static_cast<char*>(stream.out.data),
      .weight = static_cast<const char*>(stream.norm.weight.data),
      .scale = static_cast<const float*>(stream.scale.data),
  };
}

}  // namespace

bool try_direct(const Plan& plan, int device, const rk_context& context) {
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  Variant variant = {Kernel::kDirect, Form::kAligned};
  if (!is_direct(plan) || !choose_dtypes(pass, variant) ||
      rotation.cos.batch != rotation.sin.batch || rotation.cos.token != rotation.sin.token) {
    return false;
  }

  DirectPlan direct = {.tokens = plan.tokens,
                       .total = plan.total,
                       .slab = plan.slab,
                       .ahead = plan.ahead,
                       .lookup = plan.lookup,
                       .faults = plan.faults,
                       .pass = pass};
  const int shift = std::countr_zero(static_cast<unsigned>(chunk_size(pass)));
  Narrower narrow;
  digest_tokens(plan, narrow, shift, direct);
  const int64_t items_per_multiprocessor = total_items(plan) / device_info(device).multiprocessors;
  variant.run = items_per_multiprocessor >= tuning::kTwoHeadItems ? 2 : 1;
  Geometry geometry = {dim3(0, ceil_div(plan.total, plan.slab)),
                       static_cast<unsigned>(tuning::kDirectThreads)};
  for (int i = 0; i < pass.stream_count; ++i) {
    DirectStream& stream = direct.streams[i] =
        digest_stream(pass, pass.streams[i], plan.layouts[i], narrow, shift);
    stream.groups = Divisor::of(ceil_div(stream.heads, variant.run));
    stream.first_block = geometry.grid.x;
    if (i > 0) (i == 1 ? direct.second_block : direct.third_block) = stream.first_block;
    const uint32_t work = countable(int64_t{plan.slab} * stream.groups.value * stream.items.value);
    geometry.grid.x += ceil_div(work, geometry.threads);
  }
  if (!narrow.fits()) return false;
  launch(find_kernel(pass.dtype(), variant), geometry, &direct, device, context);
  return true;
}

}  // namespace rk::cuda
