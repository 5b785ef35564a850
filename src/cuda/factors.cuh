// A chunk's worth of weights or table entries, of any compute type. A warp stalls at the first use
// of a load, so reading them and widening them are separate steps.
#pragma once

#include "cuda/access.cuh"

namespace rk::cuda {

// How a weight or table can be read. A kernel that passes constants keeps only their code.
struct Format {
  DType dtype;
  bool halves;          // half a chunk at a time: each half is empty, or whole, dense and aligned
  bool chunks = false;  // likewise a chunk at a time

  RK_DEVICE int size() const { return dtype == DType::kFloat32 ? 4 : 2; }
};

template <int N>
class Factors {
 public:
  RK_DEVICE void read_chunk(const char* address, DType dtype) {
    if (dtype == DType::kFloat32) {
      load_piece<0, 16>(words_, address);
      if constexpr (N == 8) load_piece<4, 16>(words_, address + 16);
    } else {
      load_piece<0, 2 * N>(words_, address);
    }
  }

  RK_DEVICE void read_halves(const Two<const char*>& at, const Two<bool>& present, DType dtype) {
    if (dtype == DType::kFloat32) {
      read_halves<4 * kHalf>(at, present);
    } else {
      read_halves<2 * kHalf>(at, present);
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

  template <int kPiece>
  RK_DEVICE void read_halves(const Two<const char*>& at, const Two<bool>& present) {
    if (present[0]) load_piece<0, kPiece>(words_, at[0]);
    if (present[1]) load_piece<kPiece / 4, kPiece>(words_, at[1]);
  }

  template <int kBytes, typename RowOf>
  RK_DEVICE void gather(const View& view, const Spans& halves, const RowOf& row_of) {
    const auto* data = static_cast<const Bits<kBytes>*>(view.data);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Span half = halves[i / kHalf];
      const uint32_t column = half.first + (i % kHalf);
      if (i % kHalf < half.count) {
        set_element<kBytes>(words_, i, data[row_of(column) + (column * view.channel)]);
      }
    }
  }

  Words<N> words_ = {};
};

// A span of a weight, or of another tensor along the channels.
template <typename T>
RK_DEVICE Factors<kChunk<T>> read_factors(const View& view, int64_t row, Span span, Format format) {
  constexpr int kHalf = kChunk<T> / 2;
  const char* at = static_cast<const char*>(view.data) + ((row + span.first) * format.size());
  Factors<kChunk<T>> factors;
  if (format.chunks) {
    if (span.count > 0) factors.read_chunk(at, format.dtype);
  } else if (format.halves) {
    factors.read_halves({at, at + (kHalf * format.size())}, {span.count > 0, span.count > kHalf},
                        format.dtype);
  } else {
    const Spans halves = {Span{span.first, span.count},
                          Span{span.first + kHalf, span.count - kHalf}};
    factors.gather(view, halves, [=](int) { return row; });
  }
  return factors;
}

}  // namespace rk::cuda
