// The constants of the gate's SiLU. Every back end computes it in these steps, each operation
// rounding to fp32, so that all give the same bits:
//
//   a     = z * kMinusLog2E
//   t     = max(a, kLeastExponent)
//   n     = t rounded to the nearest integer, ties to even
//   e     = horner(kExp2Coefficients, t - n) * 2^n               which is exp(-z)
//   sigma = a < kExponentLimit ? 1 / (1 + e) : 0
//   s     = z * sigma
//   ds    = sigma * (1 + z * (1 - sigma))
#pragma once

namespace rk {

inline constexpr float kMinusLog2E = -0x1.715476p+0F;

// Between these, 2^n and sigma are normal numbers.
inline constexpr float kLeastExponent = -126;
inline constexpr float kExponentLimit = 125;

// 2^f on [-0.5, 0.5], lowest power first. Among polynomials that give 1 at 0, this has the least
// relative error: 9.3e-8.
inline constexpr float kExp2Coefficients[6] = {1.0F,           0x1.62e42ap-1F, 0x1.ebf9c2p-3F,
                                               0x1.c6b6d8p-5F, 0x1.3ce8aep-7F, 0x1.5bda54p-10F};

}  // namespace rk
