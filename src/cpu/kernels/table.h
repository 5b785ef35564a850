#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/runtime/isa.h"

namespace rk::cpu {

// Up to here the reduction of an angle to a quarter turn is exact enough.
inline constexpr double kMaxAngle = 0x1p27;

struct TableRows {
  const float* frequencies;
  int64_t pairs;
  float scale;
  DType dtype;
  void* halves[2];  // cos and sin
  int64_t row_strides[2];
};

RK_DECLARE_PER_ISA(void fill_rows(const TableRows& table, int64_t begin, int64_t end))

}  // namespace rk::cpu
