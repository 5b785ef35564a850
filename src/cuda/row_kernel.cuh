// The pass for a norm across heads, or over a head wider than kNarrowWidth, that goes with a rotation
// or a cache. A block takes one row. It reads the row for the sum, and again, from the cache, for the
// result. Streams with no norm ride along, a token to a block.
#pragma once

#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// A span of a head after its rotation, with anything past the span. The span is one element, or a
// chunk of channels that are all plain, all neighbours, or all in one half.
template <typename T>
__device__ __noinline__ Chunk load_rotated(const Plan& plan, const Stream& stream, Token token,
                                           int64_t row, Span span) {
  const Rotation& rotation = plan.pass.rotation;
  const int channel = span.first - stream.offset;
  if (span.count == 0 || channel < 0 || channel >= 2 * rotation.pairs) {
    return load<T, false>(stream.in, row, span);
  }
  const bool second = rotation.write_interleaved ? channel % 2 != 0 : channel >= rotation.pairs;
  const int pair = rotation.write_interleaved ? channel / 2 : channel - (second ? rotation.pairs : 0);
  const Item item = item_of_pairs<T, false>(rotation, stream.offset, pair, pair + (kChunk<T> / 2));
  const TableRead<T, Tables::kAny> read(plan, token, item, plan.vector_table && span.count > 1);
  const Two<Chunk> x = Rotor<T, Tables::kAny>(rotation, token, item, read)(
      rotation, load_both<T, false>(stream.in, row, item.in, true));
  if (!second) return x[0];
  return rotation.write_interleaved ? Chunk{sizeof(T) == 4 ? x[0][1] : x[0][0] >> 16} : x[1];
}

// Only the unaligned form takes a norm after the rotation.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads) row_kernel(const __grid_constant__ Plan plan) {
  const Pass& pass = plan.pass;
  const Rotation& rotation = pass.rotation;
  const int which = stream_of_block(plan);
  const Stream& stream = pass.streams[which];
  const Layout& layout = plan.layouts[which];
  const Norm& norm = stream.norm;
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, blockIdx.x - layout.first_block,
                  true);
  const bool norm_last = !kAligned && stream.rotate && norm.stage == NormStage::kAfterRotation;
  const int64_t in_row = task.offset(stream.in);

  wait_for_previous_kernel();
  if (task.heads == 0) return;
  const RawToken raw = read_token(pass, task.b, task.s);
  Floats<1> sum = {};
  if (norm) {
    Token early;
    if (norm_last) early = locate(pass, task.b, task.s, raw);
    sum = row_sums<T, 1, kAligned>(layout, shared_floats(), [&](int head, Span span) {
      const int64_t row = in_row + (head * stream.in.head);
      const Values<T> x = unpack<T>(norm_last ? load_rotated<T>(plan, stream, early, row, span)
                                              : load<T, kAligned>(stream.in, row, span));
      return Array<Values<T>, 1>{x * x};
    });
  }
  const Token token = locate(pass, task.b, task.s, raw);
  if (threadIdx.x == 0 && task.head == 0) report(plan, token, task.token);
  const Output<T, kAligned> output(stream, task, token);
  if (!output.wanted()) return;
  const Rms rms(sum[0], norm, layout);

  // A thread keeps to one item of every `rows`-th head. Only a head that is wider than the block
  // takes the outer loop twice, and such a head never moves channels.
  const auto [seat, first_index] = layout.items.divide(threadIdx.x);
  const bool regroups = stream.rotate && rotation.read_interleaved != rotation.write_interleaved;
#pragma unroll 1
  for (uint32_t index = first_index; index < layout.items.value; index += blockDim.x) {
    const Item item = item_at<T, kAligned>(rotation, stream, layout, index);
    const Spans normed = norm_last ? item.out : item.in;
    const TableRead<T, Tables::kAny> table_read(plan, token, item, plan.vector_table);
    const Rotor<T, Tables::kAny> rotor(rotation, token, item, table_read);
#pragma unroll 1
    for (int first = 0; first < task.heads; first += layout.rows) {
      const int head = first + seat;
      const bool live = seat < layout.rows && head < task.heads;
      Two<Chunk> x =
          load_both<T, kAligned>(stream.in, in_row + (head * stream.in.head), item.in, live);
      if (norm_last) x = rotor(rotation, x);
      if (norm && live) {
        const int64_t weight_row = task.offset(norm.weight) + (head * norm.weight.head);
        const WeightsRead<T> weights(norm, weight_row, normed, layout.vector_weight);
        x = pack_both<T>(normalised<T>(norm, unpack_both<T>(x), rms, weights.values(norm)));
        if (const View& widened = pass.extras.widened) {
          const int64_t row = task.offset(widened) + (head * widened.head);
          store_as<float, kAligned>(widened, row, normed, unpack_both<T>(x));
        }
      }
      if (!norm_last) x = rotor(rotation, x);
      if (regroups) __syncthreads();
      if (live) output.write(stream, task.head + head, item.out, x);
    }
  }
}

}  // namespace rk::cuda
