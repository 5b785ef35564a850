// The pass for rows that fit a block. A thread keeps one item's table entries and weights in
// registers, and takes them through a run of heads. In both kernels every load is issued before the
// first use of any, and the longest chain, from position to table, comes first.
#pragma once

#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

// What a thread is to do.
template <typename T, bool kAligned>
struct Seat {
  const Stream& stream;
  const Layout& layout;
  Divisor::Result place;  // the task's number, and the item's
  Task task;
  Item item;

  RK_DEVICE Seat(const Plan& plan, int which)
      : stream(plan.pass.streams[which]),
        layout(plan.layouts[which]),
        place(layout.items.divide(((blockIdx.x - layout.first_block) * layout.threads) +
                                  threadIdx.x)),
        task(plan, stream, layout, blockIdx.y * plan.slab, place.quotient,
             threadIdx.x < layout.threads),
        item(item_at<T, kAligned>(plan.pass.rotation, stream, layout, place.remainder)) {}

  // Holds for one thread of each token.
  RK_DEVICE bool leads() const { return (place.remainder | task.head) == 0 && task.heads > 0; }
};

// For is_direct() plans. At a few tokens a launch lasts as long as one thread's instructions, so
// this kernel knows its dtypes, and has no loop. Weight is void if no stream has a norm.
template <typename T, typename Table, typename Weight>
__global__ void __launch_bounds__(kMaxHeadThreads, 3)
    direct_kernel(const __grid_constant__ Plan plan) {
  const Rotation& rotation = plan.pass.rotation;
  const Seat<T, true> seat(plan, stream_of_block(plan));
  const auto& [stream, layout, place, task, item] = seat;
  TokenRead token_read(plan, task);
  Cursor<T, true> in(stream.in, task.offset(stream.in), item.in);
  TableRead<T, true, Tables::kPlain> table(rotation, task, item, {kDType<Table>, true});
  Output<T, true> output(stream, task, item.in);

  wait_for_previous_kernel();
  token_read.read(plan);
  Array<Two<Chunk>, kLongestDirectRun> x;
#pragma unroll
  for (int i = 0; i < kLongestDirectRun; ++i) {
    x[i] = in.load(i < task.heads);
    in.advance(stream.in.head);
  }
  const bool has_norm = !std::is_void_v<Weight> && stream.norm;
  constexpr Format kWeight = {kDType<Weight>, true, true};
  WeightsRead<T> weights_read;
  if (has_norm) weights_read = {stream.norm, 0, item.in, kWeight};
  const Token token = token_read.locate(plan, task, seat.leads());
  table.read(plan, task, token, item);
  output.place(stream, token);

  if (has_norm) {
    const Two<Values<T>> weights = weights_read.values(stream.norm, kWeight);
#pragma unroll
    for (int i = 0; i < kLongestDirectRun; ++i) {
      if (i > 0 && i >= layout.run) break;
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      const Two<Values<T>> terms = values * values;
      const Rms rms(fold(terms[0] + terms[1]), stream.norm, layout);
      x[i] = pack_both<T>(normalised<T>(stream.norm, values, rms, weights));
    }
  }
  const Rotor<T, Tables::kPlain> rotor(rotation, token, item, table);
#pragma unroll
  for (int i = 0; i < kLongestDirectRun; ++i) {
    if (i < task.heads) output.write(stream, rotor(rotation, x[i]));
  }
}

// For any options. It loads each head while it computes the one before.
template <typename T, bool kAligned, Tables kTables>
__global__ void __launch_bounds__(kMaxRowThreads) head_kernel(const __grid_constant__ Plan plan) {
  const Rotation& rotation = plan.pass.rotation;
  const View& widened = plan.pass.extras.widened;
  const Seat<T, kAligned> seat(plan, stream_of_block(plan));
  const auto& [stream, layout, place, task, item] = seat;
  const Norm& norm = stream.norm;
  const bool has_norm = kTables != Tables::kFullWidth && norm;
  const bool norm_last = has_norm && norm.stage == NormStage::kAfterRotation;
  const Spans normed = norm_last ? item.out : item.in;
  const Format format = weight_format(norm, layout);

  const auto [row, in_row] = layout.row_threads.divide(threadIdx.x);
  StagedSums<1> sums(layout, row, has_norm && row < layout.rows && in_row == 0);
  const int shift = norm.across_heads ? task.head * stream.width : 0;
  const Spans summed = {Span{normed[0].first + shift, normed[0].count},
                        Span{normed[1].first + shift, normed[1].count}};
  TokenRead token_read(plan, task);
  Cursor<T, kAligned> in(stream.in, task.offset(stream.in), item.in);
  TableRead<T, kAligned, kTables> table(rotation, task, item, table_format(plan));
  Output<T, kAligned> output(stream, task, item.out);

  wait_for_previous_kernel();
  token_read.read(plan);
  Two<Chunk> next = in.load(task.heads > 0);
  WeightsRead<T> weights_read;
  if (has_norm) weights_read = {norm, task.offset(norm.weight), normed, format};
#pragma unroll 1
  for (int i = 1; i < task.heads; ++i) in.prefetch(i * stream.in.head);
  const Token token = token_read.locate(plan, task, seat.leads());
  table.read(plan, task, token, item);
  output.place(stream, token);
  Two<Values<T>> weights;
  if (has_norm) weights = weights_read.values(norm, format);
  const Rotor<T, kTables> rotor(rotation, token, item, table);

#pragma unroll 1
  for (int i = 0; i < layout.run; ++i) {
    const bool live = i < task.heads;
    Two<Chunk> x = next;
    in.advance(stream.in.head);
    if (i + 1 < task.heads) next = in.load();
    if (norm_last) x = rotor(rotation, x);
    if (has_norm) {
      const Two<Values<T>> values = unpack_both<T>(x);
      sums.put<kAligned>(0, summed, values * values, live);
      sums.finish();
      if (!live) continue;
      x = pack_both<T>(normalised<T>(norm, values, Rms(sums.total(0), norm, layout), weights));
      if (widened && output.wanted()) {
        store_as<float, T, kAligned>(widened, task.offset(widened, i), normed, unpack_both<T>(x));
      }
    } else if (rotation.read_interleaved != rotation.write_interleaved) {
      __syncthreads();  // in place, this item's result lands on what other threads read
    }
    if (!norm_last) x = rotor(rotation, x);
    if (live) output.write(stream, x);
  }
}

}  // namespace rk::cuda
