// Moving channels between memory and fp32 vectors. For *_simd.cc files only.
//
// Kernels work on blocks of two vectors. Which channel is in which lane depends on the storage
// type: bf16 has the even channels in one vector and the odd ones in the other, which takes no
// shuffle, and the other types have them in order.
#pragma once

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/pass.h"

#define RK_INLINE_LAMBDA __attribute__((always_inline)) HWY_ATTR

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

namespace hn = hwy::HWY_NAMESPACE;

using F16 = hwy::float16_t;
using BF16 = hwy::bfloat16_t;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::ScalableTag<uint16_t> kU16;
inline constexpr hn::ScalableTag<F16> kF16;
inline constexpr hn::Half<hn::ScalableTag<F16>> kHalfF16;
using Vec = hn::Vec<hn::ScalableTag<float>>;
using Bits = hn::Vec<hn::ScalableTag<uint32_t>>;

inline constexpr int64_t kLanes = hn::MaxLanes(kF32);
inline constexpr int64_t kBlock = 2 * kLanes;

template <typename T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;
template <typename T>
inline constexpr bool kIsBF16 = std::is_same_v<T, BF16>;
template <typename T>
inline constexpr DType kDType = kIsFloat<T>  ? DType::kFloat32
                                : kIsBF16<T> ? DType::kBFloat16
                                             : DType::kFloat16;

// Calls body with a value of the compute type.
template <typename Body>
HWY_INLINE auto with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BF16{});
  return body(F16{});
}

constexpr int64_t whole_blocks(int64_t count) { return (count + kBlock - 1) / kBlock * kBlock; }

struct Block {
  Vec first;
  Vec second;
};

HWY_INLINE Block splat(float value) { return {hn::Set(kF32, value), hn::Set(kF32, value)}; }
HWY_INLINE Block operator+(Block a, Block b) { return {a.first + b.first, a.second + b.second}; }
HWY_INLINE Block operator-(Block a, Block b) { return {a.first - b.first, a.second - b.second}; }
HWY_INLINE Block operator*(Block a, Block b) { return {a.first * b.first, a.second * b.second}; }
HWY_INLINE Block operator/(Block a, Block b) { return {a.first / b.first, a.second / b.second}; }
HWY_INLINE Block operator-(Block a) { return {hn::Neg(a.first), hn::Neg(a.second)}; }

HWY_INLINE Bits bits_of(Vec v) { return hn::BitCast(kU32, v); }
HWY_INLINE Vec from_bits(Bits bits) { return hn::BitCast(kF32, bits); }
HWY_INLINE Bits constant(uint32_t value) { return hn::Set(kU32, value); }

// ---- Lane order ----

// The block, in T's order, whose even channels are `even` and whose odd ones are `odd`.
template <typename T>
HWY_INLINE Block zip(Vec even, Vec odd) {
  if constexpr (kIsBF16<T>) return {even, odd};
  return {hn::InterleaveWholeLower(kF32, even, odd), hn::InterleaveWholeUpper(kF32, even, odd)};
}

template <typename From, typename To>
HWY_INLINE Block reorder(Block v) {
  if constexpr (kIsBF16<From> == kIsBF16<To>) return v;
  if constexpr (kIsBF16<From>) return zip<float>(v.first, v.second);
  return {hn::ConcatEven(kF32, v.second, v.first), hn::ConcatOdd(kF32, v.second, v.first)};
}

// Exchanges channels 2j and 2j + 1.
template <typename T>
HWY_INLINE Block swap_neighbours(Block v) {
  if constexpr (kIsBF16<T>) return {v.second, v.first};
  return {hn::Reverse2(kF32, v.first), hn::Reverse2(kF32, v.second)};
}

// ---- Rounding ----

// Rounding to bf16 is an integer addition, which would carry out of a NaN's low bits. Arithmetic on
// bf16 values never sets those, so it is enough to clear them in values of other types.
HWY_INLINE Block plain_nans(Block v) {
  const Vec nan = from_bits(constant(0x7FC00000));
  return {hn::IfThenElse(hn::IsNaN(v.first), nan, v.first),
          hn::IfThenElse(hn::IsNaN(v.second), nan, v.second)};
}

// Values of type From, made ready for arithmetic that rounds to To.
template <typename From, typename To>
HWY_INLINE Block convert(Block v) {
  if constexpr (kIsBF16<To> && !kIsBF16<From>) v = plain_nans(v);
  return reorder<From, To>(v);
}

// The upper 16 bits of each lane are v rounded to bf16. AVX512-BF16 would flush subnormals.
HWY_INLINE Bits carry_to_bf16(Vec v) {
  const Bits bits = bits_of(v);
#if HWY_TARGET <= HWY_AVX3
  const auto odd = hn::TestBit(bits, constant(0x10000));
  return hn::MaskedAddOr(bits + constant(0x7FFF), odd, bits, constant(0x8000));
#else
  return bits + constant(0x7FFF) + (hn::ShiftRight<16>(bits) & constant(1));
#endif
}

HWY_INLINE Vec widen(hn::Vec<hn::Half<hn::ScalableTag<F16>>> halves) {
  const Vec v = hn::PromoteTo(kF32, halves);
#if HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128
  // Highway's emulation reads infinities and NaNs as large numbers.
  return hn::IfThenElse(hn::Abs(v) > hn::Set(kF32, 65504), v | from_bits(constant(0x7F800000)), v);
#else
  return v;
#endif
}

template <typename T>
HWY_INLINE Vec round_to(Vec v) {
  if constexpr (kIsFloat<T>) return v;
  if constexpr (kIsBF16<T>) return from_bits(carry_to_bf16(v) & constant(0xFFFF0000));
  return widen(hn::DemoteTo(kHalfF16, v));
}

template <typename T>
HWY_INLINE Block round_to(Block v) {
  return {round_to<T>(v.first), round_to<T>(v.second)};
}

// Setting the last bit moves a tie of a 16-bit type away from zero, and nothing across one.
HWY_INLINE Vec break_ties_away(Vec v) {
  return hn::IfThenElse(hn::IsInf(v), v, from_bits(bits_of(v) | constant(1)));
}

// ---- Memory ----

// The channels of one row.
template <typename T>
struct Line {
  T* data = nullptr;
  int64_t stride = 1;

  Line operator+(int64_t channels) const { return {data + (channels * stride), stride}; }
};

// The extent of an access: a whole block of adjacent channels, or any other.
struct Whole {};
struct Part {
  int64_t count;
};

// Calls body(channel, extent) for each block of a row. `dense` says that every stride is 1.
template <typename Body>
HWY_INLINE void for_blocks(int64_t width, bool dense, const Body& body) {
  int64_t i = 0;
  for (const int64_t end = dense ? width & -kBlock : 0; i < end; i += kBlock) body(i, Whole{});
  for (; i < width; i += kBlock) body(i, Part{std::min(kBlock, width - i)});
}

template <typename T>
HWY_NOINLINE void copy_strided(Line<T> from, Line<T> to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to.data[i * to.stride] = from.data[i * from.stride];
}

template <typename T>
HWY_INLINE void copy(Line<T> from, Line<T> to, int64_t count) {
  if (count == 0 || from.data == to.data) return;
  if (from.stride != 1 || to.stride != 1) return copy_strided(from, to, count);
  std::memcpy(to.data, from.data, count * sizeof(T));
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
  if constexpr (kIsBF16<T>) {
    const auto even = hn::BitCast(kU16, hn::ShiftRight<16>(carry_to_bf16(v.first)));
    return hn::BitCast(kU32, hn::OddEven(hn::BitCast(kU16, carry_to_bf16(v.second)), even));
  }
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
HWY_INLINE Block load(Line<T> line, int64_t i, Whole /*extent*/) {
  return load(line.data + i);
}

template <typename T>
HWY_INLINE void store(Block v, Line<T> line, int64_t i, Whole /*extent*/) {
  store(v, line.data + i);
}

template <typename T>
HWY_INLINE Block load_adjacent(const T* data, int64_t count) {
  if constexpr (kIsFloat<T>) {
    if (count <= kLanes) return {hn::LoadN(kF32, data, count), hn::Zero(kF32)};
    return {hn::LoadU(kF32, data), hn::LoadN(kF32, data + kLanes, count - kLanes)};
  } else {
    const auto* words = reinterpret_cast<const uint16_t*>(data);
    return unpack<T>(hn::BitCast(kU32, hn::LoadN(kU16, words, count)));
  }
}

template <typename T>
HWY_INLINE void store_adjacent(Block v, T* data, int64_t count) {
  if constexpr (kIsFloat<T>) {
    if (count <= kLanes) return hn::StoreN(v.first, kF32, data, count);
    hn::StoreU(v.first, kF32, data);
    hn::StoreN(v.second, kF32, data + kLanes, count - kLanes);
  } else {
    hn::StoreN(hn::BitCast(kU16, pack<T>(v)), kU16, reinterpret_cast<uint16_t*>(data), count);
  }
}

template <typename T>
HWY_NOINLINE Block load_any_part(Line<T> line, int64_t count) {
  if (line.stride == 1) return load_adjacent(line.data, count);
  T gathered[kBlock] = {};
  copy_strided(line, {gathered}, count);
  return load(gathered);
}

template <typename T>
HWY_NOINLINE void store_any_part(Vec first, Vec second, Line<T> line, int64_t count) {
  if (line.stride == 1) return store_adjacent({first, second}, line.data, count);
  T gathered[kBlock];
  store({first, second}, gathered);
  copy_strided({gathered}, line, count);
}

// With mask registers a short access is one instruction, and worth inlining.
inline constexpr bool kHasMasks = HWY_TARGET <= HWY_AVX3;

// The lanes past the part are zero.
template <typename T>
HWY_INLINE Block load(Line<T> line, int64_t i, Part part) {
  if (kHasMasks && HWY_LIKELY(line.stride == 1)) return load_adjacent(line.data + i, part.count);
  return load_any_part(line + i, part.count);
}

template <typename T>
HWY_INLINE void store(Block v, Line<T> line, int64_t i, Part part) {
  if (kHasMasks && HWY_LIKELY(line.stride == 1)) {
    return store_adjacent(v, line.data + i, part.count);
  }
  store_any_part(v.first, v.second, line + i, part.count);
}

// A row of any compute type, for arithmetic that rounds to T.
struct AnyLine {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;

  AnyLine() = default;
  AnyLine(const View& view, int64_t offset) : stride(view.channel), dtype(view.dtype) {
    if (view) data = static_cast<char*>(view.data) + (offset * (dtype == DType::kFloat32 ? 4 : 2));
  }

  template <typename Stored>
  Line<Stored> as() const {
    return {static_cast<Stored*>(data), stride};
  }
};

template <typename T, typename Extent>
HWY_INLINE Block load(const AnyLine& line, int64_t i, Extent extent) {
  return with_type(line.dtype, [&]<typename Stored>(Stored) RK_INLINE_LAMBDA {
    return convert<Stored, T>(load(line.as<Stored>(), i, extent));
  });
}

// Returns v as it was rounded.
template <typename T, typename Extent>
HWY_INLINE Block store(Block v, const AnyLine& line, int64_t i, Extent extent) {
  return with_type(line.dtype, [&]<typename Stored>(Stored) RK_INLINE_LAMBDA {
    const Block converted = convert<T, Stored>(v);
    store(converted, line.as<Stored>(), i, extent);
    return reorder<Stored, T>(round_to<Stored>(converted));
  });
}

// True also of an absent view.
inline bool is_dense(const View& view) { return !view || view.channel == 1; }

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
