// A kernel's side of cuda/digest.h.
#pragma once

#include "cuda/digest.h"
#include "cuda/factors.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

RK_DEVICE int32_t step_to(const Steps& steps, uint32_t b, uint32_t s, uint32_t head = 0) {
  return (b * steps.batch) + (s * steps.token) + (head * steps.head);
}

// The chunks of an item: one of each half of the rotated channels, or if asked two `neighbours`. A
// plain item with only one has it twice.
RK_DEVICE Two<int> direct_chunks(const DirectOperand& operand, int index, bool neighbours = false) {
  const int pairs = operand.rotated_items;
  if (index < pairs) {
    const int first = operand.leading_chunks + (neighbours ? 2 * index : index);
    return {first, first + (neighbours ? 1 : pairs)};
  }
  const auto plain = [&](int i) { return i < operand.leading_chunks ? i : i + (2 * pairs); };
  const int first = plain(index - pairs);
  const int second = plain(index - pairs + operand.plain_items);
  return {first, second < operand.chunks ? second : first};
}

template <typename T>
RK_DEVICE Spans spans_of(const Two<int>& chunks) {
  return {Span{chunks[0] * kChunk<T>, kChunk<T>}, Span{chunks[1] * kChunk<T>, kChunk<T>}};
}

template <bool kAxes>
RK_DEVICE TokenRead<kAxes> token_read_at(const DirectTokens& tokens, const Lookup& lookup,
                                         uint32_t b, uint32_t s) {
  return {lookup, tokens.positions + step_to(tokens.position_steps, b, s),
          tokens.slots + step_to(tokens.slot_steps, b, s), b, s};
}

// The cosines and sines of rotated item `index`, as loaded. `first` is step_to(table_steps, b, 0,
// index).
template <typename T, typename Table, bool kAxes>
RK_DEVICE Two<Factors<kChunk<T>>> read_angles(const DirectTokens& tokens,
                                              const Positions& positions, int32_t first, int index,
                                              const Place& place) {
  constexpr int kHalf = kChunk<T> / 2;
  const auto half_at = [&](int i, int half, uint32_t row) {
    const int32_t steps = first + step_to(tokens.table_steps, 0, row) + (half * tokens.table_gap);
    return stepped(i == 0 ? tokens.cos : tokens.sin, steps, kHalf * sizeof(Table));
  };
  if (!kAxes || positions.axes == 1) {
    return read_both<T, 2>(kDType<Table>,
                           [&](int i, int half, int) { return half_at(i, half, place.rows[0]); });
  }
  return read_both<T, kChunk<T>>(kDType<Table>, [&](int i, int element, int size) {
    const int half = element / kHalf;
    const uint32_t pair = ((index * tokens.table_steps.head) + (half * tokens.table_gap)) * kHalf;
    return half_at(i, half, place.row_of(positions, pair + (element % kHalf))) +
           (element % kHalf * size);
  });
}

}  // namespace rk::cuda
