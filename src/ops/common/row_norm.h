// Maps a norm over the last axes of tensors of any rank onto the four axes of a pass.
#pragma once

#include <ropekit/ropekit.h>

#include <array>
#include <cstdint>
#include <forward_list>
#include <span>

#include "core/pass.h"
#include "core/strides.h"
#include "dispatch/backend.h"
#include "ops/common/strided.h"

namespace rk {

// Axes are merged as far as every tensor's strides allow. Leading axes for which the pass still has
// no room are looped over. Where that cannot be, in a row of more than two strides or in a
// gradient, the inputs that are in the way are copied.
class RowNorm {
 public:
  // Makes the blank `pass` normalise x into y, which has its shape. A row is the last `row_axes`.
  RowNorm(Pass& pass, const Strided& x, const Strided& y, const Norm& norm, int row_axes = 1);
  RowNorm(const RowNorm&) = delete;
  RowNorm& operator=(const RowNorm&) = delete;

  // Makes `view`, a member of the pass or its Backward, show `tensor` broadcast to x's shape.
  void read(View& view, const Strided& tensor) { add(view, tensor, false); }
  void write(View& view, const Strided& tensor) { add(view, tensor, true); }

  // Makes a row of two axes, [groups, channels], into heads that each have an rms of their own.
  void separate_groups() { grouped_ = true; }

  void run(const Device& device);
  // `backward` is the one that holds the pass.
  void run(const Backward& backward, const Device& device, rk_workspace* workspace);

 private:
  using Copies = std::forward_list<Buffer>;

  void add(View& view, const Strided& tensor, bool written);
  void merge(int leader);
  Copies copy_inputs(const Device& device);
  OuterAxes assign_axes();

  Pass& pass_;
  bool grouped_ = false;
  size_t rank_ = 0;  // without the axes of size 1, but for the last
  std::array<Axis, kMaxRank> axes_;
  std::array<uint8_t, kMaxRank> sources_;  // until they are merged: the axis of x behind each
  std::span<Axis> row_;                    // these are parts of axes_
  std::span<Axis> leading_;
  size_t count_ = 0;
  std::array<View*, Axis::kMaxViews> views_;
  std::array<bool, Axis::kMaxViews> written_;
};

}  // namespace rk
