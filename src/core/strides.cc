#include "core/strides.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"

namespace rk {

Elements elements_of(const void* data, DType dtype, std::span<Axis> axes) {
  axes = merge_axes(axes);
  Elements elements;
  require(axes.size() <= std::size(elements.sizes), "a tensor to be copied must have at most ",
          std::size(elements.sizes), " strides, got ", axes.size());
  elements.data = data;
  elements.count = 1;
  elements.bytes = size_of(dtype);
  elements.rank = std::max(static_cast<int32_t>(axes.size()), 1);
  elements.sizes[0] = 1;
  elements.strides[0] = 1;
  int index = elements.rank;
  for (const Axis& axis : axes) {
    elements.sizes[--index] = axis.size;
    elements.strides[index] = axis.strides[0];
    elements.count *= axis.size;
  }
  return elements;
}

}  // namespace rk
