// Which channels an item holds. cuda/plan.h explains the terms.
#pragma once

#include "cuda/chunk.cuh"

namespace rk::cuda {

// A chunk, or half of one, that starts at `first`. `count` is not clamped: it may exceed the chunk
// or be negative. ptxas 13.0 miscompiles a test of max(0, min(size, count)) for equality with size.
struct Span {
  int first = 0;
  int count = 0;
};

using Spans = Two<Span>;

struct Item {
  Spans in;
  Spans out;
  Spans pairs;  // table columns, half a chunk each; none in a plain item
  bool rotated = false;
};

RK_DEVICE Span until(int first, int end) { return {first, end - first}; }

// The spans so many channels further on, in a row with `used` fewer channels left after them.
RK_DEVICE Spans moved(const Spans& spans, int channels, int used) {
  return each([&](Span span) { return Span{span.first + channels, span.count - used}; }, spans);
}

// The item of the pairs that start at `low` and at `high`. Unless the rotation both reads and
// writes neighbours, `high` continues `low`.
template <typename T, bool kAligned>
RK_DEVICE Item item_of_pairs(const Rotation& rotation, int offset, int low, int high) {
  const Spans pairs = kAligned ? Spans{Span{low, kChunk<T>}, Span{high, kChunk<T>}}
                               : Spans{until(low, rotation.pairs), until(high, rotation.pairs)};
  const auto channels = [&](bool interleaved) -> Spans {
    if (!interleaved) {
      return {Span{offset + low, pairs[0].count},
              Span{offset + rotation.pairs + low, pairs[0].count}};
    }
    return {Span{offset + (2 * low), 2 * pairs[0].count},
            Span{offset + (2 * high), 2 * pairs[1].count}};
  };
  return {channels(rotation.read_interleaved), channels(rotation.write_interleaved), pairs, true};
}

// Neighbouring items hold neighbouring chunks, so that a warp's accesses coalesce.
template <typename T, bool kAligned>
RK_DEVICE Item item_at(const Rotation& rotation, const Operand& operand, const Layout& layout,
                       int index) {
  constexpr int kSize = kChunk<T>;
  constexpr int kHalf = kSize / 2;
  if (index < layout.rotated_items) {
    const bool apart = rotation.read_interleaved && rotation.write_interleaved;
    const int low = index * (apart ? kHalf : kSize);
    const int high = low + (apart ? layout.rotated_items * kHalf : kHalf);
    return item_of_pairs<T, kAligned>(rotation, operand.offset, low, high);
  }
  const auto plain = [&](int chunk) {
    const bool leading = chunk < layout.leading_chunks;
    const int first =
        leading ? chunk * kSize : layout.tail + ((chunk - layout.leading_chunks) * kSize);
    return until(first, leading ? operand.offset : operand.width);
  };
  const int chunk = index - layout.rotated_items;
  const Spans spans = {plain(chunk), plain(chunk + layout.plain_items)};
  return {spans, spans};
}

// What item_at() gives for an operand that does not rotate.
template <typename T>
RK_DEVICE Spans plain_spans(const Layout& layout, int index, int width) {
  return {until(index * kChunk<T>, width), until((index + layout.plain_items) * kChunk<T>, width)};
}

// The operand that this block works on.
RK_DEVICE int operand_of_block(const Plan& plan) {
  return int{blockIdx.x >= plan.layouts[1].first_block} +
         int{blockIdx.x >= plan.layouts[2].first_block};
}

// A token, and the first of the heads that are taken of it. An idle task gets token 0.
struct Task {
  uint32_t token;  // counted on across the batch
  uint32_t b;
  uint32_t s;
  uint32_t head;
  bool live;

  Task() = default;
  RK_DEVICE Task(const Plan& plan, const Layout& layout, uint32_t first_token, uint32_t index,
                 bool active) {
    const auto [step, group] = layout.groups.divide(index);
    live = active && step < plan.slab && first_token + step < plan.total;
    token = live ? first_token + step : 0;
    const auto [batch_row, within] = plan.tokens.divide(token);
    b = batch_row;
    s = within;
    head = group;
  }

  // Whether the task is to prefetch the same heads of the token plan.ahead further on.
  RK_DEVICE bool looks_ahead(const Plan& plan) const {
    return live && s + plan.ahead < plan.tokens.value;
  }

  RK_DEVICE int64_t offset(const View& view, uint32_t further_heads = 0) const {
    return view.offset(b, s, head + further_heads);
  }
};

}  // namespace rk::cuda
