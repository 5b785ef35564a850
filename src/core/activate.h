// The activations on one value. They take only plain fp32 operations, with no fused multiply-add
// and no library call, so that every device gives the same bits.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/activation.h"
#include "core/projection.h"

namespace rk {

// The tanh form of GELU is z * sigmoid(z * (kTanhLinear + kTanhCubic * z^2)).
inline constexpr float kTanhLinear = 0x1.988454p+0F;  // 2 * sqrt(2 / pi)
inline constexpr float kTanhCubic = 0x1.2444f2p-4F;   // 0.044715 times that

// The normal distribution's tail beyond a is exp(-a^2 / 2) * t * P(t), where t = 1 / (1 + a / 4).
// These are P's coefficients, lowest power first. The fit's relative error is 4.4e-8 up to
// kTailLimit, which is as far as the tail is a normal number.
inline constexpr float kTailCoefficients[9] = {0x1.98d4bep-4F, 0x1.928d9cp-4F,  0x1.af881ap-4F,
                                               0x1.b90134p-6F, 0x1.b90556p-3F,  -0x1.cc6c2ap-3F,
                                               0x1.3fcb66p-2F, -0x1.489af0p-3F, 0x1.beac9ap-6F};
inline constexpr float kTailLimit = 12.7F;

// By recursion, since a GPU can read a constexpr array only at constant indices.
// NOLINTBEGIN(readability-redundant-parentheses): it sees some around a reference parameter
template <const auto& kCoefficients, size_t kPower = 0>
RK_HOST_DEVICE float horner(float x) {
  constexpr float kCoefficient = kCoefficients[kPower];
  if constexpr (kPower + 1 == std::extent_v<std::remove_reference_t<decltype(kCoefficients)>>) {
    return kCoefficient;
  } else {
    return (horner<kCoefficients, kPower + 1>(x) * x) + kCoefficient;
  }
}
// NOLINTEND(readability-redundant-parentheses)

// For t in [kLeastExponent, kExponentLimit).
RK_HOST_DEVICE float power_of_two(float t) {
  // Adding this rounds to an integer, and leaves that in the lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = t + kRounder;
  const float power = horner<kExp2Coefficients>(t - (shifted - kRounder));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(power) +
                              (std::bit_cast<uint32_t>(shifted) << 23));
}

// In the steps that core/activation.h lists. `reciprocal` must round correctly on [1, 2^126).
template <typename Reciprocal>
RK_HOST_DEVICE float sigmoid(float z, Reciprocal reciprocal) {
  const float exponent = z * kMinusLog2E;
  const float bounded = exponent > kLeastExponent ? exponent : kLeastExponent;
  const float quotient = reciprocal(1.0F + power_of_two(bounded));
  return exponent < kExponentLimit ? quotient : 0.0F;
}

// From the tail, since 1 + erf would cancel for a negative z.
RK_HOST_DEVICE float normal_cdf(float z) {
  const float a = z < 0 ? -z : z;
  const float t = 1.0F / (1.0F + (0.25F * a));
  const float density = power_of_two((a * a) * (0.5F * kMinusLog2E));
  const float tail = a < kTailLimit ? density * (t * horner<kTailCoefficients>(t)) : 0.0F;
  return z < 0 ? tail : 1.0F - tail;
}

RK_HOST_DEVICE float activate(Activation activation, float z) {
  if (activation == Activation::kGelu) return z * normal_cdf(z);
  const float logit =
      activation == Activation::kSilu ? z : z * (kTanhLinear + (kTanhCubic * (z * z)));
  return z * sigmoid(logit, [](float sum) { return 1.0F / sum; });
}

}  // namespace rk
