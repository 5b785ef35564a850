#pragma once

#include <cstdint>
#include <span>

namespace rk {

// The axis of the position ids that column `column` of the table takes, when axis i has
// sections[i] columns. Sectioned: runs, in order. Interleaved: the axes take turns, and the turns
// of an axis that has had its share go to the first.
inline int axis_of_column(int64_t column, std::span<const int64_t> sections, bool interleaved) {
  const auto axes = static_cast<int>(sections.size());
  if (interleaved) {
    const auto axis = static_cast<int>(column % axes);
    return column / axes < sections[axis] ? axis : 0;
  }
  int axis = 0;
  for (; axis + 1 < axes && column >= sections[axis]; ++axis) column -= sections[axis];
  return axis;
}

}  // namespace rk
