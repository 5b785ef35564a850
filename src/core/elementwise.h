// The work that is not a pass: predicates, a strided copy and Range. Each writes a dense output.
// It arrives valid and not empty.
#pragma once

#include <ropekit/ops.h>

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace rk {

// The elements of a tensor in row-major order, with every axis that can be merged merged.
struct Elements {
  const void* data = nullptr;
  int64_t count = 0;
  int32_t bytes = 0;  // of one element: 1, 2, 4 or 8
  int32_t rank = 0;   // at least 1
  int64_t sizes[RK_OP_MAX_RANK + 1];
  int64_t strides[RK_OP_MAX_RANK + 1];
};

// Every predicate of every float format is "the masked bits lie in [low, low + span]".
template <typename Bits>
struct BitTest {
  Bits mask = 0;
  Bits low = 0;
  Bits span = 0;

  RK_HOST_DEVICE bool operator()(Bits bits) const {
    return static_cast<Bits>((bits & mask) - low) <= span;
  }
  template <typename Narrow>
  BitTest<Narrow> narrowed() const {
    return {static_cast<Narrow>(mask), static_cast<Narrow>(low), static_cast<Narrow>(span)};
  }
};

// Element i is start + i * delta. Integers wrap, which leaves each true element exact.
struct Progression {
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  uint64_t integer_start = 0;
  uint64_t integer_delta = 0;
  double start = 0;
  double delta = 0;
  float single_start = 0;  // for the floats that compute in float32: all but float64
  float single_delta = 0;
};

// Calls body(Bits{}) with the unsigned type of that size.
template <typename Body>
void with_bits(int bytes, const Body& body) {
  switch (bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    default:
      return body(uint64_t{});
  }
}

}  // namespace rk
