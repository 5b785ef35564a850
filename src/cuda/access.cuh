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

template <int kBytes>
using Bits =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

template <int kBytes, int kWords>
RK_DEVICE void set_element(Words<kWords>& zeroed, int index, Bits<kBytes> bits) {
  zeroed[index * kBytes / 4] |= uint32_t{bits} << (index * kBytes % 4 * 8);
}

// Loads the `index`-th kBytes of `words`, which start as zeros, from an address aligned for them.
template <int kBytes, int kWords>
RK_DEVICE void load_nth(Words<kWords>& words, int index, const char* address) {
  if constexpr (kBytes == 2) {
    set_element<2>(words, index, *reinterpret_cast<const uint16_t*>(address));
  } else if constexpr (kBytes > 16) {
    load_nth<16>(words, 2 * index, address);
    load_nth<16>(words, (2 * index) + 1, address + 16);
  } else {
    const auto piece = *reinterpret_cast<const Piece<kBytes>*>(address);
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) words[(index * kBytes / 4) + i] = piece.words[i];
  }
}

template <int kBytes, int kWords>
RK_DEVICE void store_nth(const Words<kWords>& words, int index, void* address) {
  if constexpr (kBytes < 4) {
    *static_cast<Bits<kBytes>*>(address) = words[index * kBytes / 4] >> (index * kBytes % 4 * 8);
  } else if constexpr (kBytes > 16) {
    store_nth<16>(words, 2 * index, address);
    store_nth<16>(words, (2 * index) + 1, static_cast<char*>(address) + 16);
  } else {
    Piece<kBytes> piece;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) piece.words[i] = words[(index * kBytes / 4) + i];
    *static_cast<Piece<kBytes>*>(address) = piece;
  }
}

template <typename Byte>
RK_DEVICE Byte* stepped(Byte* base, int32_t steps, int size) {
  return base + (int64_t{steps} * size);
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
    load_nth<16>(chunk, 0, bytes);
  } else if (stride == 1 && low_bits(bytes) % 8 == 0 && (whole || count == kChunk<T> / 2)) {
    load_nth<8>(chunk, 0, bytes);
    if (whole) load_nth<8>(chunk, 1, bytes + 8);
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
  store_nth<8>(even ? Words<2>{words[0], words[1]} : Words<2>{words[1], words[2]}, 0,
               bytes + (even ? 0 : 4));
  store_nth<4>(Words<1>{even ? words[2] : words[0]}, 0, bytes + (even ? 8 : 0));
}

template <int kBytes, int kWords>
RK_DEVICE void store_in_pieces(Bits<kBytes>* first, int64_t stride, int count,
                               const Words<kWords>& words) {
  constexpr int kCount = kWords * 4 / kBytes;
  if constexpr (kWords == 4) {
    auto* bytes = reinterpret_cast<char*>(first);
    const bool whole = stride == 1 && count >= kCount;
    if (low_bits(bytes) % 8 == 0 && (whole || (stride == 1 && count == kCount / 2))) {
      store_nth<8>(words, 0, bytes);
      if (whole) store_nth<8>(words, 1, bytes + 8);
      return;
    }
    if (whole && low_bits(bytes) % 4 == 0) {
      store_nth<4>(words, 0, bytes);
      store_nth<8>(Words<2>{words[1], words[2]}, 0, bytes + 4);
      store_nth<4>(words, 3, bytes + 12);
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
    store_nth<kWords * 4>(words, 0, bytes);
  } else {
    store_in_pieces<kBytes>(first, stride, count, words);
  }
}

}  // namespace rk::cuda
