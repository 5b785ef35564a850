// The norm stage, and what its gradient shares with it. For *_simd.cc files only.
#pragma once

#include "cpu/lanes.h"
#include "cpu/sums.h"
#include "cpu/walk.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

template <typename T>
HWY_INLINE Line<T> line_of(const View& view, const Row& row) {
  return {view ? static_cast<T*>(view.data) + row.offset_in(view) : nullptr, view.channel};
}

// A stream's weights. Those that would need converting for every row are converted once.
class Weights {
 public:
  Weights() = default;
  Weights(const Stream& stream, const Share& share, Scratch& scratch);

  bool dense() const { return prepared_ != nullptr || is_dense(norm_->weight); }

  // Multiplies blocks of one row by their weights.
  template <typename T>
  struct OfRow {
    const float* prepared;
    AnyLine line;
    bool unit_offset;

    template <typename Extent>
    HWY_INLINE Block operator()(Block v, int64_t i, Extent extent) const {
      if (prepared != nullptr) return v * load(prepared + i);
      if (line.data == nullptr) return v;
      const Block weight = load<T>(line, i, extent);
      return v * (unit_offset ? splat(1) + weight : weight);
    }
  };

  template <typename T>
  HWY_INLINE OfRow<T> of(const Row& row) const {
    if (prepared_ != nullptr) return {prepared_ + (row.head * head_stride_), {}, false};
    return {nullptr, {norm_->weight, row.offset_in(norm_->weight)}, norm_->unit_offset};
  }

 private:
  const Norm* norm_ = nullptr;
  float* prepared_ = nullptr;
  int64_t head_stride_ = 0;
};

// How many terms each of a stream's sums has.
inline float term_count(const Stream& stream) {
  return static_cast<float>(int64_t{stream.width} * (stream.norm.across_heads ? stream.heads : 1));
}

struct Rms {
  PerRow value;
  PerRow inverse;
};

// Of the tile's `from` rows.
Rms measure(const Stream& stream, const Tile& tile);

void normalise(const Stream& stream, const Extras& extras, const Weights& weights, Tile tile);

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
