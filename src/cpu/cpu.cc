// Cuts a pass into tasks.
#include "cpu/cpu.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "cpu/kernels/tasks.h"
#include "cpu/runtime/parallel.h"

namespace rk::cpu {
namespace {

// These three fix the order in which weight gradients are summed.
constexpr int64_t kBackwardTaskBytes = 512 * kKi;
constexpr int64_t kMostBackwardTasks = 64;
constexpr int64_t kMostTotalFloats = kKi * kKi;

std::span<const Operand> operands_of(const Pass& pass) {
  return {pass.operands, static_cast<size_t>(pass.operand_count)};
}

int64_t input_bytes(const Pass& pass) {
  int64_t channels = 0;
  for (const Operand& operand : operands_of(pass))
    channels += int64_t{operand.heads} * operand.width;
  return pass.batch * pass.tokens * channels * element_size(pass.operands[0].in);
}

// Heads are shared out only if there are too few tokens.
int64_t head_parts(const Pass& pass, int64_t wanted) {
  int64_t heads = 1;
  for (const Operand& operand : operands_of(pass)) {
    if (operand.norm.across_heads) return 1;
    heads = std::max<int64_t>(heads, operand.heads);
  }
  return std::min(heads, wanted);
}

}  // namespace

void run(const Pass& pass, int /*device*/, const rk_context& context) {
  const int64_t tokens = pass.batch * pass.tokens;
  // A gate's arithmetic takes about as long as a residual's two further tensors do.
  const int64_t sweeps = pass.extras.residual || pass.extras.gate ? 4 : 2;
  const int64_t tasks = task_count(context, input_bytes(pass) * sweeps);
  const int64_t token_parts = std::min(tokens, tasks);
  const int64_t heads = head_parts(pass, tasks / token_parts);
  const auto run_task = RK_DISPATCH(run_task);
  parallel_for(context, token_parts * heads, [&](int64_t task) {
    run_task(pass, {.tokens = part_of(tokens, token_parts, task / heads),
                    .head_parts = heads,
                    .head_part = task % heads});
  });
}

bool fuses_gradient(const Pass& /*pass*/, const Operand& operand) {
  return !operand.norm.across_heads && operand.width <= kMaxFusedBackwardWidth;
}

void run(const Backward& backward, void* /*workspace*/, int /*device*/, const rk_context& context) {
  const Pass& pass = backward.pass;
  const int64_t tokens = pass.batch * pass.tokens;
  const int64_t bytes = 3 * input_bytes(pass);

  WeightTotals totals[kMaxOperands];
  int64_t floats = 0;
  for (int i = 0; i < pass.operand_count; ++i) {
    if (!backward.weight_gradient[i]) continue;
    constexpr int64_t kPadding = WeightTotals::kPadding;
    totals[i].heads = backward.weight_gradient[i].head == 0 ? 1 : pass.operands[i].heads;
    totals[i].width = (pass.operands[i].width + kPadding - 1) / kPadding * kPadding;
    floats += totals[i].heads * totals[i].width;
  }
  const int64_t most =
      floats == 0
          ? task_count(context, bytes)
          : std::min({bytes / kBackwardTaskBytes, kMostBackwardTasks, kMostTotalFloats / floats});
  const int64_t tasks = std::clamp<int64_t>(most, 1, tokens);

  Scratch scratch;
  for (WeightTotals& total : totals) {
    if (total.heads != 0) total.data = scratch.take<float>(tasks * total.heads * total.width);
  }
  // The totals' lane order is the instruction set's, so both steps must use the same one.
  const int set = active_isa();
  const auto run_task = RK_PER_ISA(run_backward_task)[set];
  parallel_for(context, tasks, [&](int64_t task) {
    run_task(backward, {.tokens = part_of(tokens, tasks, task)}, totals, task);
  });
  parallel_for(context, 1, [&](int64_t /*task*/) {
    const auto store = RK_PER_ISA(store_weight_gradient)[set];
    for (int i = 0; i < pass.operand_count; ++i) {
      if (totals[i].heads != 0)
        store(pass.operands[i], backward.weight_gradient[i], totals[i], tasks);
    }
  });
}

void fill_zero(const View& weight_gradient, int heads, int width, int /*device*/,
               const rk_context& /*context*/) {
  const View& view = weight_gradient;
  const int size = size_of(view.dtype);
  for (int64_t i = 0; i < int64_t{heads} * width; ++i) {
    const int64_t offset = (i / width * view.head) + (i % width * view.channel);
    std::memset(static_cast<char*>(view.data) + (offset * size), 0, size);
  }
}

}  // namespace rk::cpu
