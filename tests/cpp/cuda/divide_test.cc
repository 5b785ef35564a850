// The two division shortcuts of the CUDA back end. The CPU's multiply, FMA and divide round as the
// GPU's do, so they can be proved here.
#include "cuda/device/divide.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <random>

#include "cuda/device/fast_divmod.h"

namespace rk::cuda {
namespace {

constexpr uint32_t kSignificands = 1U << 23;
constexpr uint32_t kShortSignificands = 1U << 10;

// Tries x over every `step`-th divisor in [lowest, 2 * lowest).
uint32_t wrong_quotients(float x, float lowest, uint32_t step) {
  uint32_t wrong = 0;
  for (uint32_t i = 0; i < kSignificands / step; ++i) {
    const auto divisor = std::bit_cast<float>(std::bit_cast<uint32_t>(lowest) + (i * step));
    wrong += divide_short(x, divisor, 1 / divisor) != x / divisor ? 1 : 0;
  }
  return wrong;
}

float short_significand(uint32_t index) {
  return 1 + (static_cast<float>(index) / kShortSignificands);
}

TEST(DivideShort, IsExactForEveryPairOfSignificands) {
  for (uint32_t i = 0; i < kShortSignificands; ++i) {
    ASSERT_EQ(wrong_quotients(short_significand(i), 1, 1), 0U) << short_significand(i);
  }
}

TEST(DivideShort, IsExactAtTheExtremeExponents) {
  for (const float dividend : {kSmallestDividend, -kSmallestDividend, kLargestDividend}) {
    for (const float divisor : {kSmallestDivisor, kLargestDivisor}) {
      for (uint32_t i = 0; i < kShortSignificands; ++i) {
        ASSERT_EQ(wrong_quotients(dividend * short_significand(i), divisor, 509), 0U)
            << dividend << " / " << divisor;
      }
    }
  }
}

TEST(DivideShort, KeepsTheSignOfZero) {
  for (const float zero : {0.0F, -0.0F}) {
    EXPECT_EQ(std::bit_cast<uint32_t>(divide_short(zero, 3, 1.0F / 3)),
              std::bit_cast<uint32_t>(zero));
  }
}

// What fp8 needs of the bf16 values below the bound.
TEST(DivideShort, KeepsTinyDividendsTinyAndTheirSign) {
  for (uint32_t bits = 0; bits < std::bit_cast<uint32_t>(kSmallestDividend); bits += 1U << 16) {
    const auto x = std::bit_cast<float>(bits);
    for (auto next = std::bit_cast<uint32_t>(kSmallestDivisor);
         next <= std::bit_cast<uint32_t>(kLargestDivisor); next += 3'000'017) {
      const auto divisor = std::bit_cast<float>(next);
      const float up = divide_short(x, divisor, 1 / divisor);
      const float down = divide_short(-x, divisor, 1 / divisor);
      ASSERT_TRUE(!std::signbit(up) && std::signbit(down) && up < 0x1p-19F && down > -0x1p-19F)
          << x << " / " << divisor;
    }
  }
}

TEST(FastDivmod, AgreesWithIntegerDivision) {
  std::mt19937 random(7);
  const auto any_size = [&] { return static_cast<uint32_t>(random() >> (1 + (random() % 31))); };
  for (int i = 0; i < 1000000; ++i) {
    const uint32_t value = std::max(any_size(), 1U);
    const uint32_t top = INT32_MAX / value * value;
    for (const uint32_t number :
         {any_size(), value - 1, value, top - 1, top, uint32_t{INT32_MAX}}) {
      const auto [quotient, remainder] = FastDivmod::of(value).divide(number);
      ASSERT_EQ(static_cast<uint32_t>(quotient), number / value) << number << " / " << value;
      ASSERT_EQ(static_cast<uint32_t>(remainder), number % value) << number << " % " << value;
    }
  }
}

}  // namespace
}  // namespace rk::cuda
