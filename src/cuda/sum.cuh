// Sums over rows whose items are in the registers of one block. Each class takes N sums of every
// row: all threads of the block put() their terms, call finish(), and then ask for each total().
#pragma once

#include "cuda/fold.cuh"
#include "cuda/item.cuh"

namespace rk::cuda {

// For a head of one segment whose item t holds the t-th chunk of each half: the lanes that have the
// terms are the ones that fold them.
template <int N>
class DirectSums {
 public:
  RK_DEVICE DirectSums(const Layout&, int /*row*/, bool /*leader*/) {}

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Spans&, const Two<Floats<kSize>>& terms, bool /*live*/) {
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
  return {clipped(first, kChunk<T>, width), clipped(first + kPartials, kChunk<T>, width)};
}

// For a block that holds one wide row by segment_spans(). Terms past the row's end are zero.
template <int N>
class SegmentSums {
 public:
  RK_DEVICE SegmentSums(const Layout& layout, int /*row*/, bool /*leader*/)
      : segments_(layout.segments.value), pitch_(layout.pitch) {}

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Spans& spans, const Two<Floats<kSize>>& terms, bool /*live*/) {
    const float sum = fold(terms[0] + terms[1]);
    const unsigned first = spans[0].first;
    if (first % kSegment == 0 && first / kSegment < segments_) sums(n)[first / kSegment] = sum;
    if (threadIdx.x < pitch_ - segments_) sums(n)[segments_ + threadIdx.x] = 0;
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
  int buffer_ = 0;
  Floats<N> totals_;
};

// For any layout of rows of up to 64 segments: the terms go through shared memory. The two halves
// of each eight columns lie in separate planes of a row, so that nobody meets a bank conflict.
// Rows that are not live hold garbage, and so do their totals.
template <int N>
class StagedSums {
 public:
  // `leader` holds for one thread of each row.
  RK_DEVICE StagedSums(const Layout& layout, int row, bool leader)
      : layout_(layout), row_(min(row, layout.rows - 1) * N) {
#pragma unroll 1
    for (int column = layout.count; leader && (column & 7) != 0; ++column) {
#pragma unroll
      for (int n = 0; n < N; ++n) at(row_ + n, column) = 0;
    }
  }

  // The spans count from the start of the row.
  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Spans& spans, const Two<Floats<kSize>>& terms, bool live) const {
    if (!live) return;
#pragma unroll
    for (int i = 0; i < 2 * kSize; i += 4) {
      const Span span = spans[i / kSize];
      const Floats<kSize>& from = terms[i / kSize];
      const int k = i % kSize;
      if (span.count >= k + 4 && (kAligned || (span.first & 3) == 0)) {
        quad(row_ + n, span.first + k) = {from[k], from[k + 1], from[k + 2], from[k + 3]};
      } else if (!kAligned) {
#pragma unroll
        for (int j = k; j < k + 4; ++j) {
          if (j < span.count) at(row_ + n, span.first + j) = from[j];
        }
      }
    }
  }

  // Eight lanes sum each segment. A narrow row counts as one.
  RK_DEVICE void finish() const {
    const int lane = threadIdx.x % kSumLanes;
    const int units = N * layout_.rows * layout_.segments.value;
    const int length = is_wide() ? kSegment : kNarrowWidth;
    __syncthreads();
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * 4; first < units; first += blockDim.x / kSumLanes) {
      const int unit = first + (threadIdx.x / kSumLanes % 4);
      const auto [row, segment] = layout_.segments.divide(unit);
      const int start = (segment * kSegment) + (8 * lane);
      const int end = unit < units ? min(start + length, layout_.count) : 0;
      const Quad* low = &quad(row, start);
      Partials partials = {};
#pragma unroll 2
      for (int column = start; column < end; column += kPartials, low += kSumLanes) {
        partials = partials + joined(low[0], low[layout_.pitch / 8]);
      }
      const float sum = fold(partials);
      if (lane == 0 && unit < units) (is_wide() ? segment_sums() : totals())[unit] = sum;
    }
    __syncthreads();
    if (is_wide()) add_segments();
  }

  RK_DEVICE float total(int n) const { return totals()[row_ + n]; }

  RK_DEVICE float& at(int row, unsigned column) const {
    return shared_floats()[(row * layout_.pitch) + (column / 4 % 2 * (layout_.pitch / 2U)) +
                           (column / 8 * 4) + (column % 4)];
  }

 private:
  RK_DEVICE bool is_wide() const { return layout_.segments.value > 1; }
  RK_DEVICE Quad& quad(int row, int column) const {
    return reinterpret_cast<Quad&>(at(row, column & ~3));
  }
  RK_DEVICE float* totals() const { return shared_floats() + (N * layout_.rows * layout_.pitch); }
  RK_DEVICE float* segment_sums() const { return totals() + (N * layout_.rows); }

  // A warp takes each row. Wide rows have more than 64 threads, so there are warps enough.
  RK_DEVICE void add_segments() const {
    static_assert(N <= 2);
    const int segments = layout_.segments.value;
    const int row = threadIdx.x / kWarp;
    if (row < N * layout_.rows) {
      Partials partials;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int segment = (threadIdx.x % kSumLanes * 8) + i;
        partials[i] = segment < segments ? segment_sums()[(row * segments) + segment] : 0;
      }
      const float sum = fold(partials);
      if (threadIdx.x % kWarp == 0) totals()[row] = sum;
    }
    __syncthreads();
  }

  const Layout& layout_;
  int row_;
};

}  // namespace rk::cuda
