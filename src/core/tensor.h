// A caller's DLTensor together with the name that error messages give it.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <iosfwd>
#include <span>

#include "core/dtype.h"
#include "core/pass.h"

namespace rk {

inline constexpr int kMaxRank = 64;

struct Shape {
  std::span<const int64_t> sizes;
};

bool operator==(Shape a, Shape b);
std::ostream& operator<<(std::ostream& out, Shape shape);
std::ostream& operator<<(std::ostream& out, DLDevice device);

class Tensor {
 public:
  // Fails unless `tensor` is present, well formed, and on the CPU or a CUDA device.
  Tensor(const char* name, const DLTensor* tensor);

  const char* name() const { return name_; }
  int rank() const { return tensor_->ndim; }
  Shape shape() const { return {{tensor_->shape, static_cast<size_t>(rank())}}; }
  // A negative axis counts from the end.
  int64_t size(int axis) const { return tensor_->shape[axis < 0 ? axis + rank() : axis]; }
  // 0 for an axis of size 1, so that it broadcasts and never spoils an alignment.
  int64_t stride(int axis) const {
    if (axis < 0) axis += rank();
    if (tensor_->shape[axis] == 1 || count_ == 0) return 0;
    return tensor_->strides != nullptr ? tensor_->strides[axis] : dense_stride(axis);
  }
  int64_t count() const { return count_; }
  DType dtype() const { return dtype_; }
  DLDevice device() const { return device_; }
  // Null if the tensor is empty.
  void* data() const {
    return count_ == 0 ? nullptr : static_cast<char*>(tensor_->data) + tensor_->byte_offset;
  }

  // Names the tensor's axis for each axis of the view, counted from the end (-1 is the last). 0, or
  // an axis that the tensor is too short to have, broadcasts.
  View view(int batch, int token, int head, int channel) const {
    const auto along = [&](int axis) { return axis == 0 || -axis > rank() ? 0 : stride(axis); };
    return {data(), along(batch), along(token), along(head), along(channel), dtype_};
  }

  // These fail with a message, or return *this.
  const Tensor& require_compute_type() const;
  const Tensor& require_index_type() const;
  const Tensor& require_contiguous() const;
  const Tensor& require_dtype(DType expected) const;
  const Tensor& require_device_of(const Tensor& other) const;
  const Tensor& require_shape_of(const Tensor& other) const;
  const Tensor& require_like(const Tensor& other) const;  // dtype, device and shape

 private:
  int64_t dense_stride(int axis) const {
    int64_t dense = 1;
    for (int inner = axis + 1; inner < rank(); ++inner) dense *= tensor_->shape[inner];
    return dense;
  }

  const char* name_;
  const DLTensor* tensor_;
  int64_t count_ = 1;
  DLDevice device_{};
  DType dtype_ = DType::kOther;
};

// A head count, width or other extent that the pass holds in 32 bits.
int32_t narrow_extent(int64_t extent, const char* what);

}  // namespace rk
