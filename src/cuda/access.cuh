// Moves chunks between registers and global memory. With kAligned a chunk is empty or one aligned
// access; without, it may have any start, length and stride, and takes the widest accesses it can.
#pragma once

#include "cuda/item.cuh"
#include "cuda/pinned.cuh"

namespace rk::cuda {

template <int kBytes>
struct alignas(kBytes) Piece {
  Words<kBytes / 4> words;
};

// One access of words [kFirst, kFirst + kBytes / 4), which lie at `address`.
template <int kFirst, int kBytes, int kWords>
RK_DEVICE void load_piece(Words<kWords>& words, const void* address) {
  const Piece<kBytes> piece = *static_cast<const Piece<kBytes>*>(address);
#pragma unroll
  for (int i = 0; i < kBytes / 4; ++i) words[kFirst + i] = piece.words[i];
}

template <int kFirst, int kBytes, int kWords>
RK_DEVICE void store_piece(const Words<kWords>& words, void* address) {
  Piece<kBytes> piece;
#pragma unroll
  for (int i = 0; i < kBytes / 4; ++i) piece.words[i] = words[kFirst + i];
  *static_cast<Piece<kBytes>*>(address) = piece;
}

template <int kBytes>
using Bits =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

template <int kBytes, int kWords>
RK_DEVICE void set_element(Words<kWords>& zeroed, int index, Bits<kBytes> bits) {
  zeroed[index * kBytes / 4] |= uint32_t{bits} << (index * kBytes % 4 * 8);
}

RK_DEVICE unsigned low_bits(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// A whole, dense chunk at any address, without a branch. In 16 bits three words always lie inside
// it, and the rest is half a word at each end, or a fourth word.
template <typename T>
RK_DEVICE Chunk load_shifted(const char* bytes) {
  const unsigned lead = sizeof(T) == 2 ? low_bits(bytes) % 4 : 0;
  const auto* inner = reinterpret_cast<const uint32_t*>(bytes + lead);
  const uint32_t a = inner[0];
  const uint32_t b = inner[1];
  const uint32_t c = inner[2];
  if constexpr (sizeof(T) == 4) {
    return {a, b, c, inner[3]};
  } else {
    const auto* halves = reinterpret_cast<const uint16_t*>(bytes);
    const uint32_t ends = __byte_perm(halves[lead == 0 ? 6 : 0], halves[7], 0x5410);
    const uint32_t pick = lead == 0 ? 0x7654 : 0x5432;
    return {__byte_perm(ends, a, lead == 0 ? 0x7654 : 0x5410), __byte_perm(a, b, pick),
            __byte_perm(b, c, pick), __byte_perm(c, ends, lead == 0 ? 0x7654 : 0x7632)};
  }
}

// Elements past `count` are zero.
template <typename T, bool kAligned>
RK_DEVICE Chunk load_at(const char* bytes, int64_t stride, int count) {
  Chunk chunk = {};
  if (count <= 0) return chunk;
  const auto* first = reinterpret_cast<const Bits<sizeof(T)>*>(bytes);
  const bool whole = count >= kChunk<T>;
  if constexpr (kAligned) {
    load_piece<0, 16>(chunk, bytes);
  } else if (stride == 1 && low_bits(bytes) % 8 == 0 && (whole || count == kChunk<T> / 2)) {
    load_piece<0, 8>(chunk, bytes);
    if (whole) load_piece<2, 8>(chunk, bytes + 8);
  } else if (stride == 1 && whole) {
    chunk = load_shifted<T>(bytes);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk<T>; ++i) {
      if (i < count) set_element<sizeof(T)>(chunk, i, first[i * stride]);
    }
  }
  return chunk;
}

RK_DEVICE void prefetch_at([[maybe_unused]] const char* bytes) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(bytes));
#endif
}

// Three words at a multiple of 4, in two accesses.
RK_DEVICE void store_three(const Words<3>& words, char* bytes) {
  const bool even = low_bits(bytes) % 8 == 0;
  store_piece<0, 8>(even ? Words<2>{words[0], words[1]} : Words<2>{words[1], words[2]},
                    bytes + (even ? 0 : 4));
  store_piece<0, 4>(Words<1>{even ? words[2] : words[0]}, bytes + (even ? 8 : 0));
}

template <int kBytes, int kWords>
RK_DEVICE void store_in_pieces(Bits<kBytes>* first, int64_t stride, int count,
                               const Words<kWords>& words) {
  constexpr int kCount = kWords * 4 / kBytes;
  if constexpr (kWords == 4) {
    auto* bytes = reinterpret_cast<char*>(first);
    const bool whole = stride == 1 && count >= kCount;
    if (low_bits(bytes) % 8 == 0 && (whole || (stride == 1 && count == kCount / 2))) {
      store_piece<0, 8>(words, bytes);
      if (whole) store_piece<2, 8>(words, bytes + 8);
      return;
    }
    if (whole && low_bits(bytes) % 4 == 0) {
      store_piece<0, 4>(words, bytes);
      store_piece<1, 8>(words, bytes + 4);
      store_piece<3, 4>(words, bytes + 12);
      return;
    }
    if (kBytes == 2 && whole) {
      first[0] = words[0];
      store_three({__byte_perm(words[0], words[1], 0x5432), __byte_perm(words[1], words[2], 0x5432),
                   __byte_perm(words[2], words[3], 0x5432)},
                  bytes + 2);
      first[kCount - 1] = words[3] >> 16;
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) first[i * stride] = words[i * kBytes / 4] >> (i * kBytes % 4 * 8);
  }
}

// Stores the elements, of kBytes each, that a chunk of T became.
template <int kBytes, bool kAligned, int kWords>
RK_DEVICE void store_at(char* bytes, int64_t stride, int count, const Words<kWords>& words) {
  constexpr int kCount = kWords * 4 / kBytes;
  constexpr int kPiece = kWords < 4 ? kWords * 4 : 16;
  if (count <= 0) return;
  auto* first = reinterpret_cast<Bits<kBytes>*>(bytes);
  const bool whole = stride == 1 && count >= kCount;
  if (kAligned || (whole && low_bits(bytes) % kPiece == 0)) {
    store_piece<0, kPiece>(words, bytes);
    if constexpr (kWords == 8) store_piece<4, 16>(words, bytes + 16);
  } else {
    store_in_pieces<kBytes>(first, stride, count, words);
  }
}

}  // namespace rk::cuda
