#include "core/rows.h"

#include <algorithm>
#include <cstdlib>

namespace rk {

Rows::Rows(std::initializer_list<const Tensor*> tensors) {
  std::ranges::copy(tensors, tensors_.begin());
  const Tensor& first = *tensors_[0];
  int count = 0;
  for (int axis = first.rank() - 2; axis >= 0; --axis) {
    if (first.size(axis) == 1) continue;
    Axis& added = axes_[count++] = {first.size(axis), {}};
    for (int i = 0; i < kMaxTensors; ++i) {
      if (tensors_[i] != nullptr) added.strides[i] = tensors_[i]->stride(axis);
    }
  }
  // Rows are independent, so a transposed view is walked in memory order.
  std::sort(axes_.begin(), axes_.begin() + count, [](const Axis& a, const Axis& b) {
    return std::abs(a.strides[0]) < std::abs(b.strides[0]);
  });
  const auto continues = [](const Axis& inner, const Axis& outer) {
    return std::ranges::equal(inner.strides, outer.strides,
                              [&](int64_t a, int64_t b) { return a * inner.size == b; });
  };
  for (int i = 0; i < count; ++i) {
    if (rank_ > 0 && continues(axes_[rank_ - 1], axes_[i])) {
      axes_[rank_ - 1].size *= axes_[i].size;
    } else {
      axes_[rank_++] = axes_[i];
    }
  }

  // The innermost axis becomes `head` only if all three are needed.
  if (rank_ < 3 || axes_[0].size > kMaxTokenElements / std::max<int64_t>(first.size(-1), 1)) {
    std::copy_backward(axes_.begin(), axes_.begin() + rank_, axes_.begin() + rank_ + 1);
    axes_[0] = {1, {}};
    ++rank_;
  }
  while (rank_ < 3) axes_[rank_++] = {1, {}};
  for (int i = 3; i < rank_; ++i) blocks_ *= axes_[i].size;
}

Pass Rows::blank_pass() const {
  Pass pass = {.batch = axes_[2].size, .tokens = axes_[1].size, .operand_count = 1};
  pass.operands[0].heads = static_cast<int32_t>(axes_[0].size);
  pass.operands[0].width = narrow_extent(tensors_[0]->size(-1), "the width");
  return pass;
}

View Rows::view(int index, int64_t block) const {
  const Tensor* tensor = tensors_[index];
  if (tensor == nullptr) return {};
  int64_t offset = 0;
  for (int i = 3; i < rank_; ++i) {
    offset += block % axes_[i].size * axes_[i].strides[index];
    block /= axes_[i].size;
  }
  return {static_cast<char*>(tensor->data()) + (offset * size_of(tensor->dtype())),
          axes_[2].strides[index],
          axes_[1].strides[index],
          axes_[0].strides[index],
          tensor->stride(-1),
          tensor->dtype()};
}

}  // namespace rk
