// The one way from an operator to the elementwise kernels of either device.
#pragma once

#include <cstddef>

#include "core/elementwise.h"
#include "ops/call.h"
#include "ops/strided.h"

namespace rk::ops {

// Fails unless `out` is contiguous.
void* dense_data(const Tensor& out);

// These fail unless `out` is dense and apart from `in`, and do nothing if it is empty.
void test_bits(const Tensor& in, BitTest<uint64_t> test, const Tensor& out, const Call& call);
void copy(const Tensor& in, const Tensor& out, const Call& call);
void fill(const Progression& progression, const Tensor& out, const Call& call);

// Reads one element, from either device. Fails if the device's stream is being captured.
void read_scalar(const Input& input, void* value, const Call& call);

// A dense copy on the call's device, for a layout that a pass cannot describe.
class DenseCopy {
 public:
  // Points `layout` at the copy.
  DenseCopy(Strided& layout, const Call& call);
  DenseCopy(const DenseCopy&) = delete;
  DenseCopy& operator=(const DenseCopy&) = delete;
  ~DenseCopy();

 private:
  DenseCopy(size_t bytes, const Call& call);

  const Call& call_;
  void* data_ = nullptr;
};

}  // namespace rk::ops
