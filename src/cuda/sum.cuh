// Sums over rows whose items are in the registers of one block. Each class takes N sums of every
// row: all threads of the block put() their terms, call finish(), and then ask for each total(). put()'s `further` counts the channels from the spans to the terms.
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
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool /*live*/, uint32_t /*further*/ = 0) {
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
template <int N>
class StagedSums {
 public:
  // The spans count from the start of the row.
  RK_DEVICE StagedSums(const Layout& layout, int row, const Spans& spans)
      : StagedSums(layout.stage, row, spans) {}

  RK_DEVICE StagedSums(const Stage& stage, int row, const Spans& spans)
      : stage_(stage),
        spans_(spans),
        summer_(stage),
        totals_(pinned_shared(shared_floats() + stage.totals)),
        row_(min(N * row, stage.rows - N)),
        terms_(pinned_shared(shared_floats() + (row_ * stage.pitch))) {}

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool live, uint32_t further = 0) const {
    if (stage_.folded) {
      const float sum = fold(terms[0] + terms[1]);
      const uint32_t first = spans_[0].first + further;
      if (live && first % kSegment == 0) terms_[(n * stage_.pitch) + (first / kSegment)] = sum;
      return;
    }
    if (!live) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Span span = spans_[i];
      float* at = terms_ + (n * stage_.pitch) + span.first + further;
      if (span.count <= 0) continue;
      if (kAligned || (span.count >= kSize && span.first % 4 == 0)) {
        put_terms<kSize>(at, terms[i]);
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
    summer_.sum([&](int row, float sum) { totals_[row] = sum; });
    __syncthreads();
  }

  RK_DEVICE float total(int n) const { return totals_[row_ + n]; }

 private:
  const Stage& stage_;
  Spans spans_;
  StageSummer summer_;
  float* totals_;
  int row_;
  float* terms_;
};

}  // namespace rk::cuda
