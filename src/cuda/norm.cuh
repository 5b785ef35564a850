// The arithmetic of a norm, once its sum is known.
#pragma once

#include "cuda/divide.h"
#include "cuda/factors.cuh"

namespace rk::cuda {

RK_DEVICE float mean_of(float sum, const Layout& layout) {
  if (layout.inverse_count != 0) return sum * layout.inverse_count;
  return sum / static_cast<float>(layout.count);
}

struct Rms {
  float value;
  float inverse;

  RK_DEVICE Rms(float sum, const Norm& norm, const Layout& layout)
      : value(sqrtf(mean_of(sum, layout) + norm.eps)), inverse(1.0F / value) {}
};

RK_DEVICE Format weight_format(const Norm& norm, const Layout& layout) {
  return {norm.weight.dtype, layout.vector_weight};
}

// The weights of an item, as loaded. A format that promises whole chunks promises a weight.
template <typename T>
class WeightsRead {
 public:
  WeightsRead() = default;
  RK_DEVICE WeightsRead(const Norm& norm, int64_t row, const Spans& spans, Format format) {
    if (!format.chunks && !norm.weight) return;
    factors_ = {read_factors<T>(norm.weight, row, spans[0], format),
                read_factors<T>(norm.weight, row, spans[1], format)};
  }

  // Ones where there is no weight.
  RK_DEVICE Two<Values<T>> values(const Norm& norm, Format format) const {
    const Values<T> ones = filled<kChunk<T>>(1);
    if (!format.chunks && !norm.weight) return {ones, ones};
    const Two<Values<T>> w = {factors_[0].values(format.dtype), factors_[1].values(format.dtype)};
    if (norm.unit_offset) return {ones + w[0], ones + w[1]};
    return w;
  }

 private:
  Two<Factors<kChunk<T>>> factors_;
};

// Out of line: it is rare in 16 bits, and long.
template <int N>
__device__ __noinline__ Floats<N> divide_slowly(Floats<N> x, float divisor) {
  return each([=](float value) { return value / divisor; }, x);
}

// `is_short` says that the values are those of a 16-bit type. None exceeds 2^15 times the rms.
template <int N>
RK_DEVICE Floats<N> divided(const Floats<N>& x, const Rms& rms, bool is_short) {
  float smallest = fabsf(x[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) smallest = fminf(smallest, fabsf(x[i]));
  if (is_short && smallest >= kSmallestDividend && rms.value >= kSmallestDivisor &&
      rms.value <= kLargestDivisor) {
    return each([&](float value) { return divide_short(value, rms.value, rms.inverse); }, x);
  }
  return divide_slowly(x, rms.value);
}

// The result before its last rounding. `exact` says that x holds values of T.
template <typename T>
RK_DEVICE Two<Values<T>> normalised(const Norm& norm, Two<Values<T>> x, const Rms& rms,
                                    const Two<Values<T>>& weights, bool exact = true) {
  if (norm.divide) {
    const bool is_short = exact && sizeof(T) == 2;
    x = {divided(x[0], rms, is_short), divided(x[1], rms, is_short)};
  } else {
    x = x * rms.inverse;
  }
  if (sizeof(T) == 2 && norm.round_before_weight) x = {rounded<T>(x[0]), rounded<T>(x[1])};
  return x * weights;
}

}  // namespace rk::cuda
