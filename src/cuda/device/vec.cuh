// What a thread holds in registers, and how that moves to and from memory.
//
// A Vec is 16 bytes of T, as they lie in memory. A Fragment is two of them. Arithmetic is on their
// elements as floats: Values and FragmentValues.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/device/ptx.cuh"
#include "cuda/dispatch/params.h"

namespace rk::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;

template <typename T>
inline constexpr int kVecSize = kVecBytes / sizeof(T);

template <typename T>
inline constexpr DType kDType = std::is_same_v<T, float>  ? DType::kFloat32
                                : std::is_same_v<T, Half> ? DType::kFloat16
                                                          : DType::kBFloat16;

// Calls body(T{}) with the compute type that `dtype` names.
template <typename Body>
RK_DEVICE auto with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  return dtype == DType::kBFloat16 ? body(BFloat{}) : body(Half{});
}

RK_DEVICE int element_size(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Always indexed by unrolled loops, so that it stays in registers.
template <typename Element, int N>
struct Array {
  Element elements[N];

  RK_DEVICE Element& operator[](int i) { return elements[i]; }
  RK_DEVICE const Element& operator[](int i) const { return elements[i]; }
};

template <int N>
using Floats = Array<float, N>;
template <int N>
using Words = Array<uint32_t, N>;
template <typename Element>
using Two = Array<Element, 2>;

using Vec = Words<4>;
using Fragment = Two<Vec>;
template <typename T>
using Values = Floats<kVecSize<T>>;
template <typename T>
using FragmentValues = Two<Values<T>>;

template <typename To, typename From>
RK_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The array of function(0), ..., function(N - 1).
template <int N, typename Function>
RK_DEVICE auto tabulate(const Function& function) {
  Array<decltype(function(0)), N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = function(i);
  return result;
}

// Applies `function` to the floats of arrays, or of arrays of arrays, one by one.
template <typename Function, typename First, typename... Rest>
RK_DEVICE First each(const Function& function, const First& first, const Rest&... rest) {
  if constexpr (std::is_same_v<First, float>) {
    return function(first, rest...);
  } else {
    First result;
#pragma unroll
    for (int i = 0; i < int{sizeof first / sizeof first[0]}; ++i)
      result[i] = each(function, first[i], rest[i]...);
    return result;
  }
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator+(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](float x, float y) { return x + y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator-(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](float x, float y) { return x - y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator*(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](float x, float y) { return x * y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator*(const Array<Element, N>& a, float factor) {
  return each([=](float x) { return x * factor; }, a);
}

// The first N elements of T that `words` holds.
template <typename T, int N = kVecSize<T>, int kWords>
RK_DEVICE Floats<N> unpack(const Words<kWords>& words) {
  return tabulate<N>([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return bits_as<float>(words[i]);
    } else if constexpr (std::is_same_v<T, BFloat>) {
      return bits_as<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
    } else {
      const auto pair = bits_as<__half2>(words[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  });
}

template <typename T, int N = kVecSize<T>, int kWords>
RK_DEVICE Two<Floats<N>> unpack(const Two<Words<kWords>>& words) {
  return {unpack<T, N>(words[0]), unpack<T, N>(words[1])};
}

// Rounds to nearest even.
template <typename T, int N>
RK_DEVICE auto pack(const Floats<N>& values) {
  return tabulate<N * sizeof(T) / 4>([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return bits_as<uint32_t>(values[i]);
    } else if constexpr (std::is_same_v<T, BFloat>) {
      return bits_as<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[(2 * i) + 1]));
    } else {
      return bits_as<uint32_t>(__floats2half2_rn(values[2 * i], values[(2 * i) + 1]));
    }
  });
}

template <typename T, int N>
RK_DEVICE auto pack(const Two<Floats<N>>& values) {
  return tabulate<2>([&](int i) { return pack<T>(values[i]); });
}

template <typename T, typename Floats>
RK_DEVICE Floats rounded(const Floats& values) {
  return unpack<T>(pack<T>(values));
}

template <int kBytes>
using Access =
    std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;

// Loads the `part`-th kBytes of `words` from an address that is aligned for them, or for 16 bytes.
// Parts of two bytes must be loaded in order.
template <int kBytes, int kWords>
RK_DEVICE void load_part(Words<kWords>& words, int part, const char* address) {
  if constexpr (kBytes == 2) {
    const uint32_t bits = *reinterpret_cast<const uint16_t*>(address);
    words[part / 2] = part % 2 == 0 ? bits : __byte_perm(words[part / 2], bits, 0x5410);
  } else if constexpr (kBytes > kVecBytes) {
    load_part<kVecBytes>(words, 2 * part, address);
    load_part<kVecBytes>(words, (2 * part) + 1, address + kVecBytes);
  } else {
    const Access<kBytes> access = *reinterpret_cast<const Access<kBytes>*>(address);
    const auto loaded = bits_as<Words<kBytes / 4>>(access);
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) words[(part * kBytes / 4) + i] = loaded[i];
  }
}

// Likewise. kGlobal promises an address in global memory.
template <int kBytes, bool kGlobal = false, int kWords>
RK_DEVICE void store_part(const Words<kWords>& words, int part, char* address) {
  if constexpr (kBytes < 4) {
    using Bits = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
    *reinterpret_cast<Bits*>(address) = words[part * kBytes / 4] >> (part * kBytes % 4 * 8);
  } else if constexpr (kBytes > kVecBytes) {
    store_part<kVecBytes, kGlobal>(words, 2 * part, address);
    store_part<kVecBytes, kGlobal>(words, (2 * part) + 1, address + kVecBytes);
  } else if constexpr (kGlobal && kBytes > 4) {
    ptx::store_global<kBytes / 4>(address, &words[part * kBytes / 4]);
  } else {
    *reinterpret_cast<Access<kBytes>*>(address) = bits_as<Access<kBytes>>(
        tabulate<kBytes / 4>([&](int i) { return words[(part * kBytes / 4) + i]; }));
  }
}

// A Vec at any address that is aligned for T, without a branch. In 16 bits three whole words always
// lie inside it, and the rest is half a word at each end, or a fourth word.
template <typename T>
RK_DEVICE Vec load_unaligned(const char* address) {
  const uint32_t lead = sizeof(T) == 2 ? reinterpret_cast<uintptr_t>(address) % 4 : 0;
  const auto* inner = reinterpret_cast<const uint32_t*>(address + lead);
  const uint32_t a = inner[0];
  const uint32_t b = inner[1];
  const uint32_t c = inner[2];
  if constexpr (sizeof(T) == 4) {
    return {a, b, c, inner[3]};
  } else {
    const auto* halves = reinterpret_cast<const uint16_t*>(address);
    const uint32_t ends = __byte_perm(halves[lead == 0 ? 6 : 0], halves[7], 0x5410);
    const uint32_t pick = lead == 0 ? 0x7654 : 0x5432;
    return {__byte_perm(ends, a, lead == 0 ? 0x7654 : 0x5410), __byte_perm(a, b, pick),
            __byte_perm(b, c, pick), __byte_perm(c, ends, lead == 0 ? 0x7654 : 0x7632)};
  }
}

// base + count * stride, which is one instruction.
template <typename Byte>
RK_DEVICE Byte* step(Byte* base, int32_t count, int32_t stride) {
  return base + ptx::multiply_wide(count, stride);
}

// From a tensor's batch row 0 and token 0 to another token.
template <typename Byte>
RK_DEVICE Byte* step(Byte* base, int32_t b, int32_t s, const Strides32& strides) {
  return ptx::step_global(ptx::step_global(base, b, strides.batch), s, strides.token);
}

}  // namespace rk::cuda
