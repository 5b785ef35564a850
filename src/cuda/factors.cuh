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
  // kCount pieces of kLength, of which piece i is at address_of(i, bytes of an element).
  template <int kCount, int kLength = N / kCount, typename AddressOf>
  RK_DEVICE void read(DType dtype, const AddressOf& address_of) {
    if constexpr (kCount == 1 && kLength > 1 && kLength < N) {
      // Every dtype has the first access, so the address is worked out once.
      const char* address = address_of(0, Format{dtype}.size());
      load_nth<2 * kLength>(words_, 0, address);
      if (dtype == DType::kFloat32) load_nth<2 * kLength>(words_, 1, address + (2 * kLength));
    } else if (dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) load_nth<4 * kLength>(words_, i, address_of(i, 4));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) load_nth<2 * kLength>(words_, i, address_of(i, 2));
    }
  }

  template <typename Stored>
  RK_DEVICE void set_ones() {
    const auto ones = pack<Stored>(filled<N>(1));
#pragma unroll
    for (int i = 0; i < N * int{sizeof(Stored)} / 4; ++i) words_[i] = ones[i];
  }

  RK_DEVICE void read_chunk(const char* address, DType dtype) {
    read<1>(dtype, [&](int, int) { return address; });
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
    read<N>(dtype, [&](int i, int) { return address_of(i / kHalf, i % kHalf); });
  }

  // The first kCount.
  template <int kCount = N>
  RK_DEVICE Floats<kCount> values(DType dtype) const {
    if (dtype == DType::kFloat32) return unpack<float, kCount>(words_);
    if (dtype == DType::kBFloat16) return unpack<BFloat, kCount>(words_);
    return unpack<Half, kCount>(words_);
  }

 private:
  static constexpr int kHalf = N / 2;

  template <int kPiece>
  RK_DEVICE void read_halves(const Two<const char*>& at, const Two<bool>& present) {
    if (present[0]) load_nth<kPiece>(words_, 0, at[0]);
    if (present[1]) load_nth<kPiece>(words_, 1, at[1]);
  }

  Words<N> words_ = {};
};

// Reads two sets at once, in kCount pieces of kLength. Piece p of set i is at address_of(i, p,
// bytes of an element).
template <typename T, int kCount, int kLength = kChunk<T> / kCount, typename AddressOf>
RK_DEVICE Two<Factors<kChunk<T>>> read_both(DType dtype, const AddressOf& address_of) {
  Two<Factors<kChunk<T>>> both;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    both[i].template read<kCount, kLength>(dtype,
                                           [&](int p, int size) { return address_of(i, p, size); });
  }
  return both;
}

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
