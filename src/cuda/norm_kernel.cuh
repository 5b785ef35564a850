// The pass for one stream that only normalises, with the extras that go with that.
#pragma once

#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// One chunk of the input, and of the residual, as loaded.
template <typename T, bool kAligned>
class Addends {
 public:
  Addends() = default;
  RK_DEVICE Addends(const Pass& pass, const Task& task, int head, Span span) {
    const auto read = [&](const View& view) {
      return load<T, kAligned>(view, task.offset(view) + (head * view.head), span);
    };
    in_ = read(pass.streams[0].in);
    if (pass.extras.residual) residual_ = read(pass.extras.residual);
    if (pass.extras.bias) bias_ = read(pass.extras.bias);
  }

  // What is normalised.
  RK_DEVICE Values<T> values(const Extras& extras) const {
    Values<T> z = unpack<T>(in_);
    if (!extras.residual) return z;
    z = z + unpack<T>(residual_);
    if (extras.bias) z = z + unpack<T>(bias_);
    return extras.round_sum ? rounded<T>(z) : z;
  }

 private:
  Chunk in_ = {};
  Chunk residual_ = {};
  Chunk bias_ = {};
};

// Everything that one item reads, and what it then writes. `head` counts from the task's.
template <typename T, bool kAligned>
class NormItem {
 public:
  RK_DEVICE NormItem(const Plan& plan, const Task& task, int head, int index, bool live)
      : head_(head) {
    const Stream& stream = plan.pass.streams[0];
    const Layout& layout = plan.layouts[0];
    if (!live) return;
    const auto chunk = [&](int i) { return clipped(i * kChunk<T>, kChunk<T>, stream.width); };
    spans_ = {chunk(index), chunk(index + layout.plain_items)};
    addends_[0] = {plan.pass, task, head, spans_[0]};
    addends_[1] = {plan.pass, task, head, spans_[1]};
    weights_ = {stream.norm, row(task, stream.norm.weight), spans_, layout.vector_weight};
  }

  RK_DEVICE const Spans& spans() const { return spans_; }

  RK_DEVICE Two<Values<T>> values(const Extras& extras) const {
    return {addends_[0].values(extras), addends_[1].values(extras)};
  }

  RK_DEVICE void write(const Pass& pass, const Task& task, const Two<Values<T>>& z,
                       const Rms& rms) const {
    const Stream& stream = pass.streams[0];
    const Extras& extras = pass.extras;
    if (extras.sum) store_as<T, kAligned>(extras.sum, row(task, extras.sum), spans_, z);
    if (extras.inverse_rms && head_ == 0 && spans_[0].first == 0) {
      static_cast<float*>(extras.inverse_rms.data)[task.offset(extras.inverse_rms)] = rms.inverse;
    }
    const Two<Values<T>> y = normalised<T>(stream.norm, z, rms, weights_.values(stream.norm),
                                           extras.round_sum || !extras.residual);
    if (stream.out.dtype == DType::kFloat32) {
      write_as<float>(pass, task, y);
    } else if (stream.out.dtype == DType::kBFloat16) {
      write_as<BFloat>(pass, task, y);
    } else {
      write_as<Half>(pass, task, y);
    }
  }

 private:
  RK_DEVICE int64_t row(const Task& task, const View& view) const {
    return task.offset(view) + (head_ * view.head);
  }

  template <typename Out>
  RK_DEVICE void write_as(const Pass& pass, const Task& task, const Two<Values<T>>& y) const {
    const View& out = pass.streams[0].out;
    const View& widened = pass.extras.widened;
    store_as<Out, kAligned>(out, row(task, out), spans_, y);
    if (!widened) return;
    const auto widen = [](const Values<T>& v) { return unpack<Out, kChunk<T>>(pack<Out>(v)); };
    store_as<float, kAligned>(widened, row(task, widened), spans_,
                              Two<Values<T>>{widen(y[0]), widen(y[1])});
  }

  int head_;
  Spans spans_;
  Two<Addends<T, kAligned>> addends_;
  WeightsRead<T> weights_;
};

// A block takes several rows, and a thread one item.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxHeadThreads, 4)
    narrow_norm_kernel(const __grid_constant__ Plan plan) {
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const Layout& layout = plan.layouts[0];
  const auto [row, index] = layout.items.divide(threadIdx.x);
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, (blockIdx.x * layout.rows) + row,
                  row < layout.rows);
  const bool live = task.heads > 0;
  const Stage stage(layout, layout.rows);
  if (live && index == 0) stage.clear_padding(row);

  wait_for_previous_kernel();
  const NormItem<T, kAligned> item(plan, task, 0, index, live);
  const Two<Values<T>> z = item.values(pass.extras);
  stage.put<kAligned>(row, item.spans(), squares(z));
  stage.sum();
  if (live) item.write(pass, task, z, Rms(stage.total(row), stream.norm, layout));
}

// A block takes one row. It reads the row for the sum, and again, from the cache, for the result.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    wide_norm_kernel(const __grid_constant__ Plan plan) {
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const Layout& layout = plan.layouts[0];
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, blockIdx.x, true);
  const int items = task.heads * layout.plain_items;

  wait_for_previous_kernel();
  if (task.heads == 0) return;
  const auto read = [&](int flat) {
    const auto [head, index] = layout.items.divide(flat);
    return NormItem<T, kAligned>(plan, task, head, index, flat < items);
  };
  NormItem<T, kAligned> item = read(threadIdx.x);
  const Floats<1> sum = row_sums<T, 1, kAligned>(layout, shared_floats(), [&](int head, Span span) {
    const Values<T> z = Addends<T, kAligned>(pass, task, head, span).values(pass.extras);
    return Array<Values<T>, 1>{z * z};
  });
  const Rms rms(sum[0], stream.norm, layout);
#pragma unroll 1
  for (int flat = threadIdx.x; flat < items;) {
    item.write(pass, task, item.values(pass.extras), rms);
    flat += blockDim.x;
    if (flat < items) item = read(flat);
  }
}

}  // namespace rk::cuda
