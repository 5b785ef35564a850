// What the kernels that take a DirectPlan share.
#pragma once

#include "cuda/digest.cuh"
#include "cuda/direct.h"

namespace rk::cuda {

// Where a thread works. An idle one takes token 0, and writes nothing.
struct DirectSeat {
  int operand;
  int index;  // of its item
  int group;
  uint32_t token;
  bool active;

  // `spare` says that a block may have more threads than its operand gives work to.
  RK_DEVICE DirectSeat(const DirectPlan& plan, bool spare)
      : operand(int{blockIdx.x >= plan.second_block} + int{blockIdx.x >= plan.third_block}) {
    const DirectOperand& own = plan.operands[operand];
    const auto [task, item] =
        own.items.divide(((blockIdx.x - own.first_block) * own.threads) + threadIdx.x);
    const auto [step, in_token] = own.groups.divide(task);
    index = item;
    group = in_token;
    token = (blockIdx.y * plan.slab) + step;
    active = step < plan.slab && token < plan.total && (!spare || threadIdx.x < own.threads);
    if (spare && !active) token = 0;
  }

  // Holds for one thread of each token.
  RK_DEVICE bool leads() const { return active && (index | group) == 0; }
};

// Clears and sets the options that a kernel is compiled without and with.
template <bool kShortest, bool kStaged>
RK_DEVICE Settings known(Settings settings) {
  if (kShortest) settings.options &= ~kNotForOneHead;
  settings.set(Option::kRoundSum, true);
  if (!kStaged) settings.set(Option::kExactMean, true);
  return settings;
}

template <bool kAxes>
RK_DEVICE void prefetch_ids(const TokenRead<kAxes>& token_read, const DirectPlan& plan) {
  const DirectTokens& tokens = plan.direct_tokens;
  token_read.prefetch(plan.lookup, step_to(tokens.position_steps, 0, plan.ahead),
                      step_to(tokens.slot_steps, 0, plan.ahead));
}

}  // namespace rk::cuda
