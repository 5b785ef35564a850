// Arithmetic and rounding on fp32 vectors. For *_simd.cc files only.
//
// Kernels work on blocks of two vectors. Which channel is in which lane depends on the storage
// type: bf16 has the even channels in one vector and the odd ones in the other, which takes no
// shuffle, and the other types have them in order.
#pragma once

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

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

// `count` rounded up and down to whole blocks.
constexpr int64_t whole_blocks(int64_t count) { return (count + kBlock - 1) / kBlock * kBlock; }
constexpr int64_t blocks_within(uint64_t count) {
  return static_cast<int64_t>(count / kBlock * kBlock);
}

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

// GCC reads memory again for each use of a loaded value, and loads are what limit a loop over fp32.
template <typename T>
HWY_INLINE Block in_registers(Block v) {
#if HWY_ARCH_X86_64
  if constexpr (kIsFloat<T>) asm("" : "+v"(v.first.raw), "+v"(v.second.raw));
#endif
  return v;
}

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

// AVX512-BF16 has an instruction for this, but it flushes subnormals.
HWY_INLINE Vec round_to_bf16(Vec v) {
  const Bits bits = bits_of(v);
#if HWY_TARGET <= HWY_AVX3
  const auto odd = hn::TestBit(bits, constant(0x10000));
  const Bits carried = hn::MaskedAddOr(bits + constant(0x7FFF), odd, bits, constant(0x8000));
#else
  const Bits carried = bits + constant(0x7FFF) + (hn::ShiftRight<16>(bits) & constant(1));
#endif
  return from_bits(carried & constant(0xFFFF0000));
}

// The same for both vectors at once, on their upper and lower halves brought together.
HWY_INLINE Bits pack_bf16(Block v) {
  const auto even = hn::BitCast(kU16, v.first);
  const auto odd = hn::BitCast(kU16, v.second);
#if HWY_TARGET <= HWY_AVX3
  using Words = decltype(even);
  const __m512i exchange = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
  const Words upper{_mm512_mask_shuffle_epi8(odd.raw, 0x3333333333333333, even.raw, exchange)};
  const Words lower{_mm512_mask_shuffle_epi8(even.raw, 0xCCCCCCCCCCCCCCCC, odd.raw, exchange)};
#else
  const auto upper = hn::OddEven(odd, hn::BitCast(kU16, hn::ShiftRight<16>(bits_of(v.first))));
  const auto lower = hn::OddEven(hn::BitCast(kU16, hn::ShiftLeft<16>(bits_of(v.second))), even);
#endif
  const auto is_even = hn::AndNot(upper, hn::Set(kU16, 1));
  return hn::BitCast(kU32, upper + hn::ShiftRight<15>(hn::SaturatedSub(lower, is_even)));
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
  if constexpr (kIsBF16<T>) return round_to_bf16(v);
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

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
