// A projection's steps, compiled for each instruction set.
//
// Every set sums a dot product in this order. The hidden axis is cut into segments of
// kProductSegment columns. Within one, partial j adds the products of columns j, j + 32, ... in
// order, from zero. Each segment's 32 partials are added to 32 totals, which are at last folded at
// distances 16, 8, 4, 2, 1. A product of 16-bit values is exact; one of fp32 values is rounded.
#pragma once

#include <cstdint>

#include "core/projection.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace rk::cpu {

inline constexpr int64_t kProductPartials = 32;
inline constexpr int64_t kProductSegment = 1024;

// The tokens in fp32 and in the instruction set's lane order, each padded with zeros.
struct Widened {
  float* data;
  int64_t stride;
};

// `h` is x or its norm.
RK_DECLARE_PER_ISA(void widen_tokens(const Projection& projection, const View& h,
                                     const Widened& widened))
// Rows are counted on through the linears.
RK_DECLARE_PER_ISA(void project_rows(const Projection& projection, const Widened& widened,
                                     Interval rows))

}  // namespace rk::cpu
