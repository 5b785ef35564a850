// The pass, with any options, for rows that fit a block. A thread keeps one item's table entries
// and weights in registers, and takes them through a run of heads.
#pragma once

#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/sum.cuh"
#include "cuda/table.cuh"

namespace rk::cuda {

// What a thread is to do.
template <typename T, bool kAligned>
struct Seat {
  const Stream& stream;
  const Layout& layout;
  Settings settings;
  Divisor::Result number;  // the task's, and the item's
  Task task;
  Item item;

  RK_DEVICE Seat(const Plan& plan, int which)
      : stream(plan.pass.streams[which]),
        layout(plan.layouts[which]),
        settings(pinned(layout.settings)),
        number(layout.items.divide(((blockIdx.x - layout.first_block) * layout.threads) +
                                   threadIdx.x)),
        task(plan, stream, layout, blockIdx.y * plan.slab, number.quotient,
             threadIdx.x < layout.threads),
        item(item_at<T, kAligned>(plan.pass.rotation, stream, layout, number.remainder)) {}

  // Holds for one thread of each token.
  RK_DEVICE bool leads() const { return (number.remainder | task.head) == 0 && task.heads > 0; }
};

// It loads each head while it computes the one before.
template <typename T, bool kAligned, Tables kTables>
__global__ void __launch_bounds__(kMaxRowThreads) head_kernel(const __grid_constant__ Plan plan) {
  const Rotation& rotation = plan.pass.rotation;
  const View& widened = plan.pass.extras.widened;
  const Seat<T, kAligned> seat(plan, stream_of_block(plan));
  const auto& [stream, layout, settings, number, task, item] = seat;
  const Norm& norm = stream.norm;
  const bool has_norm = kTables != Tables::kFullWidth && settings.has(Option::kNorm);
  const bool norm_last = has_norm && settings.has(Option::kNormLast);
  const Spans normed = norm_last ? item.out : item.in;

  const auto [row, in_row] = layout.row_threads.divide(threadIdx.x);
  const int shift = norm.across_heads ? task.head * stream.width : 0;
  const StagedSums<1> sums(layout, row, in_row,
                           {Span{normed[0].first + shift, normed[0].count},
                            Span{normed[1].first + shift, normed[1].count}});
  TokenRead token_read(plan, task);
  Cursor<T, kAligned> in(stream.in, task.offset(stream.in), item.in);
  const int64_t in_step = pinned(stream.in.head * task.head_step);
  WeightsRead<T> weights_read(norm.weight, task.offset(norm.weight), normed,
                              weight_format(norm, layout));
  TableRead<T, kAligned, kTables> table(rotation, task, item, table_format(plan));
  Output<T, kAligned> output(stream, settings, task, item.out);
  const uint32_t run = pinned(static_cast<uint32_t>(layout.run));

  wait_with(settings, token_read.digest(plan.lookup), in, in_step, weights_read, table, output,
            run);
  token_read.read(plan.lookup);
  Two<Chunk> next = in.load(task.heads > 0);
  if (has_norm) weights_read.read(settings);
  const bool large = task.looks_ahead(plan);
#pragma unroll 1
  for (int i = 0; large && i < min(task.heads, kPrefetchedHeads); ++i) {
    in.prefetch((plan.ahead * stream.in.token) + (i * in_step));
  }
  const Place place = token_read.place(plan, task, seat.leads());
  table.read(plan, place, item);
  output.aim(settings, place);
  Two<Values<T>> weights;
  if (has_norm) weights = weights_read.values(settings);
  const Rotor<T, kTables> rotor = table.rotor(rotation, settings, place, item);

#pragma unroll 1
  for (int i = 0; i < run; ++i) {
    const bool live = i < task.heads;
    Two<Chunk> x = next;
    if (large && i + kPrefetchedHeads < task.heads) in.prefetch(kPrefetchedHeads * in_step);
    in.advance(in_step);
    next = in.load(i + 1 < task.heads);
    if (norm_last) x = rotor(settings, x);
    if (has_norm) {
      const Two<Values<T>> values = unpack_both<T>(x);
      sums.put<kAligned>(0, values * values, live);
      sums.finish();
      if (!live) continue;
      x = pack_both<T>(normalised<T>(settings, values, x, Rms(sums.total(0), settings)) * weights);
      if (settings.has(Option::kWidened) && output.wanted()) {
        store_as<float, T, kAligned>(widened, task.offset(widened, i), normed, unpack_both<T>(x));
      }
    } else if (settings.has(Option::kReadInterleaved) != settings.has(Option::kWriteInterleaved)) {
      __syncthreads();  // in place, this item's result lands on what other threads read
    }
    if (!norm_last) x = rotor(settings, x);
    if (live) output.write(stream, settings, x);
  }
}

}  // namespace rk::cuda
