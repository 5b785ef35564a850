// The gradient of a norm, as core/pass.h defines it.
#pragma once

#include "cuda/device/norm.cuh"

namespace rk::cuda {

// What a row's two sums give: 1 / rms, and how much of x to take away.
struct RowSlope {
  float r;
  float k;
};

// Adding +0 makes a sum of -0s what it would be had it started from +0.
RK_DEVICE RowSlope slope_of(float inverse_rms, float products, const Settings& settings) {
  return {inverse_rms, mean_of(((products + 0.0F) * inverse_rms) * inverse_rms, settings)};
}

// One fragment. Without a gate, `z` and `sigma` are not read.
template <typename T>
class NormGrad {
  using V = FragmentValues<T>;

 public:
  struct Result {
    V dx;
    V dz;
  };

  NormGrad() = default;
  RK_DEVICE NormGrad(const Settings& settings, const Fragment& x, const Fragment& g,
                     const Fragment& z = {}, const V& sigma = {})
      : settings_(settings), x_(unpack<T>(x)), g_(unpack<T>(g)), z_(unpack<T>(z)), sigma_(sigma) {
    normed_ = x_;
    upstream_ = g_;
    if (settings.has(kGateFirst)) {
      normed_ = x_ * (z_ * sigma_);
    } else if (settings.has(kGateAfter)) {
      upstream_ = g_ * (z_ * sigma_);
    }
  }

  // The terms of the two sums.
  RK_DEVICE V squares() const { return normed_ * normed_; }
  RK_DEVICE V products(const V& w) const { return (upstream_ * w) * normed_; }

  // Also adds to `dw` the share of each of the fragment's rows that counts(row).
  template <int kRows, typename Counts>
  RK_DEVICE Result apply(const Array<RowSlope, kRows>& slopes, const V& w, V& dw,
                         const Counts& counts) const {
    const V r = per_row<T, kRows>([&](int row) { return slopes[row].r; });
    const V k = per_row<T, kRows>([&](int row) { return slopes[row].k; });
    const V unit = normed_ * r;
#pragma unroll
    for (int i = 0; i < kVecSize<T>; ++i) {
      if (!counts(i * kRows / kVecSize<T>)) continue;
      dw[0][i] = fmaf(upstream_[0][i], unit[0][i], dw[0][i]);
      dw[1][i] = fmaf(upstream_[1][i], unit[1][i], dw[1][i]);
    }
    const V d = ((upstream_ * w) - (normed_ * k)) * r;
    if (!settings_.has(kGate)) return {d};
    const V ds = each([](float z, float s) { return s * (1.0F + (z * (1.0F - s))); }, z_, sigma_);
    if (settings_.has(kGateFirst)) return {d * (z_ * sigma_), (d * x_) * ds};
    return {d, (g_ * (unit * w)) * ds};
  }

  RK_DEVICE Result apply(const RowSlope& slope, const V& w, V& dw) const {
    return apply(Array<RowSlope, 1>{slope}, w, dw, [](int) { return true; });
  }

 private:
  Settings settings_;
  V x_;
  V g_;
  V z_;
  V sigma_;
  V normed_;    // x after a gate that comes first
  V upstream_;  // g before a gate that comes last
};

// Leaves a block's share of a weight's gradient in the workspace. Each team of threads has summed
// `width` columns. store(row) writes this thread's part of its team's row of floats. `slot` numbers
// the teams of the launch, `team` and `teams` those of this block, and `block` the blocks.
template <typename Store>
RK_DEVICE void store_partials(const Partials& partials, int width, uint32_t slot, bool active,
                              int team, int teams, uint32_t block, const Store& store) {
  if (partials.data == nullptr) return;
  if (partials.per_team) {
    if (active) store(reinterpret_cast<char*>(partials.data + (int64_t{slot} * width)));
    return;
  }
  auto* rows = reinterpret_cast<float*>(ptx::smem());
  __syncthreads();
  if (team < teams) store(reinterpret_cast<char*>(rows + (team * width)));
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float total = 0;
    for (int i = 0; i < teams; ++i) total += rows[(i * width) + column];
    partials.data[(int64_t{block} * width) + column] = total;
  }
}

}  // namespace rk::cuda
