// A chunk's worth of weights or table entries, whose dtype is known only at run time. A warp stalls
// at the first use of a load, so reading them and widening them are separate steps.
#pragma once

#include "cuda/access.cuh"

namespace rk::cuda {

template <int N>
class Factors {
 public:
  // Each half is empty, or whole, dense and aligned.
  RK_DEVICE void read_halves(const View& view, int64_t row, const Spans& halves) {
    if (view.dtype == DType::kFloat32) {
      read_halves<4>(view, row, halves);
    } else {
      read_halves<2>(view, row, halves);
    }
  }

  // `row_of(column)` gives the offset of the row that holds the column.
  template <typename RowOf>
  RK_DEVICE void gather(const View& view, const Spans& halves, const RowOf& row_of) {
    if (view.dtype == DType::kFloat32) {
      gather<4>(view, halves, row_of);
    } else {
      gather<2>(view, halves, row_of);
    }
  }

  RK_DEVICE Floats<N> values(DType dtype) const {
    if (dtype == DType::kFloat32) return unpack<float, N>(words_);
    if (dtype == DType::kBFloat16) return unpack<BFloat, N>(words_);
    return unpack<Half, N>(words_);
  }

 private:
  static constexpr int kHalf = N / 2;

  template <int kBytes>
  RK_DEVICE void read_halves(const View& view, int64_t row, const Spans& halves) {
    constexpr int kPiece = kHalf * kBytes;
    const auto* first = static_cast<const Bits<kBytes>*>(view.data) + row;
    if (halves[0].count > 0) load_piece<0, kPiece>(words_, first + halves[0].first);
    if (halves[1].count > 0) load_piece<kPiece / 4, kPiece>(words_, first + halves[1].first);
  }

  template <int kBytes, typename RowOf>
  RK_DEVICE void gather(const View& view, const Spans& halves, const RowOf& row_of) {
    const auto* data = static_cast<const Bits<kBytes>*>(view.data);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Span half = halves[i / kHalf];
      const int column = half.first + (i % kHalf);
      if (i % kHalf < half.count) {
        set_element<kBytes>(words_, i, data[row_of(column) + (column * view.channel)]);
      }
    }
  }

  Words<N> words_ = {};
};

// A chunk of a weight or other tensor along the channels. `vector` promises read_halves()'s terms.
template <typename T>
RK_DEVICE Factors<kChunk<T>> read_factors(const View& view, int64_t row, Span span, bool vector) {
  constexpr int kHalf = kChunk<T> / 2;
  const Spans halves = {Span{span.first, min(span.count, kHalf)},
                        Span{span.first + kHalf, span.count - kHalf}};
  Factors<kChunk<T>> factors;
  if (vector) {
    factors.read_halves(view, row, halves);
  } else {
    factors.gather(view, halves, [=](int) { return row; });
  }
  return factors;
}

}  // namespace rk::cuda
