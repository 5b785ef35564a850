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

template <int N>
RK_DEVICE Two<Floats<N>> squares(const Two<Floats<N>>& x) {
  return {x[0] * x[0], x[1] * x[1]};
}

// The weights of a chunk, as loaded.
template <typename T>
class WeightRead {
 public:
  WeightRead() = default;
  RK_DEVICE WeightRead(const Norm& norm, int64_t row, Span span, bool vector) {
    if (norm.weight) factors_ = read_factors<T>(norm.weight, row, span, vector);
  }

  // Ones where there is no weight.
  RK_DEVICE Values<T> values(const Norm& norm) const {
    if (!norm.weight) return filled<kChunk<T>>(1);
    const Values<T> weights = factors_.values(norm.weight.dtype);
    return norm.unit_offset ? filled<kChunk<T>>(1) + weights : weights;
  }

 private:
  Factors<kChunk<T>> factors_;
};

// Likewise for an item.
template <typename T>
struct WeightsRead {
  Two<WeightRead<T>> chunks;

  WeightsRead() = default;
  RK_DEVICE WeightsRead(const Norm& norm, int64_t row, const Spans& spans, bool vector)
      : chunks{WeightRead<T>(norm, row, spans[0], vector),
               WeightRead<T>(norm, row, spans[1], vector)} {}

  RK_DEVICE Two<Values<T>> values(const Norm& norm) const {
    return {chunks[0].values(norm), chunks[1].values(norm)};
  }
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
    x = {x[0] * rms.inverse, x[1] * rms.inverse};
  }
  if (sizeof(T) == 2 && norm.round_before_weight) x = {rounded<T>(x[0]), rounded<T>(x[1])};
  return {x[0] * weights[0], x[1] * weights[1]};
}

}  // namespace rk::cuda
