// core/token.h's locate() for a kernel: loads first and their use later, and a short way for a
// token that is in range.
#pragma once

#include "core/token.h"
#include "cuda/device/compiled.cuh"

namespace rk::cuda {

// A Token in 32 bits, which is all that the qkv kernels' tables and caches need.
struct TokenIndex {
  Words<kMaxAxes> rows;
  int32_t block;
  int32_t slot;
  Action action;
  bool cached;

  // The table row of a pair. It has no branches, so that the loads that follow overlap.
  RK_DEVICE uint32_t row_of(const Positions& positions, uint32_t pair) const {
    const int axis = positions.axis_of(pair % kMaxMappedPairs);
    const uint32_t odd = axis == 1 ? rows[1] : rows[3];
    const uint32_t even = axis == 0 ? rows[0] : rows[2];
    return axis % 2 != 0 ? odd : even;
  }
};

// Whether anything of the token, a Token or a TokenIndex, is stored for this operand.
template <typename AnyToken>
RK_DEVICE bool is_written(const AnyToken& token, const Settings& settings) {
  return token.action != Action::kSkip && (token.cached || !settings.has(kToCache));
}

// Tells the host about the bad token `index`, counted on across the batch.
RK_DEVICE void report(ErrorFlag* flag, const Fault& fault, int64_t index) {
  const auto low = [](int64_t value) { return static_cast<uint32_t>(value); };
  const uint32_t shown = index < ErrorFlag::kLastToken ? low(index) : ErrorFlag::kLastToken;
  store_part<kVecBytes>(Vec{low(fault.value), low(fault.value >> 32), low(fault.limit),
                            shown << ErrorFlag::kKindBits | static_cast<uint32_t>(fault.kind)},
                        0, reinterpret_cast<char*>(flag));
}

template <typename C>
class TokenLoader {
 public:
  int b;  // the batch row, and the token in it
  int s;

  RK_DEVICE TokenLoader(const QkvParams& params, uint32_t token) {
    const FastDivmod::Result at = params.tokens.per_batch_row.divide(token);
    b = at.quotient;
    s = at.remainder;
  }

  // Starts to load the ids.
  RK_DEVICE void load(const IndexParams& index) {
    positions_[0] =
        load_index(position(index, 0, 0), index.position_words, kFixed ? index.fixed_id : 0);
    if (kSlots)
      slot_id_ = load_index(slot(index, 0), slot_words(index, 0), kFixed ? UINT32_MAX : 0);
#pragma unroll
    for (int axis = 1; axis < kAxes; ++axis)
      positions_[axis] =
          load_index(position(index, 0, axis), axis < index.axes ? index.position_words : 0);
  }

  // Asks for the ids of the token so much further on.
  RK_DEVICE void prefetch(const IndexParams& index, int further) const {
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (index.position_words > 0 && (axis == 0 || axis < index.axes))
        ptx::prefetch_l2(position(index, further, axis));
    }
    if (kSlots && slot_words(index, further) > 0) ptx::prefetch_l2(slot(index, further));
  }

  // If `reports`, this thread tells the host about a bad token.
  RK_DEVICE TokenIndex resolve(const QkvParams& params, bool reports) const {
    const IndexParams& index = params.index;
    const auto id = static_cast<uint32_t>(positions_[0].low);
    Words<kMaxAxes> rows = {id + (b * index.batch_step) + (s * index.token_step)};
    const uint32_t slot = has_slots(index) ? slot_id_.low : rows[0];
    bool in_range = (slot_id_.high == 0) & (id < index.id_limit) & (slot < index.slot_limit);
    if (kSlots && kFixed) in_range &= slot != index.padding_slot;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis > 0) rows[axis] = positions_[axis].low;
      in_range &= (positions_[axis].high == 0) & (rows[axis] < index.row_limit);
    }
    const auto [block, within] = index.block_size.divide(slot);
    if (__builtin_expect(in_range, 1))
      return {rows, index.dense ? b : block, within, Action::kRotate, true};

    const Token token = locate(params.pass, b, s, RawToken{positions_[0], slot_id_});
    if (reports && token.action == Action::kPoison)
      report(params.error, token.fault, (b * params.pass.tokens) + s);
    return {tabulate<kMaxAxes>([&](int axis) { return static_cast<uint32_t>(token.rows[axis]); }),
            token.block, token.slot, token.action, token.cached};
  }

 private:
  static constexpr bool kSlots = C::takes(kToCache);
  static constexpr bool kFixed = C::takes(kFixedIndices);
  static constexpr int kAxes = C::takes(kMultiAxis) ? kMaxAxes : 1;

  RK_DEVICE static bool has_slots(const IndexParams& index) {
    return kSlots && index.slot_words > 0;
  }

  RK_DEVICE int slot_words(const IndexParams& index, int further) const {
    return !kFixed || s + further < index.slot_tokens ? index.slot_words : 0;
  }

  RK_DEVICE const char* position(const IndexParams& index, int further, int axis) const {
    const char* first = step(index.positions, b, s + further, index.position_strides);
    return axis == 0 ? first : step(first, axis, index.position_strides.head);
  }
  RK_DEVICE const char* slot(const IndexParams& index, int further) const {
    return step(index.slots, b, s + further, index.slot_strides);
  }

  RK_DEVICE static RawIndex load_index(const char* address, int words, uint32_t otherwise = 0) {
    Words<2> raw = {otherwise};
    if (words > 0) load_part<4>(raw, 0, address);
    if (words > 1) load_part<4>(raw, 1, address + 4);
    return bits_as<RawIndex>(raw);
  }

  Array<RawIndex, kAxes> positions_;
  RawIndex slot_id_;
};

}  // namespace rk::cuda
