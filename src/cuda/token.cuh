// core/token.h's locate() for a kernel: addresses before the wait, loads after it, and a short way
// for a token that is in range.
#pragma once

#include "core/token.h"
#include "cuda/access.cuh"

namespace rk::cuda {

// A Token in 32 bits, which is all that a GPU's tables and caches need.
struct Place {
  Words<kMaxAxes> rows;
  uint32_t block;
  uint32_t slot;
  Action action;
  bool cached;

  RK_DEVICE bool writes(const Settings& settings) const {
    return action != Action::kSkip && (cached || !settings.has(Option::kToCache));
  }

  // The table row of a pair. It has no branches, so that the loads that follow overlap.
  RK_DEVICE uint32_t row_of(const Positions& positions, uint32_t pair) const {
    const int axis = positions.axis_of(pair % kMaxMappedPairs);
    const uint32_t odd = axis == 1 ? rows[1] : rows[3];
    const uint32_t even = axis == 0 ? rows[0] : rows[2];
    return axis % 2 != 0 ? odd : even;
  }
};

// Without kAxes, positions must have one axis.
template <bool kAxes = true>
class TokenRead {
 public:
  TokenRead() = default;
  RK_DEVICE TokenRead(const Lookup& lookup, const int32_t* position, const int32_t* slot,
                      uint32_t b, uint32_t s)
      : position_(pinned(position)),
        slot_(pinned(slot)),
        added_(pinned((b * lookup.batch_step) + (s * lookup.token_step))) {}

  RK_DEVICE TokenRead(const Plan& plan, const Task& task)
      : TokenRead(plan.lookup, address(plan.pass.positions.ids, task),
                  address(plan.pass.slots.ids, task), task.b, task.s) {}

  RK_DEVICE uint32_t digest(const Lookup& lookup) const {
    return digest_of(position_, slot_, added_, lookup.ids, lookup.rows, lookup.slots,
                     lookup.position_words, lookup.slot_words, lookup.block_size);
  }

  // Asks for another token's ids, so many words further on.
  RK_DEVICE void prefetch(const Lookup& lookup, int32_t position_words, int32_t slot_words) const {
#pragma unroll
    for (int axis = 0; axis < kMostAxes; ++axis) {
      if (lookup.position_words == 0 || (axis > 0 && axis >= lookup.axes)) break;
      prefetch_at(
          reinterpret_cast<const char*>(position_ + position_words + (axis * lookup.axis_words)));
    }
    if (lookup.slot_words > 0) prefetch_at(reinterpret_cast<const char*>(slot_ + slot_words));
  }

  RK_DEVICE void read(const Lookup& lookup) {
    if (lookup.position_words > 0) raw_.position.low = as_global(position_)[0];
    if (lookup.position_words > 1) raw_.position.high = as_global(position_)[1];
    if (lookup.slot_words > 0) raw_.slot.low = as_global(slot_)[0];
    if (lookup.slot_words > 1) raw_.slot.high = as_global(slot_)[1];
#pragma unroll
    for (int axis = 1; axis < kMostAxes; ++axis) {
      if (axis >= lookup.axes) break;
      const int32_t* id = as_global(position_ + (axis * lookup.axis_words));
      further_[axis - 1].low = id[0];
      if (lookup.position_words > 1) further_[axis - 1].high = id[1];
    }
  }

  // If `reports`, this thread tells the host about a bad token, as the `index`-th.
  template <typename AnyPlan>
  RK_DEVICE Place place(const AnyPlan& plan, uint32_t b, uint32_t s, uint32_t index,
                        bool reports) const {
    const Lookup& lookup = plan.lookup;
    const auto id = static_cast<uint32_t>(raw_.position.low);
    const uint32_t position = id + added_;
    const uint32_t slot = lookup.slot_words > 0 ? raw_.slot.low : position;
    bool in_range = ((raw_.position.high | raw_.slot.high) == 0) & (id < lookup.ids) &
                    (position < lookup.rows) & (slot < lookup.slots);
    Words<kMaxAxes> rows = {position};
#pragma unroll
    for (int axis = 1; axis < kMostAxes; ++axis) {
      rows[axis] = further_[axis - 1].low;
      in_range &= (further_[axis - 1].high == 0) & (rows[axis] < lookup.rows);
    }
    const auto [block, within] = lookup.block_size.divide(slot);
    if (__builtin_expect(in_range, 1)) {
      return {rows, lookup.dense ? b : block, static_cast<uint32_t>(within), Action::kRotate, true};
    }
    const Token token = locate(plan.pass, b, s, raw_);
    if (reports && token.action == Action::kPoison) report(plan.faults, token.fault, index);
    return {{low(token.rows[0]), low(token.rows[1]), low(token.rows[2]), low(token.rows[3])},
            low(token.block),
            low(token.slot),
            token.action,
            token.cached};
  }

  RK_DEVICE Place place(const Plan& plan, const Task& task, bool reports) const {
    return place(plan, task.b, task.s, task.token, reports);
  }

 private:
  static constexpr int kMostAxes = kAxes ? kMaxAxes : 1;

  RK_DEVICE static uint32_t low(int64_t value) { return static_cast<uint32_t>(value); }

  RK_DEVICE static const int32_t* address(const View& ids, const Task& task) {
    const int words = ids.dtype == DType::kInt64 ? 2 : 1;
    return static_cast<const int32_t*>(ids.data) + (ids.offset(task.b, task.s) * words);
  }

  RK_DEVICE static void report(FaultRecord* record, const Fault& fault, uint32_t token) {
    const uint32_t shown = token < FaultRecord::kLastToken ? token : FaultRecord::kLastToken;
    store_nth<16>(Chunk{low(fault.value), low(fault.value >> 32), low(fault.limit),
                        shown << FaultRecord::kKindBits | static_cast<uint32_t>(fault.kind)},
                  0, record);
  }

  const int32_t* position_;
  const int32_t* slot_;
  uint32_t added_;
  RawToken raw_;
  RawIndex further_[kMaxAxes - 1];
};

}  // namespace rk::cuda
