// The pass for one operand that only normalises, with the extras that go with that.
#pragma once

#include "cuda/cursor.cuh"
#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// One item, from its addresses to its stores. `head` counts from the task's.
template <typename T, bool kAligned>
class NormItem {
 public:
  RK_DEVICE NormItem(const Plan& plan, const Task& task, int head, const Spans& spans)
      : head_(head),
        spans_(spans),
        in_(cursor(plan.pass.operands[0].in, task)),
        residual_(cursor(plan.pass.extras.residual, task)) {
    const Norm& norm = plan.pass.operands[0].norm;
    weights_ = {norm.weight, task.offset(norm.weight, head), spans,
                weight_format(norm, plan.layouts[0])};
  }

  RK_DEVICE uint32_t digest() const { return digest_of(in_, residual_, weights_); }

  RK_DEVICE void read(const Settings& settings) {
    in_bits_ = in_.load();
    residual_bits_ = residual_.load(settings.has(Option::kResidual));
  }

  RK_DEVICE void read_weights(const Settings& settings) { weights_.read(settings); }

  RK_DEVICE void look_ahead(const Plan& plan, const Settings& settings, const Task& task) const {
    if (!task.looks_ahead(plan)) return;
    in_.moved(plan.ahead * plan.pass.operands[0].in.token).prefetch();
    if (settings.has(Option::kResidual))
      residual_.moved(plan.ahead * plan.pass.extras.residual.token).prefetch();
  }

  // What is normalised.
  RK_DEVICE Two<Values<T>> values(const Plan& plan, const Settings& settings,
                                  const Task& task) const {
    Two<Values<T>> z = unpack_both<T>(in_bits_);
    if (!settings.has(Option::kResidual)) return z;
    z = z + unpack_both<T>(residual_bits_);
    if (settings.has(Option::kBias)) {
      z = z + unpack_both<T>(cursor(plan.pass.extras.bias, task).load());
    }
    return settings.has(Option::kRoundSum) ? unpack_both<T>(pack_both<T>(z)) : z;
  }

  RK_DEVICE void write_sum(const Plan& plan, const Settings& settings, const Task& task,
                           const Two<Values<T>>& z) const {
    if (!settings.has(Option::kSum)) return;
    cursor(plan.pass.extras.sum, task).store(pack_both<T>(z));
  }

  RK_DEVICE void write(const Plan& plan, const Settings& settings, const Task& task,
                       const Two<Values<T>>& z, const Rms& rms) const {
    const Two<Values<T>> scaled = normalised<T>(settings, z, pack_both<T>(z), {rms});
    const Two<Values<T>> y = scaled * weights_.values(settings);
    const View& inverse_rms = plan.pass.extras.inverse_rms;
    if (inverse_rms && head_ == 0 && spans_[0].first == 0) {
      static_cast<float*>(inverse_rms.data)[task.offset(inverse_rms)] = rms.inverse;
    }
    const DType dtype = plan.pass.operands[0].out.dtype;
    if (dtype == DType::kFloat32) {
      write_as<float>(plan.pass, task, y);
    } else if (dtype == DType::kBFloat16) {
      write_as<BFloat>(plan.pass, task, y);
    } else {
      write_as<Half>(plan.pass, task, y);
    }
  }

 private:
  RK_DEVICE Cursor<T, kAligned> cursor(const View& view, const Task& task) const {
    return {view, task.offset(view, head_), spans_};
  }

  template <typename Out>
  RK_DEVICE void write_as(const Pass& pass, const Task& task, const Two<Values<T>>& y) const {
    const View& out = pass.operands[0].out;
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
  Two<Chunk> in_bits_;
  Two<Chunk> residual_bits_;
  WeightsRead<T> weights_;
};

// For a thread that holds one item. An idle one has empty spans.
template <typename T, bool kAligned, typename Sums>
RK_DEVICE void normalise_item(const Plan& plan, const Task& task, const Spans& spans, Sums& sums) {
  const Settings settings = pinned(plan.layouts[0].settings);
  NormItem<T, kAligned> item(plan, task, 0, spans);

  wait_with(settings, item);
  item.read(settings);
  item.read_weights(settings);
  item.look_ahead(plan, settings, task);
  const Two<Values<T>> z = item.values(plan, settings, task);
  sums.template put<kAligned>(0, z * z, true);
  item.write_sum(plan, settings, task, z);
  sums.finish();
  if (spans[0].count > 0) item.write(plan, settings, task, z, rms_of(sums.total(0), settings));
}

// A block takes several rows.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxHeadThreads, 4)
    narrow_norm_kernel(const __grid_constant__ Plan plan) {
  const Operand& operand = plan.pass.operands[0];
  const Layout& layout = plan.layouts[0];
  const auto [row, index] = layout.items.divide(threadIdx.x);
  const Task task(plan, layout, blockIdx.y * plan.slab, (blockIdx.x * layout.rows) + row,
                  row < layout.rows);
  const Spans spans = plain_spans<T>(layout, index, task.live ? operand.width : 0);
  StagedSums<1> sums(layout, row, spans);
  normalise_item<T, kAligned>(plan, task, spans, sums);
}

// A block takes one row.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    wide_norm_kernel(const __grid_constant__ Plan plan) {
  const Operand& operand = plan.pass.operands[0];
  const Layout& layout = plan.layouts[0];
  const Task task(plan, layout, blockIdx.y * plan.slab, blockIdx.x, true);
  if (!task.live) return;
  const Spans spans = segment_spans<T>(threadIdx.x, operand.width);
  SegmentSums<1> sums(segments_of(layout), spans);
  normalise_item<T, kAligned>(plan, task, spans, sums);
}

}  // namespace rk::cuda
