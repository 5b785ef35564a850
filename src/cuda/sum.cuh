// Sums over rows whose items are in the registers of one block. Each class takes N sums of every
// row: all threads of the block put() their terms, call finish(), and then ask for each total().
// put()'s `further` counts the channels from the spans to the terms.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/item.cuh"
#include "cuda/pinned.cuh"
#include "cuda/stage.cuh"

namespace rk::cuda {

// For a head of one segment whose item t holds the t-th chunk of each half: the lanes that have the
// terms are the ones that fold them.
template <int N>
class DirectSums {
 public:
  DirectSums() = default;
  RK_DEVICE DirectSums(const Layout&, int /*row*/, const Spans&) {}

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool /*live*/,
                     uint32_t /*further*/ = 0) {
    totals_[n] = fold(terms[0] + terms[1]);
  }
  RK_DEVICE void finish() {}
  RK_DEVICE float total(int n) const { return totals_[n]; }

 private:
  Floats<N> totals_;
};

// The spans of item `index` of a row, if each segment is laid out as DirectSums wants.
template <typename T>
RK_DEVICE Spans segment_spans(int index, int width) {
  constexpr unsigned kLanes = kPartials / kChunk<T>;
  const int first = (index / kLanes * kSegment) + (index % kLanes * kChunk<T>);
  return {until(first, width), until(first + kPartials, width)};
}

// For a block that holds one wide row by segment_spans(). Terms past the row's end are zero.
template <int N>
class SegmentSums {
 public:
  RK_DEVICE SegmentSums(const Layout& layout, int /*row*/, const Spans& spans)
      : SegmentSums(segments_of(layout), spans) {}

  RK_DEVICE SegmentSums(Segments segments, const Spans& spans)
      : segments_(segments.count), pitch_(segments.pitch), first_(spans[0].first) {
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      if (threadIdx.x < pitch_ - segments_) sums(n)[segments_ + threadIdx.x] = 0;
    }
  }

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool /*live*/, uint32_t further = 0) {
    const float sum = fold(terms[0] + terms[1]);
    const uint32_t segment = (first_ + further) / kSegment;
    if (first_ % kSegment == 0 && segment < segments_) sums(n)[segment] = sum;
  }

  RK_DEVICE void finish() {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) totals_[n] = fold_shared(sums(n), segments_);
    buffer_ ^= N;  // a warp may start the next row while another still reads this one's sums
  }

  RK_DEVICE float total(int n) const { return totals_[n]; }

 private:
  RK_DEVICE float* sums(int n) const { return shared_floats() + ((buffer_ + n) * pitch_); }

  int segments_;
  int pitch_;
  uint32_t first_;
  int buffer_ = 0;
  Floats<N> totals_;
};

// For any layout of rows: the terms go through shared memory. Rows that are not live hold garbage,
// and so do their totals.
//
// kSwaps is for aligned spans of eight terms, put with no `further`. Their two quads then change
// places in every other row and half of the partials, which ends bank conflicts. No sum changes,
// since those quads' partials are added to each other.
template <int N, bool kSwaps = false>
class StagedSums {
 public:
  // The spans count from the start of the row.
  RK_DEVICE StagedSums(const Layout& layout, int row, const Spans& spans)
      : StagedSums(layout.stage, row, spans) {}

  RK_DEVICE StagedSums(const Stage& stage, int row, const Spans& spans)
      : stage_(stage), summer_(stage), spans_(spans) {
    const int first_row = min(N * row, stage.rows - N);
    float* terms = shared_floats() + (first_row * stage.terms.pitch);
    const auto swapped = [&](uint32_t column) {
      return kSwaps ? column + (4 * ((row ^ (column / 32)) & 1)) : column;
    };
    const uint32_t first = spans[0].first;
    at_ = {pinned_shared(terms + (stage.folded ? first / kSegment : swapped(first))),
           pinned_shared(terms + swapped(spans[1].first))};
    total_ = pinned_shared(shared_floats() + stage.totals + first_row);
  }

  // For use in a loop.
  RK_DEVICE void keep() {
    summer_.keep();
    at_ = {kept_shared(at_[0]), kept_shared(at_[1])};
    total_ = kept_shared(total_);
  }

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool live,
                     uint32_t further = 0) const {
    const int row = n * stage_.terms.pitch;
    if (stage_.folded) {
      const float sum = fold(terms[0] + terms[1]);
      if (live && threadIdx.x % (kPartials / kSize) == 0) at_[0][row + (further / kSegment)] = sum;
      return;
    }
    if (!live) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Span span = spans_[i];
      float* at = at_[i] + row + further;
      if (span.count <= 0) continue;
      if (kAligned || (span.count >= kSize && span.first % 4 == 0)) {
        put_terms<4>(at, terms[i]);
        if constexpr (kSize == 8) put_terms<4>(kSwaps ? other_quad(at) : at + 4, terms[i], 4);
      } else {
#pragma unroll
        for (int k = 0; k < kSize; ++k) {
          if (k < span.count) at[k] = terms[i][k];
        }
      }
    }
  }

  RK_DEVICE void finish() const {
    __syncthreads();
    summer_.sum([&](int row, float sum) { shared_floats()[stage_.totals + row] = sum; });
    __syncthreads();
  }

  RK_DEVICE float total(int n) const { return total_[n]; }

 private:
  const Stage& stage_;
  StageSummer summer_;
  Spans spans_;
  Two<float*> at_;
  float* total_;
};

}  // namespace rk::cuda
