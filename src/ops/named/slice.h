#pragma once

#include <cstdint>

#include "ops/named/call.h"

namespace rk::ops {

// The part of the first input's last axis that input_start and input_width select.
struct Slice {
  int64_t start = 0;
  int64_t width = kUnknown;
  Extent extent{};  // the width as an output's size
  bool whole = true;

  // `axis` is the index of the last axis.
  static Slice read(const Call& call, int axis) {
    const int64_t start = call.non_negative("input_start");
    const int64_t width = call.non_negative("input_width");
    const int64_t size = call.input(0).size(-1);
    if (width == 0) {
      require(start == 0, "input_start = ", start, " needs input_width, got 0");
      return {.width = size, .extent = Extent::of(axis)};
    }
    require(!known(size) || (width <= size && start <= size - width),
            "the slice of input_width = ", width, " at input_start = ", start,
            " must lie within the last axis of x, of size ", size);
    return {.start = start, .width = width, .extent = Extent::fixed(width), .whole = false};
  }
};

// The view of the channels from `start` on.
inline View from_channel(View view, int64_t start) {
  if (view)
    view.data = static_cast<char*>(view.data) + (start * view.channel * size_of(view.dtype));
  return view;
}

}  // namespace rk::ops
