// Moves chunks between registers and global memory. With kAligned a span is empty or one aligned
// access; without, it may have any start, length and stride, and takes the widest accesses it can.
#pragma once

#include "cuda/item.cuh"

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
using Bits = std::conditional_t<kBytes == 1, uint8_t,
                                std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

template <int kBytes, int kWords>
RK_DEVICE void set_element(Words<kWords>& zeroed, int index, Bits<kBytes> bits) {
  zeroed[index * kBytes / 4] |= uint32_t{bits} << (index * kBytes % 4 * 8);
}

RK_DEVICE unsigned low_bits(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Elements past the span are zero. `row` is the offset of channel 0.
template <typename T, bool kAligned>
RK_DEVICE Chunk load(const View& view, int64_t row, Span span) {
  Chunk chunk = {};
  if (span.count == 0) return chunk;
  const int64_t stride = kAligned ? 1 : view.channel;
  const auto* first = static_cast<const Bits<sizeof(T)>*>(view.data) + row + (span.first * stride);
  const auto* bytes = reinterpret_cast<const char*>(first);
  const bool whole = span.count == kChunk<T>;
  if constexpr (kAligned) {
    load_piece<0, 16>(chunk, bytes);
  } else if (stride == 1 && low_bits(bytes) % 8 == 0 && (whole || span.count == kChunk<T> / 2)) {
    load_piece<0, 8>(chunk, bytes);
    if (whole) load_piece<2, 8>(chunk, bytes + 8);
  } else if (sizeof(T) == 2 && stride == 1 && whole) {
    // Three words always lie inside; the rest is half a word at each end, or a fourth word.
    const unsigned lead = low_bits(bytes) % 4;
    const auto* inner = reinterpret_cast<const uint32_t*>(bytes + lead);
    const uint32_t a = inner[0];
    const uint32_t b = inner[1];
    const uint32_t c = inner[2];
    const uint32_t ends = first[lead == 0 ? 6 : 0] | uint32_t{first[7]} << 16;
    chunk = lead == 0 ? Chunk{a, b, c, ends}
                      : Chunk{__byte_perm(ends, a, 0x5410), __byte_perm(a, b, 0x5432),
                              __byte_perm(b, c, 0x5432), __byte_perm(c, ends, 0x7632)};
  } else {
#pragma unroll
    for (int i = 0; i < kChunk<T>; ++i) {
      if (i < span.count) set_element<sizeof(T)>(chunk, i, first[i * stride]);
    }
  }
  return chunk;
}

template <typename T, bool kAligned>
RK_DEVICE Two<Chunk> load_both(const View& view, int64_t row, const Spans& spans, bool live) {
  if (!live) return {};
  return {load<T, kAligned>(view, row, spans[0]), load<T, kAligned>(view, row, spans[1])};
}

// Three words at a multiple of 4, in two accesses.
RK_DEVICE void store_three(const Words<3>& words, char* bytes) {
  const bool even = low_bits(bytes) % 8 == 0;
  store_piece<0, 8>(even ? Words<2>{words[0], words[1]} : Words<2>{words[1], words[2]},
                    bytes + (even ? 0 : 4));
  store_piece<0, 4>(Words<1>{even ? words[2] : words[0]}, bytes + (even ? 8 : 0));
}

// Stores the elements, of kBytes each, that a chunk of T became.
template <int kBytes, bool kAligned, int kWords>
RK_DEVICE void store(const View& view, int64_t row, Span span, const Words<kWords>& words) {
  constexpr int kCount = kWords * 4 / kBytes;
  constexpr int kPiece = kWords < 4 ? kWords * 4 : 16;
  if (span.count == 0) return;
  const int64_t stride = kAligned ? 1 : view.channel;
  auto* first = static_cast<Bits<kBytes>*>(view.data) + row + (span.first * stride);
  auto* bytes = reinterpret_cast<char*>(first);
  const bool whole = stride == 1 && span.count == kCount;
  if (kAligned || (whole && low_bits(bytes) % kPiece == 0)) {
    store_piece<0, kPiece>(words, bytes);
    if constexpr (kWords == 8) store_piece<4, 16>(words, bytes + 16);
    return;
  }
  if constexpr (kWords == 4) {
    if (low_bits(bytes) % 8 == 0 && (whole || (stride == 1 && span.count == kCount / 2))) {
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
    if (i < span.count) first[i * stride] = words[i * kBytes / 4] >> (i * kBytes % 4 * 8);
  }
}

template <typename T, bool kAligned>
RK_DEVICE void store_both(const View& view, int64_t row, const Spans& spans,
                          const Two<Chunk>& chunks) {
  store<sizeof(T), kAligned>(view, row, spans[0], chunks[0]);
  store<sizeof(T), kAligned>(view, row, spans[1], chunks[1]);
}

// Rounds to Out on the way.
template <typename Out, bool kAligned, int N>
RK_DEVICE void store_as(const View& view, int64_t row, const Spans& spans,
                        const Two<Floats<N>>& values) {
  store<sizeof(Out), kAligned>(view, row, spans[0], pack<Out>(values[0]));
  store<sizeof(Out), kAligned>(view, row, spans[1], pack<Out>(values[1]));
}

// Asks for a chunk that a later iteration will load.
template <typename T>
RK_DEVICE void prefetch(const View& view, int64_t row, Span span) {
#ifdef __CUDA_ARCH__
  const T* address = static_cast<const T*>(view.data) + row + (span.first * view.channel);
  if (span.count > 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace rk::cuda
