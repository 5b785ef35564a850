// The gradient of a norm, as core/pass.h defines it. A thread keeps to the same channels of every
// row that it takes, and adds up their share of the weight's gradient in registers.
#pragma once

#include "cuda/cursor.cuh"
#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"
#include "cuda/table.cuh"

namespace rk::cuda {

// What a row's two sums give.
struct Slope {
  float r;
  float k;

  RK_DEVICE Slope(float squares, float products, const Settings& settings)
      : r(Rms(squares, settings).inverse), k(mean_of(((products + 0.0F) * r) * r, settings)) {}

  // Returns dx before its rounding, and adds to `dw`.
  template <int N>
  RK_DEVICE Two<Floats<N>> apply(const Two<Floats<N>>& x, const Two<Floats<N>>& g,
                                 const Two<Floats<N>>& w, Two<Floats<N>>& dw) const {
    dw = dw + (g * (x * r));
    return ((g * w) - (x * k)) * r;
  }
};

// Goes from a token's position to its rotation without a pause. `first_item` holds for one thread
// of each task.
template <typename T, bool kAligned, Tables kTables>
RK_DEVICE Rotor<T, kTables> rotor_for(const Plan& plan, const Settings& settings, const Task& task,
                                      const Item& item, bool first_item) {
  if constexpr (kTables == Tables::kNone) {
    return {};
  } else {
    const Format format = {plan.pass.rotation.cos.dtype,
                           kTables == Tables::kPlain || plan.vector_table};
    TokenRead token_read(plan, task);
    token_read.read(plan.lookup);
    TableRead<T, kAligned, kTables> table(plan.pass.rotation, task, item, format);
    const Place place =
        token_read.place(plan, task, first_item && task.head == 0 && task.heads > 0);
    table.read(plan, place, item);
    return table.rotor(plan.pass.rotation, settings, place, item);
  }
}

// A block takes several heads, or one wide row, at a time. It reverses their rotation first.
template <typename T, bool kAligned, Tables kTables, typename Sums>
__global__ void __launch_bounds__(kMaxRowThreads)
    backward_kernel(const __grid_constant__ BackwardPlan backward) {
  constexpr bool kDirect = kTables == Tables::kPlain;
  constexpr bool kRotates = kTables != Tables::kNone;
  constexpr bool kWide = std::is_same_v<Sums, SegmentSums<2>>;
  const Plan& plan = backward.plan;
  const Pass& pass = plan.pass;
  const int which = stream_of_block(plan);
  const Stream& stream = pass.streams[which];
  const Layout& layout = plan.layouts[which];
  const GradientLayout& gradient = backward.gradients[which];
  const View& upstream = gradient.upstream;
  const Norm& norm = stream.norm;
  const Settings settings = pinned(layout.settings);

  const uint32_t block = blockIdx.x - layout.first_block;
  const auto [row, index] = layout.row_threads.divide(threadIdx.x);
  const uint32_t slot = (block * layout.rows) + row;
  const bool seated = row < layout.rows && slot < gradient.slots;
  Item item;
  if constexpr (kRotates) {
    item = item_at<T, kAligned>(pass.rotation, stream, layout, index);
  } else {
    item.in = item.out =
        kWide ? segment_spans<T>(index, stream.width) : plain_spans<T>(layout, index, stream.width);
  }
  const Spans& spans = kDirect ? item.in : item.out;
  Sums sums(layout, row, index, spans);

  wait_for_previous_kernel();
  const int64_t weight_row = layout.groups.divide(slot).remainder * norm.weight.head;
  const Format format = {norm.weight.dtype, kDirect || layout.vector_weight};
  const Two<Values<T>> w =
      WeightsRead<T>(norm.weight, weight_row, spans, format).read_values(settings);
  const bool has_sum = !kRotates && backward.upstream_sum;
  Two<Values<T>> dw = {};

#pragma unroll 1
  for (uint32_t first = 0; first < gradient.tasks; first += gradient.slots) {
    const auto task_at = [&](uint32_t at) {
      return Task(plan, stream, layout, 0, at, seated && at < gradient.tasks);
    };
    const Task task = task_at(first + slot);
    const auto cursor = [&](const View& view, const Task& of, const Spans& at) {
      return Cursor<T, kAligned>(view, of.offset(view), at);
    };
    const bool any = task.heads > 0;
    Cursor<T, kAligned> x_in = cursor(stream.in, task, spans);
    Cursor<T, kAligned> g_in = cursor(upstream, task, item.in);
    Two<Chunk> x_next = x_in.load(any);
    Two<Chunk> g_next = g_in.load(any);
    Two<Chunk> sum = {};
    if (has_sum) sum = cursor(backward.upstream_sum, task, spans).load(any);
    if (const Task later = task_at(first + gradient.slots + slot); later.heads > 0) {
      cursor(stream.in, later, spans).prefetch();
      cursor(upstream, later, spans).prefetch();
      if (has_sum) cursor(backward.upstream_sum, later, spans).prefetch();
    }
    const Rotor<T, kTables> rotor =
        rotor_for<T, kAligned, kTables>(plan, settings, task, item, index == 0);
    Cursor<T, kAligned> out = cursor(stream.out, task, spans);

#pragma unroll 1
    for (int i = 0; i < (kRotates ? layout.run : 1); ++i) {
      const bool live = i < task.heads;
      const Two<Values<T>> x = unpack_both<T>(x_next);
      const Two<Values<T>> g = unpack_both<T>(rotor(settings, g_next));
      if (kRotates && i + 1 < task.heads) {
        x_in.advance(stream.in.head * task.head_step);
        g_in.advance(upstream.head * task.head_step);
        x_next = x_in.load();
        g_next = g_in.load();
      }
      sums.template put<kAligned>(0, x * x, live);
      sums.template put<kAligned>(1, (g * w) * x, live);
      sums.finish();
      if (!live) continue;
      Two<Values<T>> dx = Slope(sums.total(0), sums.total(1), settings).apply(x, g, w, dw);
      if (has_sum) dx = dx + unpack_both<T>(sum);
      out.store(pack_both<T>(dx));
      out.advance(stream.out.head * task.head_step);
    }
  }

  if (gradient.partials == nullptr) return;
  if (kWide || gradient.per_head) {
    const View partials = {.data = gradient.partials, .channel = 1};
    if (seated) store_as<float, T, kAligned>(partials, int64_t{slot} * stream.width, spans, dw);
    return;
  }
  const StagedSums<1> stage(layout, row, index, spans);
  stage.put<kAligned>(0, dw, row < layout.rows);
  __syncthreads();
  for (int column = threadIdx.x; column < stream.width; column += blockDim.x) {
    float total = 0;
    for (int i = 0; i < layout.rows; ++i)
      total += shared_floats()[(i * layout.pitch) + staged_at(column)];
    gradient.partials[(int64_t{block} * stream.width) + column] = total;
  }
}

}  // namespace rk::cuda
