// The last step of a sum in the order that core/pass.h fixes: 64 partials, held by neighbouring
// lanes, become one total.
#pragma once

#include "cuda/chunk.cuh"

namespace rk::cuda {

using Partials = Floats<kPartials / kSumLanes>;

RK_DEVICE float from_lane(float value, int lanes) { return __shfl_xor_sync(~0U, value, lanes); }

// Of two lanes `lanes` apart, the lower gets the sum of their `low`s and the upper of their
// `high`s.
RK_DEVICE float trade(float low, float high, int lanes) {
  const bool upper = (threadIdx.x & lanes) != 0;
  return (upper ? high : low) + from_lane(upper ? low : high, lanes);
}

// Lane t of each 64 / N holds partials Nt to Nt + N - 1, and all get the total. The whole warp
// calls. At distances 16 and 8 the two lanes each take half of the additions, which saves shuffles.
template <int N>
RK_DEVICE float fold(const Floats<N>& partials) {
  constexpr int kSixteen = 16 / N;  // the lanes between partials 16 apart
  constexpr int kEight = 8 / N;
  const auto of_two = [&](int i) { return trade(partials[i], partials[i + 1], kSixteen); };
  float sum = of_two(0);
  if constexpr (N == 2) {
    sum += from_lane(sum, kEight);
    sum += from_lane(sum, 2);
  } else {
    sum = trade(sum, of_two(2), kEight);
    if constexpr (N == 8) sum += trade(of_two(4), of_two(6), kEight);
    if constexpr (N == 4) sum += from_lane(sum, 1);
  }
  sum += from_lane(sum, N == 2 ? 1 : kEight);  // distance 2
  sum += from_lane(sum, kSixteen);             // distance 1
  return sum + from_lane(sum, 2 * kSixteen);
}

RK_DEVICE Partials joined(const float4 low, const float4 high) {
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// The sum of `count` floats in shared memory, which are padded with zeros to a multiple of 8.
RK_DEVICE float fold_shared(const float* terms, int count) {
  Partials partials = {};
#pragma unroll 1
  for (int first = threadIdx.x % kSumLanes * 8; first < count; first += kPartials) {
    const auto* quads = reinterpret_cast<const float4*>(terms + first);
    partials = partials + joined(quads[0], quads[1]);
  }
  return fold(partials);
}

}  // namespace rk::cuda
