// The pass for one stream that only normalises, with the extras that go with that.
#pragma once

#include "cuda/cursor.cuh"
#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// One item, from its addresses to its stores. `head` counts from the task's.
template <typename T, Form kForm>
class NormItem {
 public:
  static constexpr bool kAligned = kForm != Form::kRagged;

  NormItem() = default;
  RK_DEVICE NormItem(const Pass& pass, const Task& task, int head, const Spans& spans)
      : head_(head),
        spans_(spans),
        in_(cursor(pass.streams[0].in, task)),
        residual_(cursor(pass.extras.residual, task)) {
    if constexpr (kCommon) {
      out_ = cursor(pass.streams[0].out, task);
      sum_ = cursor(pass.extras.sum, task);
    }
  }

  RK_DEVICE const Spans& spans() const { return spans_; }

  RK_DEVICE void read(const Extras& extras) {
    in_bits_ = in_.load();
    residual_bits_ = residual_.load(static_cast<bool>(extras.residual));
  }

  RK_DEVICE void read_weights(const Plan& plan, const Task& task) {
    const Norm& norm = plan.pass.streams[0].norm;
    weights_ = {norm, kCommon ? 0 : task.offset(norm.weight, head_), spans_, format(plan)};
  }

  // What is normalised.
  RK_DEVICE Two<Values<T>> values(const Extras& extras, const Task& task) const {
    Two<Values<T>> z = unpack_both<T>(in_bits_);
    if (!extras.residual) return z;
    z = z + unpack_both<T>(residual_bits_);
    if (!kCommon && extras.bias) z = z + unpack_both<T>(cursor(extras.bias, task).load());
    return extras.round_sum ? unpack_both<T>(pack_both<T>(z)) : z;
  }

  RK_DEVICE void write_sum(const Extras& extras, const Task& task, const Two<Values<T>>& z) const {
    if (extras.sum) (kCommon ? sum_ : cursor(extras.sum, task)).store(pack_both<T>(z));
  }

  RK_DEVICE void write(const Plan& plan, const Task& task, const Two<Values<T>>& z,
                       const Rms& rms) const {
    const Stream& stream = plan.pass.streams[0];
    const Extras& extras = plan.pass.extras;
    const Two<Values<T>> y =
        normalised<T>(stream.norm, z, rms, weights_.values(stream.norm, format(plan)),
                      extras.round_sum || !extras.residual);
    if constexpr (kCommon) {
      out_.store(pack_both<T>(y));
    } else {
      if (extras.inverse_rms && head_ == 0 && spans_[0].first == 0 && spans_[0].count > 0) {
        static_cast<float*>(extras.inverse_rms.data)[task.offset(extras.inverse_rms)] = rms.inverse;
      }
      if (stream.out.dtype == DType::kFloat32) {
        write_as<float>(plan.pass, task, y);
      } else if (stream.out.dtype == DType::kBFloat16) {
        write_as<BFloat>(plan.pass, task, y);
      } else {
        write_as<Half>(plan.pass, task, y);
      }
    }
  }

 private:
  static constexpr bool kCommon = kForm == Form::kCommon;

  RK_DEVICE static Format format(const Plan& plan) {
    if (kCommon) return {kDType<T>, true, true};
    return weight_format(plan.pass.streams[0].norm, plan.layouts[0]);
  }

  RK_DEVICE Cursor<T, kAligned> cursor(const View& view, const Task& task) const {
    return {view, task.offset(view, head_), spans_};
  }

  template <typename Out>
  RK_DEVICE void write_as(const Pass& pass, const Task& task, const Two<Values<T>>& y) const {
    const View& out = pass.streams[0].out;
    const View& widened = pass.extras.widened;
    store_as<Out, T, kAligned>(out, task.offset(out, head_), spans_, y);
    if (!widened) return;
    const auto widen = [](const Values<T>& v) { return unpack<Out, kChunk<T>>(pack<Out>(v)); };
    store_as<float, T, kAligned>(widened, task.offset(widened, head_), spans_,
                                 {widen(y[0]), widen(y[1])});
  }

  int head_;
  Spans spans_;
  Cursor<T, kAligned> in_;
  Cursor<T, kAligned> residual_;
  Cursor<T, kAligned> out_;
  Cursor<T, kAligned> sum_;
  Two<Chunk> in_bits_;
  Two<Chunk> residual_bits_;
  WeightsRead<T> weights_;
};

// A block takes several rows, and a thread one item.
template <typename T, Form kForm>
__global__ void __launch_bounds__(kMaxHeadThreads, 4)
    narrow_norm_kernel(const __grid_constant__ Plan plan) {
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const Layout& layout = plan.layouts[0];
  const auto [row, index] = layout.items.divide(threadIdx.x);
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, (blockIdx.x * layout.rows) + row,
                  row < layout.rows);
  const bool live = task.heads > 0;
  StagedSums<1> sums(layout, row, live && index == 0);
  NormItem<T, kForm> item(pass, task, 0, plain_spans<T>(layout, index, live ? stream.width : 0));

  wait_for_previous_kernel();
  item.read(pass.extras);
  item.read_weights(plan, task);
  const Two<Values<T>> z = item.values(pass.extras, task);
  sums.put<item.kAligned>(0, item.spans(), z * z, live);
  item.write_sum(pass.extras, task, z);
  sums.finish();
  if (live) item.write(plan, task, z, Rms(sums.total(0), stream.norm, layout));
}

// A block takes one row, and a thread kItems items.
template <typename T, Form kForm, int kItems>
__global__ void __launch_bounds__(kMostThreads)
    wide_norm_kernel(const __grid_constant__ Plan plan) {
  const Pass& pass = plan.pass;
  const Stream& stream = pass.streams[0];
  const Layout& layout = plan.layouts[0];
  const Task task(plan, stream, layout, blockIdx.y * plan.slab, blockIdx.x, true);
  SegmentSums<1> sums(layout, 0, false);
  Array<NormItem<T, kForm>, kItems> items;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    items[i] = {pass, task, 0, segment_spans<T>((i * blockDim.x) + threadIdx.x, stream.width)};
  }

  wait_for_previous_kernel();
  if (task.heads == 0) return;
#pragma unroll
  for (int i = 0; i < kItems; ++i) items[i].read(pass.extras);
  if (kItems == 1) items[0].read_weights(plan, task);
  Array<Two<Values<T>>, kItems> z;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    z[i] = items[i].values(pass.extras, task);
    sums.put<true>(0, items[i].spans(), z[i] * z[i], true);
    items[i].write_sum(pass.extras, task, z[i]);
  }
  sums.finish();
  const Rms rms(sums.total(0), stream.norm, layout);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (kItems > 1) items[i].read_weights(plan, task);
    items[i].write(plan, task, z[i], rms);
  }
}

}  // namespace rk::cuda
