#include "ops/elementwise.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "cuda/cuda.h"

namespace rk::ops {
namespace {

Elements elements_of(Strided layout) {
  merge_axes({&layout, 1}, 0);
  Elements elements;
  elements.data = layout.data;
  elements.count = layout.count();
  elements.bytes = size_of(layout.dtype);
  elements.rank = std::max(layout.rank, 1);
  elements.sizes[0] = 1;
  elements.strides[0] = 1;
  std::copy_n(layout.sizes.begin(), layout.rank, elements.sizes);
  std::copy_n(layout.strides.begin(), layout.rank, elements.strides);
  return elements;
}

void* dense_data_apart_from(const Elements& in, const Tensor& out) {
  auto low = reinterpret_cast<uintptr_t>(in.data);
  uintptr_t high = low + in.bytes;
  for (int axis = 0; axis < in.rank; ++axis) {
    (in.strides[axis] < 0 ? low : high) += (in.sizes[axis] - 1) * in.strides[axis] * in.bytes;
  }
  const auto begin = reinterpret_cast<uintptr_t>(out.data());
  require(begin >= high || begin + (out.count() * size_of(out.dtype())) <= low, out.name(),
          " must not overlap x");
  return dense_data(out);
}

bool on_gpu(const Call& call) { return call.device().device_type == kDLCUDA; }

void copy(const Elements& in, void* out, const Call& call) {
  if (!on_gpu(call)) {
    cpu::copy(in, out, call.context());
  } else if constexpr (cuda::kBuilt) {
    cuda::copy(in, out, call.device().device_id, call.context());
  }
}

}  // namespace

void* dense_data(const Tensor& out) {
  int64_t expected = 1;
  for (int axis = out.rank() - 1; axis >= 0; --axis) {
    require(out.size(axis) == 1 || out.stride(axis) == expected, out.name(),
            " must be contiguous, got a stride of ", out.stride(axis), " on axis ", axis);
    expected *= out.size(axis);
  }
  return out.data();
}

void test_bits(const Tensor& in, BitTest<uint64_t> test, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  const Elements elements = elements_of(Strided(in));
  auto* data = static_cast<uint8_t*>(dense_data_apart_from(elements, out));
  if (!on_gpu(call)) {
    cpu::test_bits(elements, test, data, call.context());
  } else if constexpr (cuda::kBuilt) {
    cuda::test_bits(elements, test, data, call.device().device_id, call.context());
  }
}

void copy(const Tensor& in, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  const Elements elements = elements_of(Strided(in));
  copy(elements, dense_data_apart_from(elements, out), call);
}

void fill(const Progression& progression, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  if (!on_gpu(call)) {
    cpu::fill(progression, dense_data(out), call.context());
  } else if constexpr (cuda::kBuilt) {
    cuda::fill(progression, dense_data(out), call.device().device_id, call.context());
  }
}

void read_scalar(const Input& input, void* value, const Call& call) {
  const auto bytes = static_cast<size_t>(size_of(input->dtype()));
  if (const void* host = input.host_value()) {
    std::memcpy(value, host, bytes);
  } else if constexpr (cuda::kBuilt) {
    const int device = call.device().device_id;
    if (cuda::is_capturing(device, call.context())) {
      fail(RK_UNSUPPORTED, "the output's shape depends on ", input->name(),
           ", which is on the GPU and cannot be read during CUDA graph capture; compute the range "
           "before capturing");
    }
    cuda::read_back(value, input->data(), bytes, device, call.context());
  }
}

DenseCopy::DenseCopy(size_t bytes, const Call& call) : call_(call) {
  if (!on_gpu(call)) {
    data_ = ::operator new(bytes);
  } else if constexpr (cuda::kBuilt) {
    data_ = cuda::allocate(bytes, call.device().device_id, call.context());
  }
}

// Delegating first makes the destructor run if the copy throws.
DenseCopy::DenseCopy(Strided& layout, const Call& call)
    : DenseCopy(static_cast<size_t>(times(layout.count(), size_of(layout.dtype))), call) {
  copy(elements_of(layout), data_, call);
  layout.make_dense().data = data_;
}

DenseCopy::~DenseCopy() {
  if (!on_gpu(call_)) {
    ::operator delete(data_);
  } else if constexpr (cuda::kBuilt) {
    cuda::deallocate(data_, call_.device().device_id, call_.context());
  }
}

}  // namespace rk::ops
