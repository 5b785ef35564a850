// The pass, with any options, for rows that fit a block. A thread keeps one item's table entries
// and weights in registers, and takes them through a run of heads.
#pragma once

#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/sum.cuh"
#include "cuda/table.cuh"

namespace rk::cuda {

// In a large pass an earlier task prefetches this many heads of a run, and the run the rest as it
// goes.
inline constexpr int kPrefetchedHeads = 4;

// What a thread is to do.
template <typename T, bool kAligned>
struct HeadSeat {
  const Operand& operand;
  const Layout& layout;
  Settings settings;
  Divisor::Result number;  // the task's, and the item's
  Task task;
  Item item;

  RK_DEVICE HeadSeat(const Plan& plan, int which)
      : operand(plan.pass.operands[which]),
        layout(plan.layouts[which]),
        settings(pinned(layout.settings)),
        number(layout.items.divide(((blockIdx.x - layout.first_block) * layout.threads) +
                                   threadIdx.x)),
        task(plan, layout, blockIdx.y * plan.slab, number.quotient, threadIdx.x < layout.threads),
        item(item_at<T, kAligned>(plan.pass.rotation, operand, layout, number.remainder)) {}

  // Holds for one thread of each token.
  RK_DEVICE bool leads() const { return (number.remainder | task.head) == 0 && task.live; }

  // The task has `run` heads, or one fewer.
  RK_DEVICE int heads() const {
    const bool fewer = task.head + ((layout.run - 1) * layout.groups.value) >= operand.heads;
    return task.live ? layout.run - int{fewer} : 0;
  }
};

// It loads each head while it computes the one before.
template <typename T, bool kAligned, Tables kTables>
__global__ void __launch_bounds__(kMaxRowThreads) head_kernel(const __grid_constant__ Plan plan) {
  const Rotation& rotation = plan.pass.rotation;
  const View& widened = plan.pass.extras.widened;
  const HeadSeat<T, kAligned> seat(plan, operand_of_block(plan));
  const auto& [operand, layout, settings, number, task, item] = seat;
  const int heads = seat.heads();
  const uint32_t head_step = layout.groups.value;
  const Norm& norm = operand.norm;
  const bool has_norm = kTables != Tables::kFullWidth && settings.has(Option::kNorm);
  const bool norm_last = has_norm && settings.has(Option::kNormLast);
  const Spans normed = norm_last ? item.out : item.in;

  StagedSums<1, kAligned && sizeof(T) == 2> sums(
      layout, layout.row_threads.divide(threadIdx.x).quotient,
      moved(normed, norm.across_heads ? task.head * operand.width : 0, 0));
  sums.keep();
  TokenRead<> token_read(plan, task);
  Cursor<T, kAligned> in(operand.in, task.offset(operand.in), item.in);
  const int64_t in_step = pinned(operand.in.head * head_step);
  WeightsRead<T> weights_read(norm.weight, task.offset(norm.weight), normed,
                              weight_format(norm, layout));
  TableRead<T, kAligned, kTables> table(rotation, task, item, table_format(plan));
  Output<T, kAligned> output(operand, settings, task, item.out, 0, head_step);
  const uint32_t run = pinned(static_cast<uint32_t>(layout.run));

  wait_with(settings, token_read.digest(plan.lookup), in, in_step, weights_read, table, output,
            run);
  token_read.read(plan.lookup);
  Two<Chunk> next = in.load(heads > 0);
  if (has_norm) weights_read.read(settings);
  const bool large = task.looks_ahead(plan);
#pragma unroll 1
  for (int i = 0; large && i < min(heads, kPrefetchedHeads); ++i) {
    in.moved((plan.ahead * operand.in.token) + (i * in_step)).prefetch();
  }
  const Place place = token_read.place(plan, task, seat.leads());
  table.read(plan, place, item);
  output.aim(settings, place);
  Two<Values<T>> weights;
  if (has_norm) weights = weights_read.values(settings);
  const Rotor<T, kTables> rotor = table.rotor(rotation, settings, place.action, item);

#pragma unroll 1
  for (int i = 0; i < run; ++i) {
    const bool live = i < heads;
    Two<Chunk> x = next;
    if (large && i + kPrefetchedHeads < heads) in.moved(kPrefetchedHeads * in_step).prefetch();
    in.advance(in_step);
    next = in.load(i + 1 < heads);
    if (norm_last) x = rotor(settings, x);
    if (has_norm) {
      const Two<Values<T>> values = unpack_both<T>(x);
      sums.template put<kAligned>(0, values * values, live);
      sums.finish();
      if (!live) continue;
      x = pack_both<T>(normalised<T>(settings, values, x, {rms_of(sums.total(0), settings)}) *
                       weights);
      if (settings.has(Option::kWidened) && output.wanted()) {
        store_as<float, T, kAligned>(widened, task.offset(widened, i * head_step), normed,
                                     unpack_both<T>(x));
      }
    } else if (settings.has(Option::kReadInterleaved) != settings.has(Option::kWriteInterleaved)) {
      __syncthreads();  // in place, this item's result lands on what other threads read
    }
    if (!norm_last) x = rotor(settings, x);
    if (live) output.write(operand, settings, x);
  }
}

}  // namespace rk::cuda
