// A tensor whose last axis an operator may slice, and then split.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace rk {

// Axes count outwards: 0 is the last.
class Strided {
 public:
  // Implicit, since most tensors are taken as they are. `tensor` must outlive this.
  Strided(const Tensor& tensor)
      : tensor_(tensor), data_(tensor.data()), width_(tensor.rank() > 0 ? tensor.size(-1) : 1) {}

  Strided& slice_last(int64_t start, int64_t size) {
    data_ = static_cast<char*>(data_) + (start * stride(0) * size_of(dtype()));
    width_ = size;
    return *this;
  }
  // [..., parts * n] becomes [..., parts, n].
  Strided& split_last(int64_t parts) {
    parts_ = parts;
    width_ /= parts;
    return *this;
  }

  void* data() const { return data_; }
  DType dtype() const { return tensor_.dtype(); }
  int rank() const { return tensor_.rank() + (parts_ != 0 ? 1 : 0); }

  int64_t size(int axis) const {
    if (axis == 0) return width_;
    return is_parts(axis) ? parts_ : tensor_.size(rank() - 1 - axis);
  }
  // 0 for an axis of size 1 or past the rank, which broadcasts.
  int64_t stride(int axis) const {
    if (axis >= rank() || size(axis) == 1) return 0;
    if (axis == 0) return tensor_.stride(-1);
    return is_parts(axis) ? tensor_.stride(-1) * width_ : tensor_.stride(rank() - 1 - axis);
  }

 private:
  bool is_parts(int axis) const { return axis == 1 && parts_ != 0; }

  const Tensor& tensor_;
  void* data_;
  int64_t width_;
  int64_t parts_ = 0;  // 0 unless split
};

}  // namespace rk
