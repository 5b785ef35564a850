// The inner loops of the elementwise kernels.
#pragma once

#include <cstdint>

#include "core/elementwise.h"
#include "cpu/runtime/isa.h"

namespace rk::cpu {

// `count` elements of `bytes` each, `stride` elements apart.
struct Run {
  const void* data;
  int64_t count;
  int64_t stride;
  int bytes;
};

RK_DECLARE_PER_ISA(void test_run(const Run& run, const BitTest<uint64_t>& test, uint8_t* out))
// Writes elements [begin, end) of `out`.
RK_DECLARE_PER_ISA(void fill_part(const Progression& progression, int64_t begin, int64_t end,
                                  void* out))

}  // namespace rk::cpu
