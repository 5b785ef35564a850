#include "ops/strided.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace rk::ops {

Strided::Strided(const Tensor& tensor)
    : data(tensor.data()), dtype(tensor.dtype()), rank(tensor.rank()) {
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = tensor.size(axis);
    strides[axis] = tensor.stride(axis);
  }
}

Strided& Strided::split_last(int64_t parts) {
  sizes[rank] = sizes[rank - 1] / parts;
  strides[rank] = strides[rank - 1];
  sizes[rank - 1] = parts;
  strides[rank - 1] *= sizes[rank];
  ++rank;
  return *this;
}

Strided& Strided::slice_last(int64_t start, int64_t size) {
  data = static_cast<char*>(data) + (start * strides[rank - 1] * size_of(dtype));
  sizes[rank - 1] = size;
  return *this;
}

Strided& Strided::broadcast_to(const Strided& full) {
  std::array<int64_t, kMaxRank> aligned;
  for (int axis = full.rank - 1, own = rank - 1; axis >= 0; --axis, --own) {
    aligned[axis] = own >= 0 && sizes[own] != 1 ? strides[own] : 0;
  }
  rank = full.rank;
  std::copy_n(aligned.begin(), rank, strides.begin());
  std::copy_n(full.sizes.begin(), rank, sizes.begin());
  return *this;
}

Strided& Strided::make_dense() {
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= sizes[axis];
  }
  return *this;
}

int64_t Strided::count() const {
  return std::accumulate(sizes.begin(), sizes.begin() + rank, int64_t{1}, std::multiplies());
}

int merge_axes(std::span<Strided> layouts, int border) {
  int kept = 0;
  int kept_before_border = 0;
  for (int axis = 0; axis < layouts[0].rank; ++axis) {
    const int64_t size = layouts[0].sizes[axis];
    if (size == 1) continue;
    const bool has_neighbour = kept > (axis < border ? 0 : kept_before_border);
    const bool merge = has_neighbour && std::ranges::all_of(layouts, [&](const Strided& layout) {
                         return layout.strides[kept - 1] == layout.strides[axis] * size;
                       });
    if (!merge) ++kept;
    for (Strided& layout : layouts) {
      layout.sizes[kept - 1] = merge ? layout.sizes[kept - 1] * size : size;
      layout.strides[kept - 1] = layout.strides[axis];
    }
    if (axis < border) kept_before_border = kept;
  }
  for (Strided& layout : layouts) layout.rank = kept;
  return kept_before_border;
}

}  // namespace rk::ops
