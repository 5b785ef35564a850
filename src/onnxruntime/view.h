#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <initializer_list>

namespace rk::ort {

// A tensor's memory with other sizes and strides, starting at its element `first`.
class View {
 public:
  const DLTensor* set(const DLTensor& tensor, std::initializer_list<int64_t> shape,
                      std::initializer_list<int64_t> strides, int64_t first = 0) {
    std::ranges::copy(shape, shape_);
    std::ranges::copy(strides, strides_);
    tensor_ = tensor;
    tensor_.ndim = static_cast<int32_t>(shape.size());
    tensor_.shape = shape_;
    tensor_.strides = strides_;
    tensor_.byte_offset = first * tensor.dtype.bits / 8;
    return &tensor_;
  }

 private:
  DLTensor tensor_;
  int64_t shape_[4];
  int64_t strides_[4];
};

}  // namespace rk::ort
