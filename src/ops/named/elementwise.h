// The one way from an operator to the elementwise kernels of either device.
#pragma once

#include "core/elementwise.h"
#include "ops/named/call.h"

namespace rk::ops {

// These fail unless `out` is contiguous, and do nothing if it is empty. It must be apart from the
// call's other tensors, except in fill(), which reads none.
void test_bits(const Tensor& in, BitTest<uint64_t> test, const Tensor& out, const Call& call);
void copy(const Tensor& in, const Tensor& out, const Call& call);
void fill(const Progression& progression, const Tensor& out, const Call& call);

// Reads one element, from either device. Fails if the device's stream is being captured.
void read_scalar(const Input& input, void* value, const Call& call);

}  // namespace rk::ops
