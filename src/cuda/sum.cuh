// Sums over rows whose items are in the registers of one block. Each class takes N sums of every
// row: all threads of the block put() their terms, call finish(), and then ask for each total().
#pragma once

#include "cuda/fold.cuh"
#include "cuda/item.cuh"
#include "cuda/pinned.cuh"

namespace rk::cuda {

// For a head of one segment whose item t holds the t-th chunk of each half: the lanes that have the
// terms are the ones that fold them.
template <int N>
class DirectSums {
 public:
  DirectSums() = default;
  RK_DEVICE DirectSums(const Layout&, int /*row*/, int /*seat*/, const Spans&) {}

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool /*live*/) {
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
  RK_DEVICE SegmentSums(const Layout& layout, int /*row*/, int /*seat*/, const Spans& spans)
      : SegmentSums(segments_of(layout), spans) {}

  RK_DEVICE SegmentSums(Segments segments, const Spans& spans)
      : segments_(segments.count), pitch_(segments.pitch), first_(spans[0].first) {
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      if (threadIdx.x < pitch_ - segments_) sums(n)[segments_ + threadIdx.x] = 0;
    }
  }

  // `further` counts the channels from the spans to these terms.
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

// Where a staged row keeps a column. Of each 64, the summing lanes' first four columns come first,
// and then their other four, so that nobody meets a bank conflict.
RK_DEVICE uint32_t staged_at(uint32_t column) {
  return (column & ~63U) | ((column & 4) << 3) | ((column >> 1) & 28) | (column & 3);
}

// The totals of wide staged rows, a warp for each: they have more than 64 threads.
RK_DEVICE void add_segments(const Layout& layout, float* sums) {
  const int segments = layout.segments.value;
  const int row = threadIdx.x / kWarp;
  if (row < layout.rows) {
    Partials partials;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int segment = (threadIdx.x % kSumLanes * 8) + i;
      partials[i] = segment < segments ? sums[(row * segments) + segment] : 0;
    }
    const float sum = fold(partials);
    if (threadIdx.x % kWarp == 0) sums[layout.units + row] = sum;
  }
  __syncthreads();
}

// For any layout of rows of up to 64 segments: the terms go through shared memory, and eight lanes
// sum each unit, which is a segment or a narrow row. The units' sums follow the rows, and the
// totals of wide rows follow those. Rows that are not live hold garbage, and so do their totals.
template <int N>
class StagedSums {
 public:
  // `seat` counts the threads of a row. The spans count from the start of the row.
  RK_DEVICE StagedSums(const Layout& layout, int row, int seat, const Spans& spans)
      : layout_(layout), spans_(spans), pitch_(layout.pitch) {
    const bool wide = layout.segments.value > 1;
    const uint32_t unit_floats = wide ? kSegment : pitch_;
    const uint32_t first_row = min(row, layout.rows - 1) * N;
    // A narrow row is padded only as far as some lane reads: one trip, and whole eights.
    const int padded = wide ? pitch_ : min(pitch_, max(kPartials, (layout.count + 7) & ~7));
    const uint32_t from_lane = (wide ? kSegment : padded) - (threadIdx.x % kSumLanes * 8);
    trips_ = pinned((from_lane + kPartials - 1) / kPartials);
    unit_quads_ = pinned(unit_floats / 4);
    units_ = pinned(static_cast<uint32_t>(layout.units));
    rows_ = pinned_shared(shared_floats() + (first_row * pitch_));
    sums_ = pinned_shared(shared_floats() + (units_ * unit_floats));
    total_ = pinned((wide ? units_ : 0) + first_row);
    if (row >= layout.rows) return;
#pragma unroll 1
    for (int column = layout.count + seat; column < padded; column += layout.row_threads.value) {
#pragma unroll
      for (int n = 0; n < N; ++n) rows_[(n * pitch_) + staged_at(column)] = 0;
    }
  }

  template <bool kAligned, int kSize>
  RK_DEVICE void put(int n, const Two<Floats<kSize>>& terms, bool live) const {
    float* row = rows_ + (n * pitch_);
#pragma unroll
    for (int i = 0; i < 2 * kSize; i += 4) {
      const Span span = spans_[i / kSize];
      const Floats<kSize>& from = terms[i / kSize];
      const int k = i % kSize;
      const float4 quad = {from[k], from[k + 1], from[k + 2], from[k + 3]};
      if constexpr (kAligned) {
        if (live && span.count > 0)
          *reinterpret_cast<float4*>(row + staged_at(span.first) + (8 * k)) = quad;
      } else if (live && span.count >= k + 4 && (span.first & 3) == 0) {
        *reinterpret_cast<float4*>(row + staged_at(span.first + k)) = quad;
      } else if (live && span.count > k) {
#pragma unroll
        for (int j = k; j < k + 4; ++j) {
          if (j < span.count) row[staged_at(span.first + j)] = from[j];
        }
      }
    }
  }

  RK_DEVICE void finish() const {
    constexpr int kQuads = kPartials / 4;
    const uint32_t lane = threadIdx.x % kSumLanes;
    __syncthreads();
#pragma unroll 1
    for (uint32_t unit = threadIdx.x / kSumLanes; unit < units_; unit += blockDim.x / kSumLanes) {
      const float4* quads =
          reinterpret_cast<const float4*>(sums_) - ((units_ - unit) * unit_quads_) + lane;
      Partials partials = joined(quads[0], quads[kSumLanes]);
#pragma unroll 2
      for (uint32_t trip = 1; trip < trips_; ++trip) {
        quads += kQuads;
        partials = partials + joined(quads[0], quads[kSumLanes]);
      }
      const float sum = fold(partials);
      if (lane == 0) sums_[unit] = sum;
    }
    __syncthreads();
    if (N == 1 && total_ >= units_) add_segments(layout_, sums_);
  }

  RK_DEVICE float total(int n) const { return sums_[total_ + n]; }

 private:
  const Layout& layout_;
  Spans spans_;
  int pitch_;
  uint32_t trips_;  // of 64 columns, in which this lane has some
  uint32_t unit_quads_;
  uint32_t units_;
  uint32_t total_;
  float* rows_;
  float* sums_;
};

}  // namespace rk::cuda
