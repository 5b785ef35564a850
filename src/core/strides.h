// The axes of several views of one shape, and merging those that are evenly spaced.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/elementwise.h"
#include "core/pass.h"

namespace rk {

// Lists of these have the innermost axis first.
struct Axis {
  static constexpr int kMaxViews = 7;

  int64_t size;
  std::array<int64_t, kMaxViews> strides;  // of each view, in elements
};

// Drops the axes of size 1, and merges the neighbours that every view allows. Returns what is left,
// which is the start of `axes`.
inline std::span<Axis> merge_axes(std::span<Axis> axes) {
  const auto continues = [](const Axis& inner, const Axis& outer) {
    for (int i = 0; i < Axis::kMaxViews; ++i) {
      if (inner.strides[i] * inner.size != outer.strides[i]) return false;
    }
    return true;
  };
  size_t kept = 0;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (kept > 0 && continues(axes[kept - 1], axis)) {
      axes[kept - 1].size *= axis.size;
    } else {
      axes[kept++] = axis;
    }
  }
  return axes.first(kept);
}

// The elements of the first view, which starts at `data` and is not empty. Merges `axes`.
Elements elements_of(const void* data, DType dtype, std::span<Axis> axes);

// Axes for which a pass has no room. It is launched once for each index along them.
struct OuterAxes {
  std::span<const Axis> axes;
  std::span<View* const> views;  // the members of the pass that the strides belong to
};

}  // namespace rk
