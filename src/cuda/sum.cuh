// Sums over a row in the order that core/pass.h fixes. There are three ways to bring the terms to the
// eight lanes that hold the partials: they are there already, they go through shared memory, or the
// lanes read them.
#pragma once

#include "cuda/item.cuh"

namespace rk::cuda {

using Partials = Floats<kPartials / kSumLanes>;

RK_DEVICE float from_lane(float value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
}

// Lane t of each eight holds partials 8t to 8t + 7; all eight get the total. The whole warp calls.
// At distances 16 and 8 the two lanes each take half of the additions, which saves 15 shuffles.
RK_DEVICE float fold(const Partials& partials) {
  const auto trade = [](float low, float high, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    return (upper ? high : low) + from_lane(upper ? low : high, distance);
  };
  Floats<4> sixteen;
#pragma unroll
  for (int i = 0; i < 4; ++i) sixteen[i] = trade(partials[2 * i], partials[(2 * i) + 1], 2);
  float sum = trade(sixteen[0], sixteen[1], 1) + trade(sixteen[2], sixteen[3], 1);
  sum += from_lane(sum, 1);
  sum += from_lane(sum, 2);
  return sum + from_lane(sum, 4);
}

// For a head of 128 16-bit values whose item t holds chunks t and 8 + t.
template <int N>
RK_DEVICE float direct_sum(const Two<Floats<N>>& terms) {
  if constexpr (N == 8) return fold(terms[0] + terms[1]);
  return 0;
}

RK_DEVICE Partials joined(const Floats<4>& low, const Floats<4>& high) {
  return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
}

struct alignas(16) Quad {
  Floats<4> values;
};

// Rows of up to kNarrowWidth terms in shared memory, followed by their totals. The two halves of
// each eight columns lie in separate planes of a row, so that neither side meets a bank conflict.
class Stage {
 public:
  // `rows` counts the rows of all sums that are taken together.
  RK_DEVICE Stage(const Layout& layout, int rows)
      : count_(layout.count), pitch_(layout.pitch), rows_(rows) {}

  RK_DEVICE float& at(int row, int column) const {
    return shared_floats()[(row * pitch_) + ((column & 4) != 0 ? pitch_ / 2 : 0) +
                           (column / 8 * 4) + (column & 3)];
  }

  // One thread of each row calls this before the first sum.
  RK_DEVICE void clear_padding(int row) const {
#pragma unroll 1
    for (int column = count_; (column & 7) != 0; ++column) at(row, column) = 0;
  }

  template <bool kAligned, int N>
  RK_DEVICE void put(int row, const Spans& spans, const Two<Floats<N>>& terms) const {
#pragma unroll
    for (int i = 0; i < 2 * N; i += 4) {
      const Span span = spans[i / N];
      const Floats<N>& from = terms[i / N];
      const int k = i % N;
      if (span.count >= k + 4 && (kAligned || (span.first & 3) == 0)) {
        quad(row, span.first + k) = {from[k], from[k + 1], from[k + 2], from[k + 3]};
      } else if (!kAligned) {
#pragma unroll
        for (int j = k; j < k + 4; ++j) {
          if (j < span.count) at(row, span.first + j) = from[j];
        }
      }
    }
  }

  // The whole block calls. Rows that nobody put hold garbage, and so do their totals.
  RK_DEVICE void sum() const {
    __syncthreads();
    const int lane = threadIdx.x % kSumLanes;
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * 4; first < rows_; first += blockDim.x / kSumLanes) {
      const int row = first + (threadIdx.x / kSumLanes % 4);
      const int end = row < rows_ ? count_ : 0;
      Partials partials = {};
#pragma unroll 2
      for (int column = 8 * lane; column < end; column += kPartials) {
        partials = partials + joined(quad(row, column).values, quad(row, column + 4).values);
      }
      const float folded = fold(partials);
      if (lane == 0 && row < rows_) total(row) = folded;
    }
    __syncthreads();
  }

  RK_DEVICE float& total(int row) const { return shared_floats()[(rows_ * pitch_) + row]; }

 private:
  RK_DEVICE Quad& quad(int row, int column) const {
    return reinterpret_cast<Quad&>(at(row, column));
  }

  int count_;
  int pitch_;
  int rows_;
};

// Takes N sums over one row of any length; the whole block calls, and gets the totals. `scratch` has
// N * kPartials floats. `terms(head, span)` returns N arrays for a span of one chunk or less, zero
// past the span.
template <typename T, int N, bool kAligned, typename Terms>
class RowSum {
 public:
  RK_DEVICE RowSum(const Layout& layout, const Terms& terms) : layout_(layout), terms_(terms) {}

  RK_DEVICE Floats<N> operator()(float* scratch) const {
    const int lane = threadIdx.x % kSumLanes;
    const int group = threadIdx.x / kSumLanes % 4;
    const int length = layout_.count > kNarrowWidth ? kSegment : kNarrowWidth;
    // Partial j of the second level adds segments j, j + 64, ... A warp takes four at a time.
#pragma unroll 1
    for (int j = threadIdx.x / kWarp * 4; j < kPartials; j += blockDim.x / kSumLanes) {
      Floats<N> partial = {};
#pragma unroll 1
      for (int start = j * length; start < layout_.count; start += kPartials * length) {
        partial = partial + segment(start + (group * length) + (8 * lane), length);
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (lane == 0) scratch[(n * kPartials) + j + group] = partial[n];
      }
    }
    __syncthreads();
    Floats<N> totals;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const auto* quads = reinterpret_cast<const Quad*>(scratch + (n * kPartials));
      totals[n] = fold(joined(quads[2 * lane].values, quads[(2 * lane) + 1].values));
    }
    return totals;
  }

 private:
  RK_DEVICE Floats<N> segment(int first, int length) const {
    Array<Partials, N> partials = {};
    const int end = min(first + length, layout_.count);
#pragma unroll 1
    for (int column = first; column < end; column += 2 * kPartials) {
      const Array<Partials, N> low = eight(column);
      const Array<Partials, N> high = eight(column + kPartials);
#pragma unroll
      for (int n = 0; n < N; ++n) partials[n] = (partials[n] + low[n]) + high[n];
    }
    Floats<N> sums;
#pragma unroll
    for (int n = 0; n < N; ++n) sums[n] = fold(partials[n]);
    return sums;
  }

  RK_DEVICE Array<Partials, N> eight(int column) const {
    // One pass for each chunk, or else for each element.
    const int step = kAligned || layout_.whole_chunks ? kChunk<T> : 1;
    Array<Partials, N> result = {};
#pragma unroll(kAligned ? 2 : 1)
    for (int done = 0; done < 8; done += step) {
      const auto [head, channel] = layout_.width.divide(column + done);
      const int count = max(0, min(step, layout_.count - column - done));
      const auto some = terms_(head, Span{channel, count});
#pragma unroll
      for (int i = 0; i < 8 * N; ++i) {
        const int k = i % 8;
        if (step == 1 && k == done) result[i / 8][k] = some[i / 8][0];
        if (step > 1 && k / kChunk<T> * kChunk<T> == done) {
          result[i / 8][k] = some[i / 8][k % kChunk<T>];
        }
      }
    }
    return result;
  }

  const Layout& layout_;
  const Terms& terms_;
};

template <typename T, int N, bool kAligned, typename Terms>
RK_DEVICE Floats<N> row_sums(const Layout& layout, float* scratch, const Terms& terms) {
  return RowSum<T, N, kAligned, Terms>(layout, terms)(scratch);
}

}  // namespace rk::cuda
