// The arithmetic of a norm, once its sum is known.
#pragma once

#include "cuda/divide.h"
#include "cuda/factors.cuh"

namespace rk::cuda {

RK_DEVICE float mean_of(float sum, const Settings& settings) {
  if (settings.has(Option::kExactMean)) return sum * settings.mean_factor;
  return sum / settings.mean_factor;
}

struct alignas(8) Rms {
  float value;
  float inverse;
};

RK_DEVICE Rms rms_of(float sum, const Settings& settings) {
  const float value = sqrtf(mean_of(sum, settings) + settings.eps);
  return {value, 1.0F / value};
}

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
// fp16 is too small. Zeros are safe too, but rare enough to be told apart in a second look.
template <typename T>
RK_DEVICE bool are_safe_dividends(const Two<Chunk>& bits) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto magnitude = [&](int i) {
      return __habs2(bits_as<__nv_bfloat162>(bits[i / 4][i % 4]));
    };
    __nv_bfloat162 smallest = magnitude(0);
#pragma unroll
    for (int i = 1; i < 8; ++i) smallest = __hmin2(smallest, magnitude(i));
    if (__hbge2(smallest, __float2bfloat162_rn(kSmallestDividend))) return true;
    const uint32_t least = bits_as<uint32_t>(float{kSmallestDividend}) >> 16;
    bool safe = true;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      safe &= ((bits[i / 8][i / 2 % 4] >> (i % 2 * 16)) & 0x7FFF) - 1 >= least - 1;
    return safe;
  }
  return sizeof(T) == 2;
}

// Applies function(value, rms), where each chunk has a piece of each of kRows rows.
template <int N, int kRows, typename Function>
RK_DEVICE Two<Floats<N>> by_rows(Two<Floats<N>> x, const Array<Rms, kRows>& rms,
                                 const Function& function) {
#pragma unroll
  for (int i = 0; i < 2 * N; ++i)
    x[i / N][i % N] = function(x[i / N][i % N], rms[i % N * kRows / N]);
  return x;
}

template <typename T, int kRows>
RK_DEVICE Two<Values<T>> divided(const Settings& settings, const Two<Values<T>>& x,
                                 const Two<Chunk>& bits, const Array<Rms, kRows>& rms) {
  bool safe = settings.has(Option::kRoundSum) && are_safe_dividends<T>(bits);
#pragma unroll
  for (int i = 0; i < kRows; ++i) safe = safe && is_safe_divisor(rms[i].value);
  if (safe) {
    return by_rows(x, rms,
                   [](float value, Rms by) { return divide_short(value, by.value, by.inverse); });
  }
  return by_rows(x, rms, [](float value, Rms by) {
    return sizeof(T) == 4 ? value / by.value : divide_slowly(value, by.value);
  });
}

// What is then multiplied by the weights. `bits` is x rounded to T.
template <typename T, int kRows = 1>
RK_DEVICE Two<Values<T>> normalised(const Settings& settings, Two<Values<T>> x,
                                    const Two<Chunk>& bits, const Array<Rms, kRows>& rms) {
  if (settings.has(Option::kDivide)) {
    x = divided<T>(settings, x, bits, rms);
  } else {
    x = by_rows(x, rms, [](float value, Rms by) { return value * by.inverse; });
  }
  if (sizeof(T) == 2 && settings.has(Option::kRoundBeforeWeight)) {
    x = {rounded<T>(x[0]), rounded<T>(x[1])};
  }
  return x;
}

}  // namespace rk::cuda
