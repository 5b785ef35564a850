// A tensor's layout as a value, so that an operator can slice, split and merge its axes.
#pragma once

#include <ropekit/ops.h>

#include <array>
#include <cstdint>
#include <span>

#include "core/tensor.h"

namespace rk::ops {

struct Strided {
  static constexpr int kMaxRank = RK_OP_MAX_RANK + 1;  // one axis may be split

  Strided() = default;
  explicit Strided(const Tensor& tensor);

  // [..., parts * n] becomes [..., parts, n].
  Strided& split_last(int64_t parts);
  Strided& slice_last(int64_t start, int64_t size);
  // Takes the shape of `full`, with last axes aligned. Every size must be 1 or the same.
  Strided& broadcast_to(const Strided& full);
  // Takes the strides of a dense tensor of this shape.
  Strided& make_dense();
  int64_t count() const;

  void* data;
  DType dtype;
  int rank;
  std::array<int64_t, kMaxRank> sizes;
  std::array<int64_t, kMaxRank> strides;
};

// Of layouts with one shape, drops the axes of size 1 and merges the neighbours that all of them
// allow, but never across the border before axis `border`. Returns where that border then is.
int merge_axes(std::span<Strided> layouts, int border);

}  // namespace rk::ops
