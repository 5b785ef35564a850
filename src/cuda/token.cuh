// core/token.h's locate() for a kernel: addresses before the wait, loads after it, and a short way
// for a token that is in range.
#pragma once

#include "core/token.h"
#include "cuda/access.cuh"

namespace rk::cuda {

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
  RK_DEVICE Token locate(const Plan& plan, const Task& task, bool reports) const {
    const Lookup& lookup = plan.lookup;
    const auto id = static_cast<uint32_t>(raw_.position.low);
    const uint32_t position = id + added_;
    const uint32_t slot = lookup.slot_words > 0 ? raw_.slot.low : position;
    const bool in_range = ((raw_.position.high | raw_.slot.high) == 0) & (id < lookup.ids) &
                          (position < lookup.rows) & (slot < lookup.slots);
    if (__builtin_expect(!in_range, 0)) {
      const Token token = rk::locate(plan.pass, task.b, task.s, raw_);
      if (reports && token.action == Action::kPoison) report(plan, token.fault, task.token);
      return token;
    }
    const auto [block, within] = lookup.block_size.divide(slot);
    return {.rows = {position},
            .block = plan.pass.slots.dense ? static_cast<int32_t>(task.b) : block,
            .slot = within,
            .cached = true};
  }

 private:
  RK_DEVICE static const int32_t* address(const View& ids, const Task& task) {
    const int words = ids.dtype == DType::kInt64 ? 2 : 1;
    return pinned(static_cast<const int32_t*>(ids.data) + (ids.offset(task.b, task.s) * words));
  }

  RK_DEVICE static void report(const Plan& plan, const Fault& fault, uint32_t token) {
    const uint32_t shown = token < FaultRecord::kLastToken ? token : FaultRecord::kLastToken;
    const auto value = static_cast<uint64_t>(fault.value);
    store_piece<0, 16>(
        Chunk{static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32),
              fault.limit > UINT32_MAX ? UINT32_MAX : static_cast<uint32_t>(fault.limit),
              shown << FaultRecord::kKindBits | static_cast<uint32_t>(fault.kind)},
        plan.faults);
  }

  const int32_t* position_;
  const int32_t* slot_;
  uint32_t added_;
  RawToken raw_;
};

}  // namespace rk::cuda
