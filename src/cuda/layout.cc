#include "cuda/layout.h"

#include <algorithm>

#include "core/error.h"
#include "core/token.h"

namespace rk::cuda {
namespace {

// Whether the stream's rotated channels, their halves and its plain channels all start and end at
// multiples of `elements`, a power of two.
bool is_cut_at(const Pass& pass, const Stream& stream, int elements) {
  const int cuts = stream.rotate ? stream.offset | pass.rotation.pairs : 0;
  return ((cuts | stream.width) & (elements - 1)) == 0;
}

void lay_out(const Pass& pass, const Stream& stream, Layout& layout) {
  const int chunk = chunk_size(pass);
  const auto chunks = [&](int count) { return static_cast<int>(ceil_div(count, chunk)); };
  layout = {};
  if (stream.rotate) {
    layout.rotated_items = chunks(pass.rotation.pairs);
    layout.leading_chunks = chunks(stream.offset);
    layout.tail = stream.offset + (2 * pass.rotation.pairs);
  }
  // An output that starts at its input is its input, and then plain channels are already in place.
  if (stream.norm || !stream.rotate || stream.to_cache || stream.in.data != stream.out.data) {
    layout.plain_items = (layout.leading_chunks + chunks(stream.width - layout.tail) + 1) / 2;
  }
  layout.items = Divisor::of(layout.rotated_items + layout.plain_items);
  if (!stream.norm) return;

  layout.count = stream.width * (stream.norm.across_heads ? stream.heads : 1);
  if (std::has_single_bit(static_cast<unsigned>(layout.count))) {
    layout.inverse_count = 1 / static_cast<float>(layout.count);
  }
  layout.pitch = static_cast<int>(ceil_div(layout.count, 8) * 8);
  layout.width = Divisor::of(stream.width);
  layout.vector_weight = !stream.norm.weight || (is_cut_at(pass, stream, chunk / 2) &&
                                                 is_aligned(stream.norm.weight, chunk / 2));
  const bool sums_rotated = stream.rotate && stream.norm.stage == NormStage::kAfterRotation;
  layout.whole_chunks = sums_rotated ? is_cut_at(pass, stream, chunk)
                                     : !stream.norm.across_heads || stream.width % chunk == 0;
  // Single elements are summed one by one, and those are not aligned.
  if (has_wide_rows(stream) && !layout.whole_chunks) layout.vector_weight = !stream.norm.weight;
}

}  // namespace

bool is_aligned(const View& view, int elements) {
  if (!view) return true;
  const auto bytes = static_cast<unsigned>(std::min(elements * size_of(view.dtype), kChunkBytes));
  return view.channel == 1 && (reinterpret_cast<uintptr_t>(view.data) & (bytes - 1)) == 0 &&
         ((view.batch | view.token | view.head) & (elements - 1)) == 0;
}

bool is_aligned(const Pass& pass, const Stream& stream) {
  const int chunk = chunk_size(pass);
  return is_cut_at(pass, stream, chunk) && is_aligned(stream.in, chunk) &&
         is_aligned(stream.out, chunk);
}

void lay_out_channels(Plan& plan) {
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  const int half = chunk_size(pass) / 2;
  plan.total = countable(pass.batch * pass.tokens);
  plan.slab = plan.total;
  plan.tokens = Divisor::of(pass.tokens);
  plan.vector_table = pass.positions.axes == 1 && rotation.pairs % half == 0 &&
                      is_aligned(rotation.cos, half) && is_aligned(rotation.sin, half);
  for (int i = 0; i < pass.stream_count; ++i) lay_out(pass, pass.streams[i], plan.layouts[i]);
}

bool is_direct(const Plan& plan) {
  const Pass& pass = plan.pass;
  const Extras& extras = pass.extras;
  if (!plan.vector_table || !has_plain_positions(pass.positions) || pass.rotation.scale != 1 ||
      extras.residual || extras.widened || extras.inverse_rms) {
    return false;
  }
  for (int i = 0; i < pass.stream_count; ++i) {
    const Stream& stream = pass.streams[i];
    const View& weight = stream.norm.weight;
    if (regroups(pass, stream)) return false;
    if (!stream.norm) continue;
    const bool in_place_for_fold = chunk_size(pass) == 8 && stream.width == kSegment &&
                                   (!stream.rotate || 2 * pass.rotation.pairs == kSegment);
    if (!in_place_for_fold || stream.norm.stage != NormStage::kBeforeRotation ||
        !plan.layouts[i].vector_weight || (weight.batch | weight.token | weight.head) != 0 ||
        (stream.out.dtype != pass.dtype() && !stream.to_cache)) {
      return false;
    }
  }
  return true;
}

int even_run(int heads, int64_t limit) {
  int run = static_cast<int>(std::clamp<int64_t>(limit, 1, heads));
  while (run > 1 && (ceil_div(heads, run) * run) - heads > heads / 8) --run;
  return run;
}

size_t stage_bytes(const Layout& layout, int rows) {
  return sizeof(float) * rows * (layout.pitch + 1);
}

uint32_t countable(int64_t count) {
  constexpr int64_t kLimit = INT32_MAX - 4096;
  if (count > kLimit) {
    fail(RK_UNSUPPORTED, "a call on the GPU takes fewer than 2^31 rows, got ", count,
         ": split it along the tokens");
  }
  return static_cast<uint32_t>(count);
}

}  // namespace rk::cuda
