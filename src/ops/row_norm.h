// Maps a norm over the last axes of tensors of any rank onto the four axes of a pass.
#pragma once

#include <array>

#include "core/pass.h"
#include "ops/call.h"
#include "ops/strided.h"

namespace rk::ops {

class RowNorm {
 public:
  // A row is the last `row_axes` axes of x, which must not be empty. x and y have one shape.
  RowNorm(const Strided& x, const Strided& y, int row_axes, float epsilon);
  RowNorm(const RowNorm&) = delete;
  RowNorm& operator=(const RowNorm&) = delete;

  Norm& norm() { return pass_.operands[0].norm; }
  Extras& extras() { return pass_.extras; }

  // Makes `view`, a member of norm() or extras(), show `layout` broadcast to x's shape.
  void read(View& view, const Strided& layout) { add(view, layout, false); }
  void write(View& view, const Strided& layout) { add(view, layout, true); }

  void run(const Call& call);

 private:
  static constexpr int kMaxViews = 7;

  void add(View& view, const Strided& layout, bool written);
  bool merge();
  int64_t token_size() const;
  void launch(const Call& call);

  Pass pass_{.operand_count = 1};
  int border_;  // the first axis of a row
  int count_ = 0;
  std::array<Strided, kMaxViews> layouts_;
  std::array<View*, kMaxViews> views_;
  std::array<bool, kMaxViews> written_;
};

}  // namespace rk::ops
