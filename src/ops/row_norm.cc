#include "ops/row_norm.h"

#include <optional>

#include "core/group_rows.h"
#include "ops/elementwise.h"

namespace rk::ops {
namespace {

// Back ends share out work by token, so an axis that makes larger ones than this is not the heads.
constexpr int64_t kUsualTokenSize = 1 << 15;

}  // namespace

RowNorm::RowNorm(const Strided& x, const Strided& y, int row_axes, float epsilon)
    : border_(x.rank - row_axes) {
  read(pass_.operands[0].in, x);
  write(pass_.operands[0].out, y);
  norm() = {.eps = epsilon, .stage = NormStage::kBeforeRotation};
}

void RowNorm::add(View& view, const Strided& layout, bool written) {
  layouts_[count_] = layout;
  if (count_ > 0) layouts_[count_].broadcast_to(layouts_[0]);
  views_[count_] = &view;
  written_[count_] = written;
  ++count_;
}

// Returns whether a pass has enough axes. A row of two is normalised across heads.
bool RowNorm::merge() {
  border_ = merge_axes(std::span(layouts_).first(count_), border_);
  const int row_axes = layouts_[0].rank - border_;
  if (row_axes > 1) return row_axes == 2 && border_ <= 2;
  return border_ <= 2 || (border_ == 3 && token_size() <= kMaxTokenElements);
}

// If the axis before a row of at most one axis were the heads.
int64_t RowNorm::token_size() const {
  const Strided& x = layouts_[0];
  return x.sizes[border_ - 1] * (x.rank > border_ ? x.sizes[border_] : 1);
}

void RowNorm::run(const Call& call) {
  if (merge()) return launch(call);

  std::array<std::optional<DenseCopy>, kMaxViews> copies;
  for (int i = 0; i < count_; ++i) {
    Strided alone = layouts_[i];
    const int border = merge_axes({&alone, 1}, border_);
    if (border <= 1 && alone.rank - border <= 1) continue;
    require(!written_[i], "with inputs in this layout the outputs must be contiguous");
    copies[i].emplace(layouts_[i], call);
  }
  merge();
  launch(call);
}

void RowNorm::launch(const Call& call) {
  const Strided& x = layouts_[0];
  const int row_axes = x.rank - border_;
  // The axis of the layouts behind each axis of the pass, or -1.
  int head = -1;
  int token = border_ - 1;
  if (row_axes == 2) {
    head = border_;
  } else if (border_ == 3 || (border_ == 2 && token_size() <= kUsualTokenSize)) {
    head = token--;
  }
  const int batch = token - 1;
  const int channel = row_axes > 0 ? x.rank - 1 : -1;

  for (int i = 0; i < count_; ++i) {
    const Strided& layout = layouts_[i];
    const auto stride = [&](int axis) { return axis >= 0 ? layout.strides[axis] : 0; };
    *views_[i] = {layout.data,  stride(batch),   stride(token),
                  stride(head), stride(channel), layout.dtype};
  }
  const auto size = [&](int axis) { return axis >= 0 ? x.sizes[axis] : 1; };
  pass_.batch = size(batch);
  pass_.tokens = size(token);
  pass_.operands[0].heads = static_cast<int32_t>(size(head));
  pass_.operands[0].width = static_cast<int32_t>(size(channel));
  norm().across_heads = row_axes == 2;
  group_rows(pass_);
  call.run(pass_);
}

}  // namespace rk::ops
