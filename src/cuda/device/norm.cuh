// The arithmetic of a norm, before and after its sum.
#pragma once

#include "core/activate.h"
#include "cuda/device/divide.h"
#include "cuda/device/vec.cuh"

namespace rk::cuda {

RK_DEVICE float mean_of(float sum, const Settings& settings) {
  return settings.has(kInexactMean) ? sum / settings.mean_factor : sum * settings.mean_factor;
}

struct alignas(8) Rms {
  float value;
  float inverse;
};

RK_DEVICE Rms rms_of(float sum, const Settings& settings) {
  const float value = sqrtf(mean_of(sum, settings) + settings.eps);
  return {value, 1.0F / value};
}

// For a fragment whose vectors each hold a part of kRows rows: every element's own row's value.
template <typename T, int kRows, typename ValueOf>
RK_DEVICE FragmentValues<T> per_row(const ValueOf& value_of) {
  const Floats<kRows> rows = tabulate<kRows>(value_of);
  const Values<T> values =
      tabulate<kVecSize<T>>([&](int i) { return rows[i * kRows / kVecSize<T>]; });
  return {values, values};
}

template <typename Floats>
RK_DEVICE Floats with_unit_offset(const Settings& settings, const Floats& weights) {
  return settings.has(kUnitOffset) ? each([](float w) { return 1.0F + w; }, weights) : weights;
}

template <typename Floats>
RK_DEVICE Floats sigmoids(const Floats& gate) {
  // One Newton step rounds correctly: it is the GPU's own division, less its test of the range.
  const auto reciprocal = [](float x) {
    const float estimate = ptx::approximate_reciprocal(x);
    return fmaf(estimate, -fmaf(x, estimate, -1.0F), estimate);
  };
  return each([&](float z) { return sigmoid(z, reciprocal); }, gate);
}

// Options under which what is normalised has more bits than T.
inline constexpr Options kUnroundedInput = kUnroundedSum | kGateFirst;

// What is normalised. `side` is the residual or the gate. A residual's rounded sum replaces x.
template <typename T, typename LoadBias>
RK_DEVICE FragmentValues<T> norm_input(const Settings& settings, Fragment& x, const Fragment& side,
                                       const LoadBias& load_bias) {
  if (settings.has(kGateFirst)) {
    const FragmentValues<T> z = unpack<T>(side);
    return unpack<T>(x) * (z * sigmoids(z));
  }
  if (settings.has(kResidual)) {
    FragmentValues<T> sum = unpack<T>(x) + unpack<T>(side);
    if (settings.has(kBias)) sum = sum + unpack<T>(load_bias());
    x = pack<T>(sum);
    if (settings.has(kUnroundedSum)) return sum;
  }
  return unpack<T>(x);
}

// Out of line: in 16 bits it is rare. A zero dividend would make it slower still.
static __device__ __noinline__ float divide_slowly(float x, float divisor) {
  return x == 0 && divisor > 0 ? x : x / divisor;
}

RK_DEVICE bool is_safe_divisor(float divisor) {
  return divisor >= kSmallestDivisor && divisor <= kLargestDivisor;
}

// Whether divide_short() can take all of a fragment's values. None exceeds 2^15 times the rms, and
// no fp16 is too small. Zeros are safe too, but rare enough to be told apart in a second look.
template <typename T>
RK_DEVICE bool are_safe_dividends(const Fragment& bits) {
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

// What is then multiplied by the weights. `bits` is x in T, unless kUnroundedInput.
template <typename T, int kRows>
RK_DEVICE FragmentValues<T> normalised(const Settings& settings, FragmentValues<T> x,
                                       const Fragment& bits, const Array<Rms, kRows>& rms) {
  const FragmentValues<T> inverse = per_row<T, kRows>([&](int row) { return rms[row].inverse; });
  if (settings.has(kDivide)) {
    const FragmentValues<T> value = per_row<T, kRows>([&](int row) { return rms[row].value; });
    bool safe = !settings.has(kUnroundedInput) && are_safe_dividends<T>(bits);
#pragma unroll
    for (int row = 0; row < kRows; ++row) safe = safe && is_safe_divisor(rms[row].value);
    if (safe) {
      x = each([](float a, float b, float r) { return divide_short(a, b, r); }, x, value, inverse);
    } else {
      x = each([](float a, float b) { return sizeof(T) == 4 ? a / b : divide_slowly(a, b); }, x,
               value);
    }
  } else {
    x = x * inverse;
  }
  return sizeof(T) == 2 && settings.has(kRoundBeforeWeight) ? rounded<T>(x) : x;
}

// The norm's result `y` after a gate that follows it, if there is one.
template <typename T>
RK_DEVICE FragmentValues<T> gated(const Settings& settings, const FragmentValues<T>& y,
                                  const Fragment& gate) {
  if (!settings.has(kGateAfter)) return y;
  const FragmentValues<T> z = unpack<T>(gate);
  return rounded<T>(y) * (z * sigmoids(z));
}

}  // namespace rk::cuda
