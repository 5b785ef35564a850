// The gradient of a norm, as core/pass.h defines it. A thread keeps to the same channels of every row
// that it takes, and adds up their share of the weight's gradient in registers.
#pragma once

#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// What a row's two sums give.
struct Slope {
  float r;
  float k;

  RK_DEVICE Slope(float squares, float products, const Norm& norm, const Layout& layout)
      : r(Rms(squares, norm, layout).inverse), k(mean_of(((products + 0.0F) * r) * r, layout)) {}

  // Returns dx, and adds to `dw`.
  template <typename T>
  RK_DEVICE Chunk apply(const Values<T>& x, const Values<T>& g, const Values<T>& w,
                        const Chunk& upstream_sum, bool has_sum, Values<T>& dw) const {
    dw = dw + (g * (x * r));
    const Values<T> dx = ((g * w) - (x * k)) * r;
    return pack<T>(has_sum ? dx + unpack<T>(upstream_sum) : dx);
  }
};

template <int N>
RK_DEVICE void store_partials(float* row, const Spans& spans, const Two<Floats<N>>& dw) {
  store_as<float, false>(View{.data = row, .channel = 1}, 0, spans, dw);
}

// A block takes several heads at a time, and reverses their rotation first.
template <typename T, bool kAligned, Tables kTables>
__global__ void __launch_bounds__(kMaxHeadThreads, 2)
    head_backward_kernel(const __grid_constant__ BackwardPlan backward) {
  constexpr bool kDirect = kTables == Tables::kPlain;
  const Plan& plan = backward.plan;
  const Pass& pass = plan.pass;
  const int which = stream_of_block(plan);
  const Stream& stream = pass.streams[which];
  const Layout& layout = plan.layouts[which];
  const GradientLayout& gradient = backward.gradients[which];
  const View& upstream = gradient.upstream;
  const Norm& norm = stream.norm;

  const uint32_t block = blockIdx.x - layout.first_block;
  const auto [row, index] = layout.items.divide(threadIdx.x);
  const uint32_t slot = (block * layout.rows) + row;
  const bool seated = row < layout.rows && slot < gradient.slots;
  const Item item = item_at<T, kAligned>(pass.rotation, stream, layout, index);
  const Spans& spans = kDirect ? item.in : item.out;
  const Stage stage(layout, 2 * layout.rows);
  if (!kDirect && seated && index == 0) {
    stage.clear_padding(row);
    stage.clear_padding(layout.rows + row);
  }

  wait_for_previous_kernel();
  const int64_t weight_row = layout.groups.divide(slot).remainder * norm.weight.head;
  const Two<Values<T>> w =
      WeightsRead<T>(norm, weight_row, spans, kDirect || layout.vector_weight).values(norm);
  const bool has_sum = !kDirect && backward.upstream_sum;
  Two<Values<T>> dw = {};

#pragma unroll 1
  for (uint32_t first = 0; first < gradient.tasks; first += gradient.slots) {
    const Task task(plan, stream, layout, 0, first + slot, seated && first + slot < gradient.tasks);
    const RawToken raw = read_token(pass, task.b, task.s);
    int64_t x_row = task.offset(stream.in);
    int64_t g_row = task.offset(upstream);
    Two<Chunk> x_next = load_both<T, kAligned>(stream.in, x_row, spans, task.heads > 0);
    Two<Chunk> g_next = load_both<T, kAligned>(upstream, g_row, item.in, task.heads > 0);
    const Token token = locate<kDirect>(pass, task.b, task.s, raw);
    const TableRead<T, kTables> table_read(plan, token, item, plan.vector_table);
    if (index == 0 && task.head == 0 && task.heads > 0) report(plan, token, task.token);
    const Rotor<T, kTables> rotor(pass.rotation, token, item, table_read);

#pragma unroll 1
    for (int i = 0; i < layout.run; ++i) {
      const bool live = i < task.heads;
      const auto own_row = [&](const View& view) { return task.offset(view) + (i * view.head); };
      const Two<Chunk> sum = load_both<T, kAligned>(
          backward.upstream_sum, own_row(backward.upstream_sum), spans, has_sum && live);
      const Two<Values<T>> x = unpack_both<T>(x_next);
      const Two<Values<T>> g = unpack_both<T>(rotor(pass.rotation, g_next));
      x_row += stream.in.head;
      g_row += upstream.head;
      x_next = load_both<T, kAligned>(stream.in, x_row, spans, i + 1 < task.heads);
      g_next = load_both<T, kAligned>(upstream, g_row, item.in, i + 1 < task.heads);

      const Two<Values<T>> products = {(g[0] * w[0]) * x[0], (g[1] * w[1]) * x[1]};
      Floats<2> sums = {};
      if constexpr (kDirect) {
        sums = {direct_sum(squares(x)), direct_sum(products)};
      } else {
        if (live) stage.put<kAligned>(row, spans, squares(x));
        if (live) stage.put<kAligned>(layout.rows + row, spans, products);
        stage.sum();
        if (live) sums = {stage.total(row), stage.total(layout.rows + row)};
      }
      if (!live) continue;
      const Slope slope(sums[0], sums[1], norm, layout);
      store_both<T, kAligned>(stream.out, own_row(stream.out), spans,
                              {slope.apply<T>(x[0], g[0], w[0], sum[0], has_sum, dw[0]),
                               slope.apply<T>(x[1], g[1], w[1], sum[1], has_sum, dw[1])});
    }
  }

  if (gradient.partials == nullptr) return;
  if (gradient.per_head) {
    if (seated) store_partials(gradient.partials + (int64_t{slot} * stream.width), spans, dw);
    return;
  }
  if (row < layout.rows) stage.put<kAligned>(row, spans, dw);
  __syncthreads();
  for (int column = threadIdx.x; column < stream.width; column += blockDim.x) {
    float total = 0;
    for (int i = 0; i < layout.rows; ++i) total += stage.at(i, column);
    gradient.partials[(int64_t{block} * stream.width) + column] = total;
  }
}

// A block takes one row at a time, and reads it twice. Where the row has more items than the block
// has threads, the later ones add up the weight's gradient in the workspace.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    row_backward_kernel(const __grid_constant__ BackwardPlan backward) {
  const Plan& plan = backward.plan;
  const int which = stream_of_block(plan);
  const Stream& stream = plan.pass.streams[which];
  const Layout& layout = plan.layouts[which];
  const GradientLayout& gradient = backward.gradients[which];
  const Norm& norm = stream.norm;
  const uint32_t slot = blockIdx.x - layout.first_block;
  const int items = layout.run * layout.plain_items;
  const bool has_sum = static_cast<bool>(backward.upstream_sum);
  const View partials = {.data = gradient.partials + (int64_t{slot} * layout.count), .channel = 1};
  const auto spans_of = [&](int index) -> Spans {
    const auto chunk = [&](int i) { return clipped(i * kChunk<T>, kChunk<T>, stream.width); };
    return {chunk(index), chunk(index + layout.plain_items)};
  };

  wait_for_previous_kernel();
  Two<Values<T>> dw = {};
  int parity = 0;
#pragma unroll 1
  for (uint32_t index = slot; index < gradient.tasks; index += gradient.slots) {
    const Task task(plan, stream, layout, 0, index, true);
    const auto read = [&](const View& view, int head, Span span) {
      return load<T, kAligned>(view, task.offset(view) + (head * view.head), span);
    };
    const auto weights = [&](int head, Span span) {
      return WeightRead<T>(norm, (task.head + head) * norm.weight.head, span, layout.vector_weight);
    };

    // Two buffers in turn: a warp may start the next row while another still reads these sums.
    float* scratch = shared_floats() + ((parity ^= 1) * 2 * kPartials);
    const Floats<2> sums = row_sums<T, 2, kAligned>(layout, scratch, [&](int head, Span span) {
      const Chunk x_bits = read(stream.in, head, span);
      const Chunk g_bits = read(gradient.upstream, head, span);
      if (has_sum) {
        const View& sum = backward.upstream_sum;
        prefetch<T>(sum, task.offset(sum) + (head * sum.head), span);
      }
      const Values<T> w = weights(head, span).values(norm);
      const Values<T> x = unpack<T>(x_bits);
      return Two<Values<T>>{x * x, (unpack<T>(g_bits) * w) * x};
    });
    const Slope slope(sums[0], sums[1], norm, layout);

#pragma unroll 1
    for (int flat = threadIdx.x; flat < items; flat += blockDim.x) {
      const auto [head, item] = layout.items.divide(flat);
      const Spans spans = spans_of(item);
      const bool in_registers = flat == threadIdx.x;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const Span span = spans[c];
        const Chunk x = read(stream.in, head, span);
        const Chunk g = read(gradient.upstream, head, span);
        const Chunk sum = has_sum ? read(backward.upstream_sum, head, span) : Chunk{};
        const Values<T> w = weights(head, span).values(norm);
        const int64_t row = int64_t{head} * stream.width;
        const bool in_memory = !in_registers && gradient.partials != nullptr;
        Values<T> share = in_registers ? dw[c] : Values<T>{};
        if (in_memory && index != slot) {
          share = read_factors<T>(partials, row, span, kAligned).values(DType::kFloat32);
        }
        const Chunk dx = slope.apply<T>(unpack<T>(x), unpack<T>(g), w, sum, has_sum, share);
        store<sizeof(T), kAligned>(stream.out, task.offset(stream.out) + (head * stream.out.head),
                                   span, dx);
        if (in_registers) dw[c] = share;
        if (in_memory) store<4, kAligned>(partials, row, span, pack<float>(share));
      }
    }
  }

  if (gradient.partials != nullptr && threadIdx.x < items) {
    const auto [head, item] = layout.items.divide(threadIdx.x);
    store_as<float, kAligned>(partials, int64_t{head} * stream.width, spans_of(item), dw);
  }
}

}  // namespace rk::cuda
