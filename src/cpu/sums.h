// Sums along rows, in the order that core/pass.h fixes. For *_simd.cc files only.
//
// A term is a function of (channel, extent) that gives a block in T's order, zero past the extent.
// It is called once for each block.
#pragma once

#include <span>

#include "cpu/lanes.h"
#include "cpu/walk.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

inline constexpr int kPartialBlocks = kPartials / kBlock;

// Folds 32 partials down to one vector.
template <typename T>
HWY_INLINE Vec fold_half(Block* partials) {
  HWY_UNROLL(4)
  for (int distance = kPartialBlocks / 4; distance > 0; distance /= 2) {
    HWY_UNROLL(4)
    for (int i = 0; i < distance; ++i) partials[i] = partials[i] + partials[i + distance];
  }
  const Block ordered = reorder<T, float>(partials[0]);
  return ordered.first + ordered.second;
}

// The two halves of the partials of columns [begin, end), each folded down to one vector.
template <typename T, typename Term>
HWY_INLINE Block fold(int64_t begin, int64_t end, bool dense, const Term& term) {
  Block partials[kPartialBlocks];
  HWY_UNROLL(8)
  for (int i = 0; i < kPartialBlocks; ++i) partials[i] = splat(0);
  for (; dense && begin + kPartials <= end; begin += kPartials) {
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) {
      partials[i] = partials[i] + term(begin + (i * kBlock), Whole{});
    }
  }
  if (begin < end) {
    // A copy that is indexed at run time, so that the partials above stay in registers.
    Block rest[kPartialBlocks];
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) rest[i] = partials[i];
    for_blocks(end - begin, dense, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
      Block& partial = rest[static_cast<uint64_t>(i) / kBlock % kPartialBlocks];
      partial = partial + term(begin + i, extent);
    });
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) partials[i] = rest[i];
  }
  return {fold_half<T>(partials), fold_half<T>(partials + (kPartialBlocks / 2))};
}

// Finishes the folds of up to kLanes rows together, at two shuffles a vector.
class Folds {
 public:
  HWY_INLINE bool full() const { return count_ == kLanes; }
  HWY_INLINE bool empty() const { return count_ == 0; }
  HWY_INLINE void add(Block folded) { rows_[count_++] = folded; }

  // Lane i is the sum of row i, or zero past the last.
  HWY_NOINLINE Vec take() {
    for (int64_t i = count_; i < kLanes; ++i) rows_[i] = splat(0);
    count_ = 0;
    const Block halves = merge<1>(0);
    return halves.first + halves.second;
  }

 private:
  // Rows first, first + kStep, ... interleaved, each folded to kStep lanes.
  template <int kStep>
  HWY_INLINE Block merge(int first) const {
    if constexpr (kStep == kLanes) {
      return rows_[first];
    } else {
      const Block a = merge<2 * kStep>(first);
      const Block b = merge<2 * kStep>(first + kStep);
      const Block low = zip<float>(a.first, b.first);
      const Block high = zip<float>(a.second, b.second);
      return {low.first + low.second, high.first + high.second};
    }
  }

  Block rows_[kLanes];
  int64_t count_ = 0;
};

HWY_NOINLINE inline Block fold_floats(Line<float> terms, int64_t count) {
  return fold<float>(0, count, true, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
    return load(terms, i, extent);
  });
}

inline float sum_floats(float* terms, int64_t count) {
  Folds folds;
  folds.add(fold_floats({terms}, count));
  return hn::GetLane(folds.take());
}

// The sum of a wide row, given its segments in order.
class WideSum {
 public:
  HWY_INLINE void add(Block segment) {
    folds_.add(segment);
    if (folds_.full()) flush();
  }

  float total() {
    if (!folds_.empty()) flush();
    return sum_floats(partials_, kPartials);
  }

 private:
  void flush() {
    float* partials = partials_ + next_;
    hn::StoreU(hn::LoadU(kF32, partials) + folds_.take(), kF32, partials);
    next_ = (next_ + kLanes) % kPartials;
  }

  Folds folds_;
  HWY_ALIGN float partials_[kPartials] = {};
  int64_t next_ = 0;
};

// Heads may lie anywhere and need not end where a segment does, so their terms are lined up first.
template <typename T, typename TermOf>
HWY_NOINLINE float sum_across(std::span<const Row> rows, int64_t width, bool dense,
                              const TermOf& term_of) {
  HWY_ALIGN float terms[kNarrowWidth + (2 * kBlock)];
  int64_t count = 0;
  WideSum sum;
  const auto add_segments = [&](int64_t end) HWY_ATTR {
    for (int64_t i = 0; i < end; i += kSegment) {
      sum.add(fold_floats({terms + i}, std::min<int64_t>(kSegment, end - i)));
    }
  };
  for (const Row& row : rows) {
    const auto term = term_of(row);
    for_blocks(width, dense, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
      store(reorder<T, float>(term(i, extent)), terms + count);
      count += std::min(kBlock, width - i);
      if (HWY_UNLIKELY(count > kNarrowWidth)) {
        add_segments(kNarrowWidth);
        store(load(terms + kNarrowWidth), terms);
        count -= kNarrowWidth;
      }
    });
  }
  if (width * std::ssize(rows) <= kNarrowWidth) return sum_floats(terms, count);
  add_segments(count);
  return sum.total();
}

// One value for each row of a tile, or one for all of them.
class PerRow {
 public:
  explicit PerRow(bool shared) : mask_(shared ? 0 : -1) {}

  bool shared() const { return mask_ == 0; }
  float* data() { return values_; }
  float operator[](int64_t row) const { return values_[row & mask_]; }

 private:
  HWY_ALIGN float values_[kTileRows] = {};
  int64_t mask_;
};

template <typename T, typename TermOf>
HWY_INLINE void sum_rows(std::span<const Row> rows, int64_t width, bool dense,
                         const TermOf& term_of, PerRow& result) {
  float* sums = result.data();
  if (result.shared() && rows.size() > 1) {
    *sums = sum_across<T>(rows, width, dense, term_of);
  } else if (width > kNarrowWidth) {
    for (const Row& row : rows) {
      const auto term = term_of(row);
      WideSum sum;
      for (int64_t i = 0; i < width; i += kSegment) {
        sum.add(fold<T>(i, std::min(i + kSegment, width), dense, term));
      }
      *sums++ = sum.total();
    }
  } else {
    Folds folds;
    for (const Row& row : rows) {
      folds.add(fold<T>(0, width, dense, term_of(row)));
      if (folds.full() || &row == &rows.back()) {
        hn::StoreU(folds.take(), kF32, sums);
        sums += kLanes;
      }
    }
  }
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
