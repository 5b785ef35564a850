// Sums of rows, in the order that core/pass.h fixes, by shuffles. smem_reduce.cuh and row_map.cuh
// have the other ways, which all share this interface:
//
//   put(n, f, terms)    fragment f's terms of sum n. Sum 0 is of squares; a gradient has a second
//   finish()            the whole block calls, after every put()
//   rms(h), second(h)   of the thread's h-th row
#pragma once

#include "cuda/device/head_map.cuh"
#include "cuda/device/norm.cuh"

namespace rk::cuda {

RK_DEVICE float from_lane(float value, int lanes) { return __shfl_xor_sync(~0U, value, lanes); }

// Of two lanes `lanes` apart, the lower gets the sum of their `low`s and the upper of their
// `high`s: two additions for one shuffle.
RK_DEVICE float transpose_add(float low, float high, int lanes) {
  const bool upper = (threadIdx.x & lanes) != 0;
  return (upper ? high : low) + from_lane(upper ? low : high, lanes);
}

// The last step of every sum. Lane t of each 64 / N holds partials Nt to Nt + N - 1, and all get
// the total. The whole warp calls.
template <int N>
RK_DEVICE float fold(const Floats<N>& partials) {
  constexpr int kSixteen = 16 / N;  // the lanes between partials 16 apart
  constexpr int kEight = 8 / N;
  const auto of_two = [&](int i) { return transpose_add(partials[i], partials[i + 1], kSixteen); };
  float sum = of_two(0);
  if constexpr (N == 2) {
    sum += from_lane(sum, kEight);
    sum += from_lane(sum, 2);
  } else {
    sum = transpose_add(sum, of_two(2), kEight);
    if constexpr (N == 8) sum += transpose_add(of_two(4), of_two(6), kEight);
    if constexpr (N == 4) sum += from_lane(sum, 1);
  }
  sum += from_lane(sum, N == 2 ? 1 : kEight);  // distance 2
  sum += from_lane(sum, kSixteen);             // distance 1
  return sum + from_lane(sum, 2 * kSixteen);
}

// The sum of a segment whose t-th lane holds the t-th Vec of each half.
template <int N>
RK_DEVICE float fold_segment(const Two<Floats<N>>& terms) {
  return fold(terms[0] + terms[1]);
}

// For heads of one segment: the lanes that have the terms are the ones that fold them.
template <typename C, int kSums>
class ShuffleReduce {
 public:
  RK_DEVICE ShuffleReduce(const QkvParams&, const HeadMap<C>&, const Settings& settings)
      : settings_(settings) {}

  RK_DEVICE void prepare_loop() {}
  RK_DEVICE void put(int n, int f, const FragmentValues<typename C::T>& terms) {
    totals_[n][f] = fold_segment(terms);
  }
  RK_DEVICE void finish() {}
  RK_DEVICE Rms rms(int h) const { return rms_of(totals_[0][h], settings_); }
  RK_DEVICE float second(int h) const { return totals_[1][h]; }

  // Orders the loads of a head's threads before their stores.
  RK_DEVICE static void sync_head() { __syncwarp(); }

 private:
  Settings settings_;
  Array<Floats<C::kFragments>, kSums> totals_;
};

}  // namespace rk::cuda
