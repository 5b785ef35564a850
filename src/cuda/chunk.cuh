// Sixteen bytes of T in registers, and their values as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/plan.h"

namespace rk::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;

template <typename T>
inline constexpr int kChunk = kChunkBytes / sizeof(T);

template <typename T>
inline constexpr DType kDType = std::is_same_v<T, float>  ? DType::kFloat32
                                : std::is_same_v<T, Half> ? DType::kFloat16
                                                          : DType::kBFloat16;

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

using Chunk = Words<4>;
template <typename T>
using Values = Floats<kChunk<T>>;

template <typename To, typename From>
RK_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The first N elements of T that `words` holds.
template <typename T, int N = kChunk<T>, int kWords>
RK_DEVICE Floats<N> unpack(const Words<kWords>& words) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = bits_as<float>(words[i]);
    } else if constexpr (std::is_same_v<T, BFloat>) {
      values[i] = bits_as<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
    } else {
      const auto pair = bits_as<__half2>(words[i / 2]);
      values[i] = i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }
  return values;
}

// Rounds to nearest even.
template <typename T, int N, int kWords = N * sizeof(T) / 4>
RK_DEVICE Words<kWords> pack(const Floats<N>& values) {
  Words<kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = bits_as<uint32_t>(values[i]);
    } else if constexpr (std::is_same_v<T, BFloat>) {
      words[i] = bits_as<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[(2 * i) + 1]));
    } else {
      words[i] = bits_as<uint32_t>(__floats2half2_rn(values[2 * i], values[(2 * i) + 1]));
    }
  }
  return words;
}

template <typename T>
RK_DEVICE Values<T> rounded(const Values<T>& values) {
  return unpack<T>(pack<T>(values));
}

// Applies `function` element by element.
template <typename Element, int N, typename Function, typename... Rest>
RK_DEVICE Array<Element, N> each(const Function& function, const Array<Element, N>& first,
                                 const Rest&... rest) {
  Array<Element, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = function(first[i], rest[i]...);
  return result;
}

// These also work on arrays of arrays.
template <typename Element, int N>
RK_DEVICE Array<Element, N> operator+(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](const Element& x, const Element& y) { return x + y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator-(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](const Element& x, const Element& y) { return x - y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator*(const Array<Element, N>& a, const Array<Element, N>& b) {
  return each([](const Element& x, const Element& y) { return x * y; }, a, b);
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> operator*(const Array<Element, N>& a, float factor) {
  return each([=](const Element& x) { return x * factor; }, a);
}

template <int N>
RK_DEVICE Floats<N> filled(float value) {
  return each([=](float) { return value; }, Floats<N>{});
}

template <typename T>
RK_DEVICE Two<Values<T>> unpack_both(const Two<Chunk>& chunks) {
  return {unpack<T>(chunks[0]), unpack<T>(chunks[1])};
}

template <typename T>
RK_DEVICE Two<Chunk> pack_both(const Two<Values<T>>& values) {
  return {pack<T>(values[0]), pack<T>(values[1])};
}

}  // namespace rk::cuda
