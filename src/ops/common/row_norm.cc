#include "ops/common/row_norm.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/group_rows.h"
#include "dispatch/run.h"

namespace rk {
namespace {

constexpr int kInput = 0;  // the first two views
constexpr int kOutput = 1;
constexpr Axis kNoAxis = {.size = 1};

// Moves the `count` longest axes to the front, in their order, and returns them. Looping over the
// others takes the fewest launches.
std::span<Axis> longest_first(std::span<Axis> axes, size_t count) {
  for (; axes.size() > count; axes = axes.first(axes.size() - 1)) {
    const auto shortest = std::ranges::min_element(axes, {}, &Axis::size);
    std::rotate(shortest, shortest + 1, axes.end());
  }
  return axes;
}

}  // namespace

RowNorm::RowNorm(Pass& pass, const Strided& x, const Strided& y, const Norm& norm, int row_axes)
    : pass_(pass) {
  size_t in_row = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis > 0 && x.size(axis) == 1) continue;
    sources_[rank_] = static_cast<uint8_t>(axis);
    axes_[rank_++] = {.size = x.size(axis)};
    if (axis < row_axes) in_row = rank_;
  }
  row_ = std::span(axes_).first(in_row);
  leading_ = std::span(axes_).subspan(in_row, rank_ - in_row);
  pass.operand_count = 1;
  pass.operands[0].norm = norm;
  read(pass.operands[0].in, x);
  write(pass.operands[0].out, y);
}

void RowNorm::add(View& view, const Strided& tensor, bool written) {
  const size_t index = count_++;
  for (size_t i = 0; i < rank_; ++i) axes_[i].strides[index] = tensor.stride(sources_[i]);
  view.data = tensor.data();
  view.dtype = tensor.dtype();
  views_[index] = &view;
  written_[index] = written;
}

// Rows are independent, so they are taken in the order in which the leader's lie in memory.
void RowNorm::merge(int leader) {
  if (row_.size() > 1 && !grouped_) row_ = merge_axes(row_);
  if (leading_.size() < 2) return;
  std::ranges::sort(leading_, {}, [&](const Axis& axis) { return std::abs(axis.strides[leader]); });
  leading_ = merge_axes(leading_);
}

// Replaces each input that has several strides within a row or across rows by a dense copy.
RowNorm::Copies RowNorm::copy_inputs(const Device& device) {
  Copies copies;
  merge(kOutput);
  for (size_t i = 0; i < count_; ++i) {
    if (written_[i]) continue;
    std::array<Axis, kMaxRank> own;
    Axis* end = own.data();
    bool simple = true;
    for (const std::span<Axis> part : {row_, leading_}) {
      std::ranges::transform(part, end,
                             [&](const Axis& a) { return Axis{a.size, {a.strides[i]}}; });
      const size_t merged = merge_axes({end, part.size()}).size();
      simple = simple && merged <= 1;
      end += merged;
    }
    if (simple) continue;

    View& view = *views_[i];
    const Elements elements = elements_of(view.data, view.dtype, {own.data(), end});
    view.data = copies.emplace_front(elements.count * elements.bytes, device).data();
    device.backend.copy(elements, view.data, device.index, device.context);
    int64_t stride = 1;
    for (const std::span<Axis> part : {row_, leading_}) {
      for (Axis& axis : part) {
        axis.strides[i] = stride;
        stride *= axis.size;
      }
    }
  }
  merge(kOutput);
  return copies;
}

// Sets the extents and strides of the pass, and returns the axes that are left over.
OuterAxes RowNorm::assign_axes() {
  require(row_.size() <= 2, "with inputs in this layout the outputs must be contiguous");
  const Axis& channel = row_.empty() ? kNoAxis : row_[0];
  const Axis* head = row_.size() == 2 ? &row_[1] : nullptr;

  std::span<Axis> inner = leading_;
  if (inner.size() > 3) inner = longest_first(inner, 3);
  if (head == nullptr && inner.size() == 3 && inner[0].size * channel.size <= kMaxTokenElements) {
    head = inner.data();
    inner = inner.subspan(1);
  }
  if (inner.size() > 2) inner = longest_first(inner, 2);
  if (head == nullptr) head = &kNoAxis;
  const Axis& token = inner.empty() ? kNoAxis : inner[0];
  const Axis& batch = inner.size() < 2 ? kNoAxis : inner[1];

  for (size_t i = 0; i < count_; ++i) {
    View& view = *views_[i];
    view.batch = batch.strides[i];
    view.token = token.strides[i];
    view.head = head->strides[i];
    view.channel = channel.strides[i];
  }
  Operand& operand = pass_.operands[0];
  pass_.batch = batch.size;
  pass_.tokens = token.size;
  operand.heads = narrow_extent(head->size, "the width");
  operand.width = narrow_extent(channel.size, "the width");
  operand.norm.across_heads = row_.size() == 2 && !grouped_;
  return {{inner.end(), leading_.end()}, std::span(views_).first(count_)};
}

void RowNorm::run(const Device& device) {
  Copies copies;
  merge(kInput);
  if (row_.size() > 2) copies = copy_inputs(device);
  const OuterAxes outer = assign_axes();
  group_rows(pass_);
  rk::run(pass_, device, outer);
}

// One launch must see every row, to sum the weight's gradient.
void RowNorm::run(const Backward& backward, const Device& device, rk_workspace* workspace) {
  Copies copies;
  merge(kInput);
  if (!assign_axes().axes.empty()) {
    copies = copy_inputs(device);
    if (!assign_axes().axes.empty()) {
      fail(RK_UNSUPPORTED, "the gradients that are written have too many different strides: ",
           "make them contiguous");
    }
  }
  rk::run(backward, device, workspace);
}

}  // namespace rk
