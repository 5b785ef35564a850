// The gradient of a norm, as core/pass.h defines it. A thread keeps to the same channels of every
// row that it takes, and adds up their share of the weight's gradient in registers.
#pragma once

#include "cuda/backward_rows.cuh"
#include "cuda/kernels.h"

namespace rk::cuda {

// What a row's two sums give.
struct Slope {
  float r;
  float k;

  RK_DEVICE Slope(float squares, float products, const Settings& settings)
      : r(rms_of(squares, settings).inverse), k(mean_of(((products + 0.0F) * r) * r, settings)) {}

  // Returns dx before its rounding, and adds to `dw`.
  template <int N>
  RK_DEVICE Two<Floats<N>> apply(const Two<Floats<N>>& x, const Two<Floats<N>>& g,
                                 const Two<Floats<N>>& w, Two<Floats<N>>& dw) const {
    const auto add_product = [](float a, float b, float sum) { return fmaf(a, b, sum); };
    dw = {each(add_product, g[0], x[0] * r, dw[0]), each(add_product, g[1], x[1] * r, dw[1])};
    return ((g * w) - (x * k)) * r;
  }
};

// Adds up the rows of a block, and writes them as one row of partial weight gradients.
template <typename T, bool kAligned>
RK_DEVICE void store_block_total(const Layout& layout, int row, const Spans& spans,
                                 const Two<Values<T>>& dw, float* partials) {
  const StagedRows& staged = layout.stage.terms;
  StagedSums<1>(layout, row, spans).put<kAligned>(0, dw, row < layout.rows);
  __syncthreads();
  for (int column = threadIdx.x; column < staged.count; column += blockDim.x) {
    float total = 0;
    for (int i = 0; i < layout.rows; ++i) total += shared_floats()[(i * staged.pitch) + column];
    partials[column] = total;
  }
}

// A block takes several rows, or one wide row, at a time, and reverses their rotation first. While
// it does, it asks for the next ones. A thread has kItems items of a row, which only a wide one
// allows.
template <typename T, typename Rows, typename Sums, int kItems = 1>
__global__ void __launch_bounds__(kMaxRowThreads)
    backward_kernel(const __grid_constant__ BackwardPlan backward) {
  constexpr bool kAligned = Rows::kAligned;
  constexpr bool kWide = std::is_same_v<Sums, SegmentSums<2>>;
  constexpr bool kStaged = !kWide && !std::is_same_v<Sums, DirectSums<2>>;
  const int which = Rows::kRotates ? operand_of_block(backward.plan) : 0;
  const Layout& layout = backward.plan.layouts[which];
  const GradientLayout& gradient = backward.gradients[which];
  const int width = layout.width.value;

  const uint32_t block = blockIdx.x - layout.first_block;
  const auto [row, in_row] = kWide ? Divisor::Result{0, static_cast<int>(threadIdx.x)}
                                   : layout.row_threads.divide(threadIdx.x);
  const auto [heads_before, index] =
      Rows::kRotates ? layout.items.divide(in_row) : Divisor::Result{0, in_row};
  const uint32_t slot = (block * layout.rows) + row;
  const Seat seat = {which, slot, heads_before, index, row < layout.rows && slot < gradient.slots};
  Rows rows(backward, seat);
  Sums sums(layout, row, moved(rows.spans(), heads_before * width, 0));
  if constexpr (kStaged) sums.keep();
  const bool has_sum = !Rows::kRotates && backward.upstream_sum;
  const auto further = [](int i) { return static_cast<int>(i * blockDim.x * 2 * kChunk<T>); };

  wait_for_previous_kernel();
  rows.start();
  // Several items leave no registers for their weights, which are read whenever they are needed.
  Two<Values<T>> w;
  if (kItems == 1) w = rows.weights();
  Array<Two<Values<T>>, kItems> dw = {};

  Array<Two<Chunk>, kItems> x;
  Array<Two<Chunk>, kItems> g;
  const auto load = [&](int i) {
    x[i] = rows.x(further(i));
    g[i] = rows.g(further(i));
  };
  // An item is loaded as soon as the one before has left its registers.
#pragma unroll
  for (int i = 0; i < kItems; ++i) load(i);

#pragma unroll 1
  for (uint32_t first = 0; first < gradient.tasks; first += gradient.slots) {
    const bool live = rows.live();
    rows.advance();
    Two<Chunk> sum;
    if (kItems == 1 && has_sum) sum = rows.sum(0);
    rows.prefetch(0);
    if constexpr (Rows::kRotates) g[0] = rows.rotated(g[0]);

#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (kItems > 1) w = rows.weights(further(i));
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      sums.template put<kAligned>(0, values * values, live, further(i));
      sums.template put<kAligned>(1, (unpack_both<T>(g[i]) * w) * values, live, further(i));
    }
    rows.read_table();
#pragma unroll
    for (int i = 1; i < kItems; ++i) rows.prefetch(further(i));
    sums.finish();
    if (!live) continue;

    const Slope slope(sums.total(0), sums.total(1), layout.settings);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (kItems > 1) {
        if (has_sum) sum = rows.sum(further(i));
        w = rows.weights(further(i));
      }
      if (kItems > 1 || kStaged) {
        // Unpacking again takes fewer registers than keeping the floats.
        if (kItems > 1) x[i] = pinned(x[i]);
        g[i] = pinned(g[i]);
      }
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      const Two<Values<T>> upstream = unpack_both<T>(g[i]);
      if (kItems == 1) load(i);
      Two<Values<T>> dx = slope.apply(values, upstream, w, dw[i]);
      if (has_sum) dx = dx + unpack_both<T>(sum);
      rows.store(further(i), pack_both<T>(dx));
      if (kItems > 1) load(i);
    }
  }

  if (gradient.partials == nullptr) return;
  if (!kWide && !gradient.per_head) {
    return store_block_total<T, kAligned>(layout, row, rows.spans(), dw[0],
                                          gradient.partials + (int64_t{block} * width));
  }
  const View partials = {.data = gradient.partials, .channel = 1};
  const int64_t own_row = (int64_t{slot} * layout.count) + (heads_before * width);
#pragma unroll
  for (int i = 0; i < kItems && seat.taken; ++i) {
    store_as<float, T, kAligned>(partials, own_row, moved(rows.spans(), further(i), further(i)),
                                 dw[i]);
  }
}

}  // namespace rk::cuda
