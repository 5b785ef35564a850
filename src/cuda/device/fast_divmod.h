// Division of numbers below 2^31 by a divisor that the host knows, with one multiplication.
#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"

namespace rk::cuda {

struct FastDivmod {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  struct Result {
    int quotient;
    int remainder;
  };

  static FastDivmod of(int64_t divisor) {
    const auto value = static_cast<uint32_t>(divisor);
    const auto shift = static_cast<uint32_t>(std::bit_width(value - 1));
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, excess == 0 ? 1 : static_cast<uint32_t>((excess << 32) / value) + 1, shift};
  }

  RK_HOST_DEVICE Result divide(uint32_t number) const {
    const auto high = static_cast<uint32_t>((uint64_t{number} * multiplier) >> 32);
    const uint32_t quotient = (high + number) >> shift;
    return {static_cast<int>(quotient), static_cast<int>(number - (quotient * value))};
  }
};

}  // namespace rk::cuda
