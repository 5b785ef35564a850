// The arithmetic of a norm, once its sum is known.
#pragma once

#include "cuda/divide.h"
#include "cuda/factors.cuh"

namespace rk::cuda {

RK_DEVICE float mean_of(float sum, const Settings& settings) {
  if (settings.has(Option::kExactMean)) return sum * settings.mean_factor;
  return sum / settings.mean_factor;
}

struct Rms {
  float value;
  float inverse;

  RK_DEVICE Rms(float sum, const Settings& settings)
      : value(sqrtf(mean_of(sum, settings) + settings.eps)), inverse(1.0F / value) {}
};

template <int N>
RK_DEVICE Two<Floats<N>> with_offset(const Settings& settings, const Two<Floats<N>>& weights) {
  if (!settings.has(Option::kUnitOffset)) return weights;
  return Two<Floats<N>>{filled<N>(1), filled<N>(1)} + weights;
}

RK_DEVICE Format weight_format(const Norm& norm, const Layout& layout) {
  return {norm.weight.dtype, layout.vector_weight};
}

// The weights of an item: their address, and then the weights as loaded. A format that promises
// whole chunks promises a weight.
template <typename T>
class WeightsRead {
 public:
  WeightsRead() = default;
  RK_DEVICE WeightsRead(const View& weight, int64_t row, const Spans& spans, Format format)
      : format_(format),
        spans_(spans),
        stride_(format.halves ? 1 : weight.channel),
        first_(pinned(static_cast<const char*>(weight.data) +
                      ((row + (spans[0].first * stride_)) * format.size()))) {}

  RK_DEVICE uint32_t digest() const { return digest_of(first_); }

  RK_DEVICE void read(const Settings& settings) {
    if (!settings.has(Option::kWeighted)) return;
    const int64_t gap = (spans_[1].first - spans_[0].first) * stride_ * format_.size();
    factors_ = {read_factors<T>(first_, stride_, spans_[0].count, format_),
                read_factors<T>(first_ + gap, stride_, spans_[1].count, format_)};
  }

  // Ones where there is no weight.
  RK_DEVICE Two<Values<T>> values(const Settings& settings) const {
    const Values<T> ones = filled<kChunk<T>>(1);
    if (!format_.chunks && !settings.has(Option::kWeighted)) return {ones, ones};
    return with_offset(settings, Two<Values<T>>{factors_[0].values(format_.dtype),
                                                factors_[1].values(format_.dtype)});
  }

  // For where nothing is gained by waiting between the two.
  RK_DEVICE Two<Values<T>> read_values(const Settings& settings) {
    read(settings);
    return values(settings);
  }

 private:
  Format format_;
  Spans spans_;
  int64_t stride_;
  const char* first_;
  Two<Factors<kChunk<T>>> factors_;
};

// Out of line: in 16 bits it is rare. A zero dividend would make it slower still.
static __device__ __noinline__ float divide_slowly(float x, float divisor) {
  return x == 0 && divisor > 0 ? x : x / divisor;
}

RK_DEVICE bool is_safe_divisor(float divisor) {
  return divisor >= kSmallestDivisor && divisor <= kLargestDivisor;
}

// Whether divide_short() can take all of an item's values. None exceeds 2^15 times the rms, and no
// fp16 is too small. A bf16 zero is not either, but is too rare to be worth telling apart.
template <typename T>
RK_DEVICE bool are_safe_dividends(const Two<Chunk>& bits) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto magnitude = [&](int i) {
      return __habs2(bits_as<__nv_bfloat162>(bits[i / 4][i % 4]));
    };
    __nv_bfloat162 smallest = magnitude(0);
#pragma unroll
    for (int i = 1; i < 8; ++i) smallest = __hmin2(smallest, magnitude(i));
    return __hbge2(smallest, __float2bfloat162_rn(kSmallestDividend));
  }
  return sizeof(T) == 2;
}

template <typename T>
RK_DEVICE Two<Values<T>> divided(const Settings& settings, const Two<Values<T>>& x,
                                 const Two<Chunk>& bits, const Rms& rms) {
  if (settings.has(Option::kRoundSum) && are_safe_dividends<T>(bits) &&
      is_safe_divisor(rms.value)) {
    const auto divide = [&](float value) { return divide_short(value, rms.value, rms.inverse); };
    return {each(divide, x[0]), each(divide, x[1])};
  }
  const auto divide = [&](float value) {
    return sizeof(T) == 4 ? value / rms.value : divide_slowly(value, rms.value);
  };
  return {each(divide, x[0]), each(divide, x[1])};
}

// What is then multiplied by the weights. `bits` is x rounded to T.
template <typename T>
RK_DEVICE Two<Values<T>> normalised(const Settings& settings, Two<Values<T>> x,
                                    const Two<Chunk>& bits, const Rms& rms) {
  if (settings.has(Option::kDivide)) {
    x = divided<T>(settings, x, bits, rms);
  } else {
    x = x * rms.inverse;
  }
  if (sizeof(T) == 2 && settings.has(Option::kRoundBeforeWeight)) {
    x = {rounded<T>(x[0]), rounded<T>(x[1])};
  }
  return x;
}

}  // namespace rk::cuda
