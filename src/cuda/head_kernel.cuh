// The pass for heads of up to kNarrowWidth. A thread keeps one item's table entries and weights in
// registers, and takes them through a run of heads, loading each head while it computes the last.
#pragma once

#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// Kernel::kDirectHeads, kHeads and kFullWidthHeads are the three kinds of Tables.
template <typename T, bool kAligned, Tables kTables>
__global__ void __launch_bounds__(kMaxHeadThreads, kTables == Tables::kPlain ? 3 : 2)
    head_kernel(const __grid_constant__ Plan plan) {
  constexpr bool kDirect = kTables == Tables::kPlain;
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  const int which = stream_of_block(plan);
  const Stream& stream = pass.streams[which];
  const Layout& layout = plan.layouts[which];
  const Norm& norm = stream.norm;

  const uint32_t thread = ((blockIdx.x - layout.first_block) * layout.threads) + threadIdx.x;
  const auto [task_index, index] = layout.items.divide(thread);
  const bool seated = threadIdx.x < layout.threads;
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, task_index, seated);
  const Item item = item_at<T, kAligned>(rotation, stream, layout, index);
  const bool has_norm = kTables != Tables::kFullWidth && norm;
  const bool norm_last = !kDirect && has_norm && norm.stage == NormStage::kAfterRotation;
  const Spans& stored = kDirect ? item.in : item.out;
  const Spans normed = norm_last ? item.out : item.in;
  const bool vector_weight = kDirect || layout.vector_weight;
  int64_t in_row = task.offset(stream.in);
  const int64_t weight_row = kDirect ? 0 : task.offset(norm.weight);

  const Stage stage(layout, layout.rows);
  const int row = layout.items.divide(threadIdx.x).quotient;
  if (!kDirect && has_norm && seated && index == 0) stage.clear_padding(row);

  // Every load is issued before the first use of any, and the longest chain comes first.
  wait_for_previous_kernel();
  const RawToken raw = read_token(pass, task.b, task.s);
  Two<Chunk> current = load_both<T, kAligned>(stream.in, in_row, item.in, task.heads > 0);
  in_row += stream.in.head;
  Two<Chunk> next = load_both<T, kAligned>(stream.in, in_row, item.in, task.heads > 1);
  WeightsRead<T> weights_read;
  if (has_norm) weights_read = {norm, weight_row, normed, vector_weight};
  const Token token = locate<kDirect>(pass, task.b, task.s, raw);
  const TableRead<T, kTables> table_read(plan, token, item, plan.vector_table);

  if (index == 0 && task.head == 0 && task.heads > 0) report(plan, token, task.token);
  const Output<T, kAligned> output(stream, task, token);
  Two<Values<T>> weights;
  if (has_norm) weights = weights_read.values(norm);
  const Rotor<T, kTables> rotor(rotation, token, item, table_read);

#pragma unroll 1
  for (int i = 0; i < layout.run; ++i) {
    const bool live = i < task.heads;
    Two<Chunk> x = current;
    if (norm_last) x = rotor(rotation, x);
    if (has_norm) {
      if (!kDirect && i > 0 && live && norm.weight.head != 0) {
        const int64_t own_row = weight_row + (i * norm.weight.head);
        weights = WeightsRead<T>(norm, own_row, normed, vector_weight).values(norm);
      }
      const Two<Values<T>> values = unpack_both<T>(x);
      float sum = 0;
      if constexpr (kDirect) {
        sum = direct_sum(squares(values));
      } else {
        if (live) stage.put<kAligned>(row, normed, squares(values));
        stage.sum();
        if (live) sum = stage.total(row);
      }
      if (live) x = pack_both<T>(normalised<T>(norm, values, Rms(sum, norm, layout), weights));
      if (!kDirect && pass.extras.widened && live && output.wanted()) {
        const View& widened = pass.extras.widened;
        const int64_t own_row = task.offset(widened) + (i * widened.head);
        store_as<float, kAligned>(widened, own_row, normed, unpack_both<T>(x));
      }
    } else if (!kDirect && rotation.read_interleaved != rotation.write_interleaved) {
      __syncthreads();  // in place, this item's result lands on what other threads read
    }
    if (!norm_last) x = rotor(rotation, x);
    if (live) output.write(stream, task.head + i, stored, x);

    if (i + 1 == layout.run) break;
    current = next;
    in_row += stream.in.head;
    next = load_both<T, kAligned>(stream.in, in_row, item.in, i + 2 < task.heads);
  }
}

}  // namespace rk::cuda
