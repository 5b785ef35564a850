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
};

// The long way, out of line to keep the short one compact.
static __device__ __noinline__ Place locate_slowly(const Plan& plan, Task task, RawToken raw,
                                                   bool reports) {
  const Token token = locate(plan.pass, task.b, task.s, raw);
  const auto low = [](int64_t value) { return static_cast<uint32_t>(value); };
  if (reports && token.action == Action::kPoison) {
    const Fault& fault = token.fault;
    const uint32_t shown =
        task.token < FaultRecord::kLastToken ? task.token : FaultRecord::kLastToken;
    store_piece<0, 16>(Chunk{low(fault.value), low(fault.value >> 32), low(fault.limit),
                             shown << FaultRecord::kKindBits | static_cast<uint32_t>(fault.kind)},
                       plan.faults);
  }
  return {{low(token.rows[0]), low(token.rows[1]), low(token.rows[2]), low(token.rows[3])},
          low(token.block),
          low(token.slot),
          token.action,
          token.cached};
}

class TokenRead {
 public:
  RK_DEVICE TokenRead(const Plan& plan, const Task& task)
      : position_(address(plan.pass.positions.ids, task)),
        slot_(address(plan.pass.slots.ids, task)),
        added_((task.b * plan.lookup.batch_step) + (task.s * plan.lookup.token_step)) {}

  RK_DEVICE void read(const Plan& plan) {
    const Lookup& lookup = plan.lookup;
    if (lookup.position_words > 0) raw_.position.low = position_[0];
    if (lookup.position_words > 1) raw_.position.high = position_[1];
    if (lookup.slot_words > 0) raw_.slot.low = slot_[0];
    if (lookup.slot_words > 1) raw_.slot.high = slot_[1];
  }

  // If `reports`, this thread tells the host about a bad token.
  RK_DEVICE Place place(const Plan& plan, const Task& task, bool reports) const {
    const Lookup& lookup = plan.lookup;
    const auto id = static_cast<uint32_t>(raw_.position.low);
    const uint32_t position = id + added_;
    const uint32_t slot = lookup.slot_words > 0 ? raw_.slot.low : position;
    const bool in_range = ((raw_.position.high | raw_.slot.high) == 0) & (id < lookup.ids) &
                          (position < lookup.rows) & (slot < lookup.slots);
    if (__builtin_expect(!in_range, 0)) return locate_slowly(plan, task, raw_, reports);
    const auto [block, within] = lookup.block_size.divide(slot);
    return {{position},
            lookup.dense ? task.b : block,
            static_cast<uint32_t>(within),
            Action::kRotate,
            true};
  }

 private:
  RK_DEVICE static const int32_t* address(const View& ids, const Task& task) {
    const int words = ids.dtype == DType::kInt64 ? 2 : 1;
    return pinned(static_cast<const int32_t*>(ids.data) + (ids.offset(task.b, task.s) * words));
  }

  const int32_t* position_;
  const int32_t* slot_;
  uint32_t added_;
  RawToken raw_;
};

}  // namespace rk::cuda
