// Kernels for rows that a block cannot hold in registers. A block takes one row: it reads the row
// for the sum, and again, from the cache, for the result.
#pragma once

#include "cuda/backward_kernel.cuh"
#include "cuda/norm_kernel.cuh"
#include "cuda/output.cuh"
#include "cuda/row_sum.cuh"

namespace rk::cuda {

// An item that has only a first chunk.
RK_DEVICE Spans alone(Span span) { return {span, Span{span.first, 0}}; }

// The pass for one operand that only normalises.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    long_norm_kernel(const __grid_constant__ Plan plan) {
  using Item = NormItem<T, kAligned>;
  const Operand& operand = plan.pass.operands[0];
  const Layout& layout = plan.layouts[0];
  const Settings& settings = layout.settings;
  const Task task(plan, layout, blockIdx.y * plan.slab, blockIdx.x, true);

  wait_for_previous_kernel();
  if (!task.live) return;
  const auto terms = [&](int head, Span span) {
    Item item(plan, task, head, alone(span));
    item.read(settings);
    const Values<T> z = item.values(plan, settings, task)[0];
    return Array<Values<T>, 1>{z * z};
  };
  const Rms rms = rms_of(row_sums<T, 1, kAligned>(layout, shared_floats(), terms)[0], settings);
#pragma unroll 1
  for (int flat = threadIdx.x; flat < layout.run * layout.plain_items; flat += blockDim.x) {
    const auto [head, index] = layout.items.divide(flat);
    Item item(plan, task, head, plain_spans<T>(layout, index, operand.width));
    item.read(settings);
    item.read_weights(settings);
    const Two<Values<T>> z = item.values(plan, settings, task);
    item.write_sum(plan, settings, task, z);
    item.write(plan, settings, task, z, rms);
  }
}

// Out of line, since the kernel below needs it in two places, and is not pressed for time.
template <typename T>
__device__ __noinline__ Rotor<T, Tables::kAny> long_rotor(const Plan& plan, Settings settings,
                                                          Task task, Place place, Item item,
                                                          bool halves) {
  const Rotation& rotation = plan.pass.rotation;
  TableRead<T, false, Tables::kAny> table(rotation, task, item, {rotation.cos.dtype, halves});
  table.read(plan, place, item);
  return table.rotor(rotation, settings, place.action, item);
}

// A span of a head after its rotation. The span is one element, with anything after it, or a chunk
// of channels that are all plain, all neighbours, or all in one half.
template <typename T>
RK_DEVICE Chunk load_rotated(const Plan& plan, const Operand& operand, const Settings& settings,
                             const Task& task, const Place& place, int head, Span span,
                             bool rotated) {
  const Rotation& rotation = plan.pass.rotation;
  const int channel = span.first - operand.offset;
  Item item = {.in = alone(span)};
  bool second = false;
  if (rotated && span.count > 0 && channel >= 0 && channel < 2 * rotation.pairs) {
    second = rotation.write_interleaved ? channel % 2 != 0 : channel >= rotation.pairs;
    const int pair = rotation.write_interleaved ? channel / 2 : channel % rotation.pairs;
    item = item_of_pairs<T, false>(rotation, operand.offset, pair, pair + (kChunk<T> / 2));
  }
  Two<Chunk> x = Cursor<T, false>(operand.in, task.offset(operand.in, head), item.in).load();
  if (!item.rotated) return x[0];
  x = long_rotor<T>(plan, settings, task, place, item, plan.vector_table && span.count > 1)(
      settings, x);
  if (!second) return x[0];
  return rotation.write_interleaved ? Chunk{sizeof(T) == 4 ? x[0][1] : x[0][0] >> 16} : x[1];
}

// The pass with a rotation or a cache. Operands with no norm ride along, a token to a block.
template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads)
    long_row_kernel(const __grid_constant__ Plan plan) {
  const Rotation& rotation = plan.pass.rotation;
  const View& widened = plan.pass.extras.widened;
  const int which = operand_of_block(plan);
  const Operand& operand = plan.pass.operands[which];
  const Layout& layout = plan.layouts[which];
  const Settings& settings = layout.settings;
  const Norm& norm = operand.norm;
  const Task task(plan, layout, blockIdx.y * plan.slab, blockIdx.x - layout.first_block, true);
  const bool norm_last = operand.rotate && norm.stage == NormStage::kAfterRotation;
  TokenRead<> token_read(plan, task);

  wait_for_previous_kernel();
  if (!task.live) return;
  token_read.read(plan.lookup);
  const Place place = token_read.place(plan, task, threadIdx.x == 0 && task.head == 0);
  const auto terms = [&](int head, Span span) {
    const Values<T> x =
        unpack<T>(load_rotated<T>(plan, operand, settings, task, place, head, span, norm_last));
    return Array<Values<T>, 1>{x * x};
  };
  const Rms rms =
      rms_of(norm ? row_sums<T, 1, false>(layout, shared_floats(), terms)[0] : 0, settings);

  // A thread keeps to one item of every `rows`-th head. Only a head that is wider than the block
  // takes the outer loop twice, and such a head never moves channels.
  const auto [seat, first_index] = layout.items.divide(threadIdx.x);
  const Format format = weight_format(norm, layout);
#pragma unroll 1
  for (uint32_t index = first_index; index < layout.items.value; index += blockDim.x) {
    const Item item = item_at<T, false>(rotation, operand, layout, index);
    const Spans normed = norm_last ? item.out : item.in;
    const Rotor<T, Tables::kAny> rotor =
        long_rotor<T>(plan, settings, task, place, item, plan.vector_table);
#pragma unroll 1
    for (int first = 0; first < layout.run; first += layout.rows) {
      const int head = first + seat;
      const bool live = seat < layout.rows && head < layout.run;
      Two<Chunk> x =
          Cursor<T, false>(operand.in, task.offset(operand.in, head), item.in).load(live);
      Output<T, false> output(operand, settings, task, item.out, head, 1);
      output.aim(settings, place);
      if (norm_last) x = rotor(settings, x);
      if (norm && live) {
        WeightsRead<T> weights(norm.weight, task.offset(norm.weight, head), normed, format);
        x = pack_both<T>(normalised<T>(settings, unpack_both<T>(x), x, {rms}) *
                         weights.read_values(settings));
        if (widened && output.wanted()) {
          store_as<float, T, false>(widened, task.offset(widened, head), normed, unpack_both<T>(x));
        }
      }
      if (!norm_last) x = rotor(settings, x);
      if (regroups(plan.pass, operand)) __syncthreads();
      if (live) output.write(operand, settings, x);
    }
  }
}

// The gradient of one operand. A block adds up its share of the weight's gradient in the workspace.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads)
    long_backward_kernel(const __grid_constant__ BackwardPlan backward) {
  const Plan& plan = backward.plan;
  const Operand& operand = plan.pass.operands[0];
  const Layout& layout = plan.layouts[0];
  const Settings& settings = layout.settings;
  const GradientLayout& gradient = backward.gradients[0];
  const Norm& norm = operand.norm;
  const Format format = weight_format(norm, layout);
  const View partials = {.data = gradient.partials, .channel = 1};

  wait_for_previous_kernel();
  int buffer = 0;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < gradient.tasks; index += gradient.slots) {
    const Task task(plan, layout, 0, index, true);
    const auto cursor = [&](const View& view, int head, const Spans& spans) {
      return Cursor<T, kAligned>(view, task.offset(view, head), spans);
    };
    // Gives x, g and w.
    const auto read = [&](int head, const Spans& spans) -> Array<Two<Values<T>>, 3> {
      const Two<Chunk> x = cursor(operand.in, head, spans).load();
      const Two<Chunk> g = cursor(gradient.upstream, head, spans).load();
      WeightsRead<T> w(norm.weight, task.offset(norm.weight, head), spans, format);
      return {unpack_both<T>(x), unpack_both<T>(g), w.read_values(settings)};
    };
    const auto terms = [&](int head, Span span) {
      const auto [x, g, w] = read(head, alone(span)).elements;
      return Two<Values<T>>{x[0] * x[0], (g[0] * w[0]) * x[0]};
    };
    buffer ^= 2 * kPartials;  // a warp may start the next row while another still reads these sums
    const Floats<2> sums = row_sums<T, 2, kAligned>(layout, shared_floats() + buffer, terms);
    const Slope slope(sums[0], sums[1], settings);

#pragma unroll 1
    for (int flat = threadIdx.x; flat < layout.run * layout.plain_items; flat += blockDim.x) {
      const auto [head, item] = layout.items.divide(flat);
      const Spans spans = plain_spans<T>(layout, item, operand.width);
      const int64_t row = (int64_t{blockIdx.x} * layout.count) + (head * operand.width);
      Two<Values<T>> dw = {};
      if (partials && index != blockIdx.x) {
        const Format floats = {DType::kFloat32, kAligned, kAligned};
        const auto earlier = [&](Span span) {
          const auto* at = reinterpret_cast<const char*>(gradient.partials + row + span.first);
          return read_factors<T>(at, 1, span.count, floats).values(floats.dtype);
        };
        dw = {earlier(spans[0]), earlier(spans[1])};
      }
      Two<Chunk> sum = {};
      if (backward.upstream_sum) sum = cursor(backward.upstream_sum, head, spans).load();
      const auto [x, g, w] = read(head, spans).elements;
      Two<Values<T>> dx = slope.apply(x, g, w, dw);
      if (backward.upstream_sum) dx = dx + unpack_both<T>(sum);
      cursor(operand.out, head, spans).store(pack_both<T>(dx));
      if (partials) store_as<float, T, kAligned>(partials, row, spans, dw);
    }
  }
}

}  // namespace rk::cuda
