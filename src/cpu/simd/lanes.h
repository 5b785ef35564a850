// Moving channels between memory and blocks of fp32 lanes. For *_simd.cc files only.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

#include "core/pass.h"
#include "cpu/runtime/tiles.h"
#include "cpu/simd/block.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

// The channels of one row.
template <typename T>
struct StridedPtr {
  T* data = nullptr;
  int64_t stride = 1;

  StridedPtr operator+(int64_t channels) const { return {data + (channels * stride), stride}; }
};

// The extent of an access. A load gives zero in the lanes past it.
struct Whole {};  // a block of adjacent channels
struct Tail {     // fewer
  int64_t count;
};
struct Part {  // up to a block, at any stride
  int64_t count;
};

// Kernels come in two forms. The regular one has no calls in its block loops, and takes rows of
// adjacent channels. The other takes any row, and is the only one that SSE2 compiles.
inline constexpr bool kHasRegular = HWY_TARGET != HWY_SSE2;

// Calls body(std::true_type) or body(std::false_type).
template <bool kMayBeTrue = true, typename Body>
HWY_INLINE auto with_flag(bool flag, const Body& body) {
  if constexpr (kMayBeTrue) {
    if (flag) return body(std::true_type{});
  }
  return body(std::false_type{});
}

// `dense` says that every stride is 1.
template <typename Body>
HWY_INLINE auto with_form(bool dense, const Body& body) {
  return with_flag<kHasRegular>(dense, body);
}

// Calls body(channel, extent) for each block of a row.
template <bool kRegular, typename Body>
HWY_INLINE void for_blocks(int64_t width, bool dense, const Body& body) {
  const int64_t whole = kRegular || dense ? blocks_within(width) : 0;
  for (int64_t i = 0; i < whole; i += kBlock) body(i, Whole{});
  if constexpr (kRegular) {
    if (HWY_UNLIKELY(whole < width)) body(whole, Tail{width - whole});
  } else {
    for (int64_t i = whole; i < width; i += kBlock) body(i, Part{std::min(kBlock, width - i)});
  }
}

// The same for every row of a tile, with the body that body_of(row) gives. The tails come last,
// since a masked store delays any load within its whole width, as the next row's first would be.
// also(row) is called once for each row, on the way.
template <bool kRegular, typename BodyOf, typename Also = std::identity>
HWY_INLINE void for_blocks(std::span<const Row> rows, int64_t width, bool dense,
                           const BodyOf& body_of, const Also& also = {}) {
  const int64_t first = kRegular ? blocks_within(width) : width;
  for (const Row& row : rows) {
    for_blocks<kRegular>(first, dense, body_of(row));
    static_cast<void>(also(row));
  }
  if constexpr (kRegular) {
    if (first == width) return;
    for (const Row& row : rows) body_of(row)(first, Tail{width - first});
  }
}

inline constexpr int64_t kCacheLine = 64;

// Fetches channels from i on of a row that is needed soon. It need not exist.
template <typename T, int64_t kChannels = kBlock>
HWY_INLINE void prefetch(const void* row, int64_t i) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(row) + (i * sizeof(T));
  for (size_t byte = 0; byte < kChannels * sizeof(T); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + byte));
  }
}

template <typename T>
inline constexpr int64_t kAhead = 2 * kKi / static_cast<int64_t>(sizeof(T));

// For the rows that a tile does not list: fetches a little further along.
template <typename T>
HWY_INLINE void prefetch_along(StridedPtr<T> ptr, int64_t i) {
  prefetch<T>(ptr.data, i + kAhead<T>);
}

template <typename T>
HWY_NOINLINE void copy_strided(StridedPtr<T> from, StridedPtr<T> to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to.data[i * to.stride] = from.data[i * from.stride];
}

// Copies channels [begin, end) of one of the tile's rows.
template <typename T>
HWY_INLINE void copy_channels(const Tile& tile, const Row& row, int64_t begin, int64_t end) {
  const hn::ScalableTag<hwy::MakeUnsigned<T>> tag;
  using Word = hn::TFromD<decltype(tag)>;
  constexpr int64_t kStep = hn::MaxLanes(tag);
  const StridedPtr<Word> from{static_cast<Word*>(row.from), tile.from_stride};
  const StridedPtr<Word> to{static_cast<Word*>(row.to), tile.to_stride};
  if (HWY_UNLIKELY(!tile.dense() || end - begin < kStep)) {
    return copy_strided(from + begin, to + begin, end - begin);
  }
  const void* later_from = tile.later(row).from;
  const void* later_to = tile.later(row).to;
  const auto copy_at = [&](int64_t i) RK_INLINE_LAMBDA {
    prefetch<T, kStep>(later_from, i);
    prefetch<T, kStep>(later_to, i);
    hn::StoreU(hn::LoadU(tag, from.data + i), tag, to.data + i);
  };
  for (int64_t i = begin; i < end - kStep; i += kStep) copy_at(i);
  copy_at(end - kStep);  // which may overlap the one before
}

// The same for each row, unless the tile is in place.
template <typename T>
HWY_NOINLINE void copy_channels(const Tile& shared_tile, int64_t begin, int64_t end) {
  const Tile tile = shared_tile;  // which no store can then change
  if (tile.rows[0].from == tile.rows[0].to) return;
  for (const Row& row : tile.rows) copy_channels<T>(tile, row, begin, end);
}

template <typename T>
HWY_INLINE Block unpack(Bits packed) {
  if constexpr (kIsBF16<T>) {
    return {from_bits(hn::ShiftLeft<16>(packed)), from_bits(packed & constant(0xFFFF0000))};
  }
  const auto halves = hn::BitCast(kF16, packed);
  return {widen(hn::LowerHalf(kHalfF16, halves)), widen(hn::UpperHalf(kHalfF16, halves))};
}

template <typename T>
HWY_INLINE Bits pack(Block v) {
  if constexpr (kIsBF16<T>) return pack_bf16(v);
  return hn::BitCast(
      kU32, hn::Combine(kF16, hn::DemoteTo(kHalfF16, v.second), hn::DemoteTo(kHalfF16, v.first)));
}

template <typename T>
HWY_INLINE Block load(const T* data) {
  if constexpr (kIsFloat<T>) {
    return {hn::LoadU(kF32, data), hn::LoadU(kF32, data + kLanes)};
  } else if constexpr (kIsBF16<T>) {
    return unpack<T>(hn::BitCast(kU32, hn::LoadU(kU16, reinterpret_cast<const uint16_t*>(data))));
  } else {
    return {widen(hn::LoadU(kHalfF16, data)), widen(hn::LoadU(kHalfF16, data + kLanes))};
  }
}

// Rounds to T.
template <typename T>
HWY_INLINE void store(Block v, T* data) {
  if constexpr (kIsFloat<T>) {
    hn::StoreU(v.first, kF32, data);
    hn::StoreU(v.second, kF32, data + kLanes);
  } else if constexpr (kIsBF16<T>) {
    hn::StoreU(hn::BitCast(kU16, pack<T>(v)), kU16, reinterpret_cast<uint16_t*>(data));
  } else {
    hn::StoreU(hn::DemoteTo(kHalfF16, v.first), kHalfF16, data);
    hn::StoreU(hn::DemoteTo(kHalfF16, v.second), kHalfF16, data + kLanes);
  }
}

template <typename T>
HWY_INLINE Block load(StridedPtr<T> ptr, int64_t i, Whole /*extent*/) {
  return load(ptr.data + i);
}

template <typename T>
HWY_INLINE void store(Block v, StridedPtr<T> ptr, int64_t i, Whole /*extent*/) {
  store(v, ptr.data + i);
}

// The first `count` elements, which are less than a vector.
template <typename T>
HWY_INLINE Bits load_first(const T* data, uint64_t count) {
  using Word = hwy::MakeUnsigned<T>;
  return hn::BitCast(
      kU32, hn::LoadN(hn::ScalableTag<Word>(), reinterpret_cast<const Word*>(data), count));
}

// Without AVX-512 a masked store is slow or missing, so this stores a half, a quarter and so on.
template <typename Tag>
HWY_INLINE void store_words(hn::Vec<Tag> v, Tag tag, uint16_t* words, uint64_t count) {
  if constexpr (HWY_TARGET <= HWY_AVX3) {
    hn::StoreN(v, tag, words, count);
  } else if constexpr (hn::MaxLanes(Tag{}) > 1) {
    constexpr hn::Half<Tag> kHalf;
    constexpr size_t kCount = hn::MaxLanes(kHalf);
    auto rest = hn::LowerHalf(kHalf, v);
    if ((count & kCount) != 0) {
      hn::StoreU(rest, kHalf, words);
      if (count % kCount == 0) return;
      rest = hn::UpperHalf(kHalf, v);
      words += kCount;
    }
    store_words(rest, kHalf, words, count);
  }
}

template <typename T>
HWY_INLINE void store_first(Bits bits, T* data, uint64_t count) {
  store_words(hn::BitCast(kU16, bits), kU16, reinterpret_cast<uint16_t*>(data),
              count * (sizeof(T) / 2));
}

template <typename T>
HWY_INLINE Block load(StridedPtr<T> ptr, int64_t i, Tail tail) {
  const T* data = ptr.data + i;
  if constexpr (kIsFloat<T>) {
    if (tail.count < kLanes) return {from_bits(load_first(data, tail.count)), hn::Zero(kF32)};
    return {hn::LoadU(kF32, data), from_bits(load_first(data + kLanes, tail.count - kLanes))};
  } else {
    return unpack<T>(load_first(data, tail.count));
  }
}

template <typename T>
HWY_INLINE void store(Block v, StridedPtr<T> ptr, int64_t i, Tail tail) {
  T* data = ptr.data + i;
  if constexpr (kIsFloat<T>) {
    if (tail.count < kLanes) return store_first(bits_of(v.first), data, tail.count);
    hn::StoreU(v.first, kF32, data);
    store_first(bits_of(v.second), data + kLanes, tail.count - kLanes);
  } else {
    store_first(pack<T>(v), data, tail.count);
  }
}

template <typename T>
HWY_NOINLINE void gather(StridedPtr<T> ptr, int64_t count, float* result) {
  T gathered[kBlock] = {};
  copy_strided(ptr, {gathered}, count);
  store(load(gathered), result);
}

template <typename T>
HWY_NOINLINE void scatter(Vec first, Vec second, StridedPtr<T> ptr, int64_t count) {
  T gathered[kBlock];
  store({first, second}, gathered);
  copy_strided({gathered}, ptr, count);
}

template <typename T>
HWY_INLINE Block load(StridedPtr<T> ptr, int64_t i, Part part) {
  HWY_ALIGN float lanes[kBlock];
  gather(ptr + i, part.count, lanes);
  return load(lanes);
}

template <typename T>
HWY_INLINE void store(Block v, StridedPtr<T> ptr, int64_t i, Part part) {
  scatter(v.first, v.second, ptr + i, part.count);
}

// A row of any compute type, for arithmetic that rounds to T.
struct AnyPtr {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;

  AnyPtr() = default;
  AnyPtr(const View& view, int64_t offset) : stride(view.channel), dtype(view.dtype) {
    if (view) data = static_cast<char*>(view.data) + (offset * (dtype == DType::kFloat32 ? 4 : 2));
  }

  template <typename Stored>
  StridedPtr<Stored> as() const {
    return {static_cast<Stored*>(data), stride};
  }
};

template <typename T, typename Extent>
HWY_INLINE Block load(const AnyPtr& ptr, int64_t i, Extent extent) {
  return with_type(ptr.dtype, [&]<typename Stored>(Stored) RK_INLINE_LAMBDA {
    return convert<Stored, T>(load(ptr.as<Stored>(), i, extent));
  });
}

// Returns v as it was rounded.
template <typename T, typename Extent>
HWY_INLINE Block store(Block v, const AnyPtr& ptr, int64_t i, Extent extent) {
  return with_type(ptr.dtype, [&]<typename Stored>(Stored) RK_INLINE_LAMBDA {
    const Block converted = convert<T, Stored>(v);
    store(converted, ptr.as<Stored>(), i, extent);
    return reorder<Stored, T>(round_to<Stored>(converted));
  });
}

template <typename T>
HWY_INLINE StridedPtr<T> row_ptr(const View& view, const Row& row) {
  return {view ? static_cast<T*>(view.data) + row.offset_in(view) : nullptr, view.channel};
}

// Room for a tile whose rows are each padded to whole blocks.
inline int64_t tile_bytes(const Operand& operand) {
  return tile_capacity(operand) * whole_blocks(operand.width) * element_size(operand.in);
}

// True also of an absent view.
inline bool is_dense(const View& view) { return !view || view.channel == 1; }

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
