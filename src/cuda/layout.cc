#include "cuda/layout.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"

namespace rk::cuda {
namespace {

Settings settings_of(const Pass& pass, const Operand& operand) {
  const Norm& norm = operand.norm;
  const Rotation& rotation = pass.rotation;
  const Extras& extras = pass.extras;
  Settings settings = {.eps = norm.eps};
  settings.set(Option::kNorm, static_cast<bool>(norm));
  settings.set(Option::kNormLast, norm.stage == NormStage::kAfterRotation);
  settings.set(Option::kWeighted, norm && norm.weight);
  settings.set(Option::kDivide, norm.divide);
  settings.set(Option::kRoundBeforeWeight, norm.round_before_weight);
  settings.set(Option::kUnitOffset, norm.unit_offset);
  settings.set(Option::kReadInterleaved, operand.rotate && rotation.read_interleaved);
  settings.set(Option::kWriteInterleaved, operand.rotate && rotation.write_interleaved);
  settings.set(Option::kInverse, rotation.inverse);
  settings.set(Option::kStepwise, rotation.rounding == Rounding::kStepwise);
  settings.set(Option::kTiesAway, rotation.rounding == Rounding::kFp32TiesAway);
  settings.set(Option::kToCache, operand.to_cache);
  settings.set(Option::kQuantise, static_cast<bool>(operand.scale));
  settings.set(Option::kResidual, static_cast<bool>(extras.residual));
  settings.set(Option::kBias, static_cast<bool>(extras.bias));
  settings.set(Option::kRoundSum, extras.round_sum || !extras.residual);
  settings.set(Option::kSum, static_cast<bool>(extras.sum));
  settings.set(Option::kWidened, static_cast<bool>(extras.widened));
  return settings;
}

// Whether a head is a segment, with a chunk of each of its halves in every item.
bool is_one_segment(const Pass& pass, const Operand& operand) {
  return operand.width == kSegment && (!operand.rotate || 2 * pass.rotation.pairs == kSegment);
}

void lay_out(const Pass& pass, const Operand& operand, Layout& layout) {
  const int chunk = chunk_size(pass);
  layout.settings = settings_of(pass, operand);
  cut_items(pass, operand, chunk, layout);
  if (!operand.norm) return;

  layout.count = operand.width * (operand.norm.across_heads ? operand.heads : 1);
  const bool exact = std::has_single_bit(static_cast<unsigned>(layout.count));
  const auto count = static_cast<float>(layout.count);
  layout.settings.set(Option::kExactMean, exact);
  layout.settings.mean_factor = exact ? 1 / count : count;
  if (layout.count > kNarrowWidth) layout.segments = Divisor::of(ceil_div(layout.count, kSegment));
  layout.folds_heads =
      layout.count > kNarrowWidth && is_one_segment(pass, operand) && !regroups(pass, operand);
  layout.width = Divisor::of(operand.width);
  layout.vector_weight = !operand.norm.weight || (is_cut_at(pass, operand, chunk / 2) &&
                                                  is_aligned(operand.norm.weight, chunk / 2));
  const bool sums_rotated = operand.rotate && operand.norm.stage == NormStage::kAfterRotation;
  layout.whole_chunks = sums_rotated ? is_cut_at(pass, operand, chunk)
                                     : !operand.norm.across_heads || operand.width % chunk == 0;
}

Lookup lookup_for(const Pass& pass) {
  const Positions& positions = pass.positions;
  const auto clipped = [](int64_t count) {
    return static_cast<uint32_t>(std::clamp<int64_t>(count, 0, INT32_MAX));
  };
  const auto words = [](const View& ids) { return ids ? size_of(ids.dtype) / 4 : 0; };
  const bool own_rows = positions.source == PositionSource::kTableRows;
  const bool starts = positions.source == PositionSource::kStarts;
  const bool near_axes = positions.axes == 1 || std::abs(positions.ids.head) < (1 << 27);
  const bool simple = positions.source != PositionSource::kPacked && near_axes &&
                      (!starts || positions.batch_step <= pass.tokens);
  const int64_t rows = own_rows ? INT32_MAX : countable(pass.rotation.rows);
  return {
      .ids = simple ? clipped(starts && positions.run != 0 ? rows - positions.run + 1 : rows) : 0,
      .rows = clipped(rows),
      .slots = clipped(pass.slots.used ? pass.slots.capacity : INT32_MAX),
      .batch_step = starts ? clipped(positions.batch_step) : 0,
      .token_step = own_rows || starts ? 1U : 0U,
      .position_words = words(positions.ids),
      .slot_words = words(pass.slots.ids),
      .dense = pass.slots.dense,
      .axes = near_axes ? positions.axes : uint8_t{1},
      .block_size =
          Divisor::of(pass.slots.used && !pass.slots.dense ? pass.slots.block_size : INT32_MAX),
      .axis_words = static_cast<int32_t>(positions.ids.head * words(positions.ids)),
  };
}

}  // namespace

bool is_cut_at(const Pass& pass, const Operand& operand, int elements) {
  const int cuts = operand.rotate ? operand.offset | pass.rotation.pairs : 0;
  return ((cuts | operand.width) & (elements - 1)) == 0;
}

bool is_aligned(const View& view, int elements) {
  if (!view) return true;
  const auto bytes = static_cast<unsigned>(std::min(elements * size_of(view.dtype), kChunkBytes));
  return view.channel == 1 && (reinterpret_cast<uintptr_t>(view.data) & (bytes - 1)) == 0 &&
         ((view.batch | view.token | view.head) & (elements - 1)) == 0;
}

bool is_aligned(const Pass& pass, const Operand& operand, int elements) {
  return is_cut_at(pass, operand, elements) && is_aligned(operand.in, elements) &&
         is_aligned(operand.out, elements);
}

void merge_heads(Operand& operand, std::initializer_list<View*> others) {
  if (!operand.norm.across_heads || operand.rotate || operand.to_cache) return;
  const auto continues = [&](const View* view) {
    return !*view || view->head == view->channel * operand.width;
  };
  const auto own = {&operand.in, &operand.out, &operand.norm.weight};
  if (!std::ranges::all_of(own, continues) || !std::ranges::all_of(others, continues)) return;
  for (const auto& views : {own, others}) {
    for (View* view : views) view->head = 0;
  }
  operand.width *= std::exchange(operand.heads, 1);
  operand.norm.across_heads = false;
}

void cut_items(const Pass& pass, const Operand& operand, int piece, Layout& layout) {
  const auto chunks = [&](int count) { return static_cast<int>(ceil_div(count, piece)); };
  if (operand.rotate) {
    layout.rotated_items = chunks(pass.rotation.pairs);
    layout.leading_chunks = chunks(operand.offset);
    layout.tail = operand.offset + (2 * pass.rotation.pairs);
  }
  // An output that starts at its input is its input, and then plain channels are already in place.
  if (operand.norm || !operand.rotate || operand.to_cache || operand.in.data != operand.out.data) {
    layout.plain_items = (layout.leading_chunks + chunks(operand.width - layout.tail) + 1) / 2;
  }
  layout.items = Divisor::of(layout.rotated_items + layout.plain_items);
}

void lay_out_channels(Plan& plan) {
  const Pass& pass = plan.pass;
  Rotation& rotation = plan.pass.rotation;
  if (pass.positions.source != PositionSource::kTableRows)
    rotation.cos.batch = rotation.sin.batch = 0;
  plan.lookup = lookup_for(pass);
  const int half = chunk_size(pass) / 2;
  plan.total = countable(pass.batch * pass.tokens);
  plan.slab = plan.total;
  plan.tokens = Divisor::of(pass.tokens);
  plan.vector_table = pass.positions.axes == 1 && rotation.pairs % half == 0 &&
                      is_aligned(rotation.cos, half) && is_aligned(rotation.sin, half);
  for (int i = 0; i < pass.operand_count; ++i) lay_out(pass, pass.operands[i], plan.layouts[i]);
}

bool folds_directly(const Pass& pass) {
  return std::ranges::all_of(operands_of(pass), [&](const Operand& operand) {
    return !operand.norm || (is_one_segment(pass, operand) && !operand.norm.across_heads);
  });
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
