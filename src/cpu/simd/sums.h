// Sums along rows, in the order that core/pass.h fixes. For *_simd.cc files only.
//
// A term is a function of (channel, extent) that gives a block in T's order, zero past the extent.
// It is called once for each block.
#pragma once

#include <span>

#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"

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
template <typename T, bool kRegular, typename Term>
HWY_INLINE Block fold(int64_t begin, int64_t end, bool dense, const Term& term) {
  Block partials[kPartialBlocks];
  if (kRegular && HWY_LIKELY(begin + kPartials <= end)) {
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) partials[i] = term(begin + (i * kBlock), Whole{});
    for (begin += kPartials; begin + kPartials <= end; begin += kPartials) {
      HWY_UNROLL(8)
      for (int i = 0; i < kPartialBlocks; ++i) {
        partials[i] = partials[i] + term(begin + (i * kBlock), Whole{});
      }
    }
  } else {
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) partials[i] = splat(0);
  }
  if constexpr (!kRegular) {
    for_blocks<false>(end - begin, dense, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
      Block& partial = partials[static_cast<uint64_t>(i) / kBlock % kPartialBlocks];
      partial = partial + term(begin + i, extent);
    });
  } else if (begin < end) {
    // Every index is a constant, so that the partials stay in registers.
    const int64_t whole = blocks_within(end - begin);
    Block last = splat(0);
    if (begin + whole < end) last = term(begin + whole, Tail{end - begin - whole});
    HWY_UNROLL(8)
    for (int i = 0; i < kPartialBlocks; ++i) {
      if (i + 1 < kPartialBlocks && i * kBlock < whole) {
        partials[i] = partials[i] + term(begin + (i * kBlock), Whole{});
      } else if (i * kBlock == whole) {
        partials[i] = partials[i] + last;
      }
    }
  }
  return {fold_half<T>(partials), fold_half<T>(partials + (kPartialBlocks / 2))};
}

// Finishes the folds of up to kLanes rows together, at two shuffles a vector.
class Folds {
 public:
  HWY_INLINE bool full() const { return count_ == kLanes; }
  HWY_INLINE bool empty() const { return count_ == 0; }
  HWY_INLINE void add(Block folded) { store(folded, rows_[count_++]); }

  // Lane i is the sum of row i, or zero past the last.
  HWY_NOINLINE Vec take() {
    for (int64_t i = count_; i < kLanes; ++i) store(splat(0), rows_[i]);
    count_ = 0;
    const Block halves = merge<1>(0);
    // Partials start from +0, which only matters to a sum of nothing but -0.
    return halves.first + halves.second + hn::Zero(kF32);
  }

 private:
  // Rows first, first + kStep, ... interleaved, each folded to kStep lanes.
  template <int kStep>
  HWY_INLINE Block merge(int first) const {
    if constexpr (kStep == kLanes) {
      return load(rows_[first]);
    } else {
      const Block a = merge<2 * kStep>(first);
      const Block b = merge<2 * kStep>(first + kStep);
      return {merge<kStep>(a.first, b.first), merge<kStep>(a.second, b.second)};
    }
  }

  template <int kStep>
  static HWY_INLINE Vec merge(Vec a, Vec b) {
#if HWY_TARGET == HWY_AVX2
    // Shuffles across the middle are slow, so rows 0 to 3 keep to one half and the rest to the
    // other.
    if (kStep == 4) return hn::ConcatUpperLower(kF32, b, a) + hn::ConcatLowerUpper(kF32, b, a);
    return hn::InterleaveLower(kF32, a, b) + hn::InterleaveUpper(kF32, a, b);
#else
    const Block both = zip<float>(a, b);
    return both.first + both.second;
#endif
  }

  HWY_ALIGN float rows_[kLanes][kBlock];
  int64_t count_ = 0;
};

template <bool kRegular>
HWY_INLINE Block fold_floats(float* terms, int64_t count) {
  return fold<float, kRegular>(0, count, true, [terms](int64_t i, auto extent) RK_INLINE_LAMBDA {
    return load(StridedPtr<float>{terms}, i, extent);
  });
}

// The sum of one row, without the cost of a full set of Folds.
HWY_INLINE float finish_fold(Block halves) {
  // Interleaved, the halves share one vector, whose upper half is then added to its lower.
  const Block zipped = zip<float>(halves.first, halves.second);
  Vec both = zipped.first + zipped.second;
  HWY_UNROLL(4)
  for (int64_t lanes = kLanes / 2; lanes > 1; lanes /= 2) {
    both = both + hn::SlideDownLanes(kF32, both, lanes);
  }
  return hn::GetLane(both + hn::Reverse2(kF32, both) + hn::Zero(kF32));
}

// The sum of a wide row, given its segments in order.
class WideSum {
 public:
  HWY_INLINE void add(Block segment) {
    folds_.add(segment);
    if (folds_.full()) flush();
  }

  template <typename T, bool kRegular, typename Term>
  HWY_INLINE void add_row(int64_t width, bool dense, const Term& term) {
    for (int64_t i = 0; i < width; i += kSegment) {
      add(fold<T, kRegular>(i, std::min(i + kSegment, width), dense, term));
    }
  }

  float total() {
    if (!folds_.empty()) flush();
    return finish_fold(fold_floats<true>(partials_, kPartials));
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
template <typename T, bool kRegular, typename TermOf>
HWY_NOINLINE float sum_across(std::span<const Row> rows, int64_t width, bool dense,
                              const TermOf& term_of) {
  constexpr int64_t kRun = kNarrowWidth;
  HWY_ALIGN float terms[kNarrowWidth + kRun + kBlock];
  int64_t count = 0;
  WideSum sum;
  const auto add_segments = [&](int64_t end) HWY_ATTR {
    for (int64_t i = 0; i < end; i += kSegment) {
      sum.add(fold_floats<kRegular>(terms + i, std::min<int64_t>(kSegment, end - i)));
    }
  };
  for (const Row& row : rows) {
    const auto term = term_of(row);
    for (int64_t begin = 0; begin < width; begin += kRun) {
      const int64_t run = std::min(kRun, width - begin);
      for_blocks<kRegular>(run, dense, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
        store(reorder<T, float>(term(begin + i, extent)), terms + count + i);
      });
      count += run;
      if (count > kNarrowWidth) {
        const int64_t done = count / kSegment * kSegment;
        add_segments(done);
        std::copy(terms + done, terms + count, terms);
        count -= done;
      }
    }
  }
  if (width * std::ssize(rows) <= kNarrowWidth)
    return finish_fold(fold_floats<kRegular>(terms, count));
  add_segments(count);
  return sum.total();
}

// One value for each row of a tile, or one for all of them.
class PerRow {
 public:
  // Returns where to put them. They are put and worked on by whole vectors.
  HWY_INLINE float* reset(bool shared) {
    mask_ = shared ? 0 : SIZE_MAX;
    return values_;
  }

  bool shared() const { return mask_ == 0; }
  float* data() { return values_; }
  float operator[](size_t row) const { return values_[row & mask_]; }

 private:
  HWY_ALIGN float values_[kTileRows];
  size_t mask_ = 0;
};

template <typename T, bool kRegular, typename TermOf>
HWY_INLINE void sum_rows(std::span<const Row> rows, int64_t width, bool dense, bool across,
                         const TermOf& term_of, PerRow& result) {
  float* sums = result.reset(across);
  const bool joined = across && rows.size() > 1;
  if (joined && (width % kSegment != 0 || width * std::ssize(rows) <= kNarrowWidth)) {
    hn::Store(hn::Set(kF32, sum_across<T, kRegular>(rows, width, dense, term_of)), kF32, sums);
  } else if (joined || width > kNarrowWidth) {
    WideSum sum;  // a wide row is a tile by itself
    for (const Row& row : rows) sum.add_row<T, kRegular>(width, dense, term_of(row));
    hn::Store(hn::Set(kF32, sum.total()), kF32, sums);
  } else {
    Folds folds;
    for (size_t first = 0; first < rows.size(); first += kLanes) {
      for (const Row& row : rows.subspan(first, std::min<size_t>(kLanes, rows.size() - first))) {
        folds.add(fold<T, kRegular>(0, width, dense, term_of(row)));
      }
      hn::StoreU(folds.take(), kF32, sums + first);
    }
  }
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
