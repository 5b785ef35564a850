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

  // Element i of half h is at address_of(h, i), which must exist even past the half's end.
  template <typename AddressOf>
  RK_DEVICE void gather(DType dtype, const AddressOf& address_of) {
    if (dtype == DType::kFloat32) {
      gather<4>(address_of);
    } else {
      gather<2>(address_of);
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

  template <int kBytes, typename AddressOf>
  RK_DEVICE void gather(const AddressOf& address_of) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const char* address = address_of(i / kHalf, i % kHalf);
      set_element<kBytes>(words_, i, *reinterpret_cast<const Bits<kBytes>*>(address));
    }
  }

  Words<N> words_ = {};
};

// A chunk of a weight, or of another tensor along the channels, that starts at `at`.
template <typename T>
RK_DEVICE Factors<kChunk<T>> read_factors(const char* at, int64_t stride, int count,
                                          Format format) {
  constexpr int kHalf = kChunk<T> / 2;
  Factors<kChunk<T>> factors;
  if (count <= 0) return factors;
  if (format.chunks) {
    factors.read_chunk(at, format.dtype);
  } else if (format.halves) {
    factors.read_halves({at, at + (kHalf * format.size())}, {true, count > kHalf}, format.dtype);
  } else {
    factors.gather(format.dtype, [&](int half, int i) {
      const int index = (half * kHalf) + i;
      return at + (static_cast<uint32_t>(index < count ? index : 0) * (stride * format.size()));
    });
  }
  return factors;
}

}  // namespace rk::cuda
