// The pass for cuda/direct.h's plans. Every address is ready before the wait, every load is issued
// before the first use of any, and the longest chain, from position to table, comes first.
#pragma once

#include "cuda/direct.h"
#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

#ifndef RK_DIRECT_BLOCKS
#define RK_DIRECT_BLOCKS (std::is_void_v<Weight> || (kRun == 1 && sizeof(Table) == 2) ? 4 : 3)
#endif
namespace rk::cuda {

RK_DEVICE int32_t step_to(const Steps& steps, uint32_t b, uint32_t s, uint32_t head = 0) {
  return (b * steps.batch) + (s * steps.token) + (head * steps.head);
}

// The chunks of item_at()'s item. A plain item with only one has it twice.
RK_DEVICE Two<int> direct_chunks(const DirectStream& stream, int index) {
  const int pairs = stream.rotated_items;
  if (index < pairs) return {stream.leading_chunks + index, stream.leading_chunks + pairs + index};
  const auto plain = [&](int i) { return i < stream.leading_chunks ? i : i + (2 * pairs); };
  const int first = plain(index - pairs);
  const int second = plain(index - pairs + stream.plain_items);
  return {first, second < stream.chunks ? second : first};
}

// A thread takes one item of kRun heads. Weight is void if no stream has a norm.
template <typename T, typename Table, typename Weight, int kRun>
__global__ void __launch_bounds__(kMaxHeadThreads, RK_DIRECT_BLOCKS)
    direct_kernel(const __grid_constant__ DirectPlan plan) {
  release_next_kernel();
  constexpr bool kNorms = !std::is_void_v<Weight>;
  constexpr int kTableHalf = kChunk<T> / 2 * sizeof(Table);
  constexpr int kWeightChunk = kChunk<T> * sizeof(std::conditional_t<kNorms, Weight, T>);
  const DirectStream& stream =
      plan.streams[int{blockIdx.x >= plan.second_block} + int{blockIdx.x >= plan.third_block}];
  const auto [task, index] =
      stream.items.divide(((blockIdx.x - stream.first_block) * blockDim.x) + threadIdx.x);
  const auto [step, group] = stream.groups.divide(task);
  const uint32_t token = (blockIdx.y * plan.slab) + step;
  // All lanes of a head leave together, so the shuffles of those that stay are whole.
  if (step >= plan.slab || token >= plan.total) return;

  const auto [b, s] = plan.tokens.divide(token);
  const int head = group * kRun;
  const bool both_heads = kRun > 1 && head + 1 < stream.heads;
  const bool rotated = index < stream.rotated_items;
  const Two<int> chunks = direct_chunks(stream, index);
  const int gap = pinned((chunks[1] - chunks[0]) * kChunkBytes);
  const Settings settings = pinned(stream.settings);
  const bool to_cache = settings.has(Option::kToCache);
  const int out_size = settings.has(Option::kQuantise) ? kChunk<T> : kChunkBytes;

  TokenRead token_read(plan.lookup, plan.positions + step_to(plan.position_steps, b, s),
                       plan.slots + step_to(plan.slot_steps, b, s), b, s);
  const auto chunk_at = [](auto* base, int32_t offset, int size) {
    return base + (int64_t{offset} * size);
  };
  const char* in =
      pinned(chunk_at(stream.in, step_to(stream.in_steps, b, s, head) + chunks[0], kChunkBytes));
  const int in_step = pinned(both_heads ? stream.in_steps.head : 0);
  const int ahead =
      pinned(s + plan.ahead < plan.tokens.value ? step_to(stream.in_steps, 0, plan.ahead) : 0);
  const char* weight = kNorms ? pinned(chunk_at(stream.weight, chunks[0], kWeightChunk)) : nullptr;
  const int table = pinned(step_to(plan.table_steps, b, 0, index));
  const Steps out_steps = {pinned(stream.out_steps.batch), pinned(stream.out_steps.token),
                           pinned(stream.out_steps.head)};
  char* out = pinned(chunk_at(stream.out, (head * out_steps.head) + chunks[0], out_size));

  wait_with(settings, token_read.digest(plan.lookup), in, in_step, gap, ahead, weight, table,
            plan.cos, plan.table_gap, out, out_steps.batch, out_steps.token, out_steps.head);
  token_read.read(plan.lookup);
  Array<Two<Chunk>, kRun> x;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    load_piece<0, kChunkBytes>(x[i][0], chunk_at(in, i * in_step, kChunkBytes));
    load_piece<0, kChunkBytes>(x[i][1], chunk_at(in, i * in_step, kChunkBytes) + gap);
  }
  Two<Factors<kChunk<T>>> weights;
  if (kNorms && settings.has(Option::kNorm)) {
    weights[0].read_chunk(weight, kDType<Weight>);
    weights[1].read_chunk(weight + (kPartials / kChunk<T> * kWeightChunk), kDType<Weight>);
  }
  if (ahead != 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      prefetch_at(chunk_at(in, ahead + (i * in_step), kChunkBytes));
      prefetch_at(chunk_at(in, ahead + (i * in_step), kChunkBytes) + gap);
    }
  }
  const Place place = token_read.place(plan, b, s, token, (index | head) == 0);
  Two<Factors<kChunk<T>>> angles;
  if (rotated && place.action == Action::kRotate) {
    const int32_t low = table + step_to(plan.table_steps, 0, place.rows[0]);
    const int32_t high = low + plan.table_gap;
    angles[0].read_halves(
        {chunk_at(plan.cos, low, kTableHalf), chunk_at(plan.cos, high, kTableHalf)}, {true, true},
        kDType<Table>);
    angles[1].read_halves(
        {chunk_at(plan.sin, low, kTableHalf), chunk_at(plan.sin, high, kTableHalf)}, {true, true},
        kDType<Table>);
  }
  out = chunk_at(out,
                 to_cache ? step_to(out_steps, place.block, place.slot) : step_to(out_steps, b, s),
                 out_size);

  if (kNorms && settings.has(Option::kNorm)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      const Two<Values<T>> terms = values * values;
      const Two<Values<T>> y =
          normalised<T>(settings, values, Rms(fold(terms[0] + terms[1]), settings));
      const Two<Values<T>> w = {weights[0].values(kDType<Weight>),
                                weights[1].values(kDType<Weight>)};
      x[i] = pack_both<T>(y * with_offset(settings, w));
    }
  }
  if (!place.writes(settings)) return;
  if (rotated) {
    const Rotor<T, Tables::kPlain> rotor(settings, place.action, {angles[0].values(kDType<Table>)},
                                         {angles[1].values(kDType<Table>)});
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = rotor(settings, x[i]);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i > 0 && !both_heads) break;
    char* at = chunk_at(out, i * out_steps.head, out_size);
    if (settings.has(Option::kQuantise)) {
      const auto bytes = quantised<T>(x[i], stream.scale[(head + i) * stream.scale_step]);
      store_piece<0, kChunk<T>>(bytes[0], at);
      store_piece<0, kChunk<T>>(bytes[1], at + (gap / int{sizeof(T)}));
    } else {
      store_piece<0, kChunkBytes>(x[i][0], at);
      store_piece<0, kChunkBytes>(x[i][1], at + gap);
    }
  }
}

}  // namespace rk::cuda
