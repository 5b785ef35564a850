// Sums over a row that is too long for a block to hold: the summing lanes read it themselves.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/item.cuh"

namespace rk::cuda {

// Takes N sums over one row of any length; the whole block calls, and gets the totals. `scratch`
// has N * kPartials floats. `terms(head, span)` returns N arrays for a span of one chunk or less;
// unless it is a single element, they are zero past the span.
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
    for (int n = 0; n < N; ++n) totals[n] = fold_shared(scratch + (n * kPartials), kPartials);
    return totals;
  }

 private:
  RK_DEVICE Floats<N> segment(int first, int length) const {
    Array<Partials, N> partials = {};
    const int end = min(first + length, layout_.count);
#pragma unroll 1
    for (int column = first; column < end; column += 2 * kPartials) {
      const Array<Two<Partials>, N> terms = sixteen(column);
#pragma unroll
      for (int n = 0; n < N; ++n) partials[n] = (partials[n] + terms[n][0]) + terms[n][1];
    }
    Floats<N> sums;
#pragma unroll
    for (int n = 0; n < N; ++n) sums[n] = fold(partials[n]);
    return sums;
  }

  // Eight columns from `column`, and eight from 64 further on.
  RK_DEVICE Array<Two<Partials>, N> sixteen(int column) const {
    // One pass for each chunk, or else for each element.
    const int step = kAligned || layout_.whole_chunks ? kChunk<T> : 1;
    Array<Two<Partials>, N> result = {};
#pragma unroll(kAligned ? 4 : 1)
    for (int done = 0; done < 16; done += step) {
      const int first = column + (done / 8 * kPartials) + (done % 8);
      const auto [head, channel] = layout_.width.divide(first);
      const auto some = terms_(head, Span{channel, first >= layout_.count ? 0
                                                   : step == 1            ? 1
                                                                          : layout_.count - first});
#pragma unroll
      for (int i = 0; i < 16 * N; ++i) {
        const int k = i % 16;
        float& term = result[i / 16][k / 8][k % 8];
        if (step == 1 && k == done) term = some[i / 16][0];
        if (step > 1 && k / kChunk<T> * kChunk<T> == done) term = some[i / 16][k % kChunk<T>];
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
