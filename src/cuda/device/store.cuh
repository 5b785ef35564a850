// Stores a thread's heads to a view or a cache slot, quantised if that is narrower than T.
#pragma once

#include <cuda_fp8.h>

#include "cuda/device/head_map.cuh"
#include "cuda/device/norm.cuh"
#include "cuda/device/token.cuh"

namespace rk::cuda {

// NaNs do not count.
template <typename T>
RK_DEVICE bool has_no_large_dividend(const Fragment& bits) {
  if constexpr (sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
    const auto magnitude = [&](int i) { return __habs2(bits_as<Pair>(bits[i / 4][i % 4])); };
    Pair largest = magnitude(0);
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = __hmax2(largest, magnitude(i));
    return fmaxf(__low2float(largest), __high2float(largest)) <= kLargestDividend;
  }
  return false;
}

// Out of line: before sm_89 the conversion is a long sequence.
template <typename T>
__device__ __noinline__ Two<Words<kVecSize<T> / 4>> quantised(Fragment fragment, float scale,
                                                              DType dtype) {
  FragmentValues<T> x = unpack<T>(fragment);
  if (is_safe_divisor(scale) && has_no_large_dividend<T>(fragment)) {
    // Dividends below divide_short()'s bound vanish whatever their last bits, and keep their sign.
    const float inverse = 1 / scale;
    x = each([&](float value) { return divide_short(value, scale, inverse); }, x);
  } else {
    x = each([&](float value) { return value / scale; }, x);
  }
  const auto encode = [&](__nv_fp8_interpretation_t format) {
    return tabulate<2>([&](int i) {
      const auto two_bytes = [&](int k) -> uint32_t {
        return __nv_cvt_float2_to_fp8x2({x[i][k], x[i][k + 1]}, __NV_SATFINITE, format);
      };
      return tabulate<kVecSize<T> / 4>(
          [&](int word) { return two_bytes(4 * word) | two_bytes((4 * word) + 2) << 16; });
    });
  };
  return dtype == DType::kFloat8E5M2 ? encode(__NV_E5M2) : encode(__NV_E4M3);
}

// Of an output that is quantised.
template <typename T>
RK_DEVICE bool has_16_bits(DType dtype) {
  return sizeof(T) == 4 && is_compute_type(dtype);
}

// A fragment of fp32 in a 16-bit type.
RK_DEVICE Two<Words<2>> halved(const Fragment& fragment, DType dtype) {
  const FragmentValues<float> x = unpack<float>(fragment);
  return dtype == DType::kFloat16 ? pack<Half>(x) : pack<BFloat>(x);
}

template <typename C>
class HeadWriter {
 public:
  RK_DEVICE HeadWriter(const HeadMap<C>& map, const Settings& settings, const QkvOperand& operand)
      : strides_(operand.out.strides) {
    Two<int> vectors = map.vectors;
    if (settings.has(kMovesChannels))
      vectors = vectors_of(map.layout, map.index, settings.has(kWriteInterleaved));
    const int quantised_bytes =
        has_16_bits<typename C::T>(operand.out.dtype) ? 2 * C::kVec : C::kVec;
    const int bytes = settings.has(kQuantise) ? quantised_bytes : C::kAccessBytes;
    first_ =
        keep_in_register(step(step(operand.out.data, map.head, strides_.head), vectors[0], bytes));
    gap_ = vectors[1] - vectors[0];
  }

  RK_DEVICE void move_to(const Settings& settings, int b, int s, const TokenIndex& token) {
    const bool cached = settings.has(kToCache);
    first_ = step(first_, cached ? token.block : b, cached ? token.slot : s, strides_);
  }

  RK_DEVICE void store(const HeadMap<C>& map, const Settings& settings, const QkvOperand& operand,
                       const typename HeadMap<C>::Heads& x) const {
    if (!settings.has(kQuantise)) {
#pragma unroll
      for (int h = 0; h < C::kHeads; ++h) store_head(map, settings, h, x[h / C::kPack]);
      return;
    }
    const DType dtype = operand.out.dtype;
    if constexpr (sizeof(typename C::T) == 4) {
      if (has_16_bits<float>(dtype)) {
#pragma unroll
        for (int h = 0; h < C::kHeads; ++h)
          store_head(map, settings, h, halved(x[h / C::kPack], dtype));
        return;
      }
    }
    const Tensor32& scale = operand.scale;
    Two<Words<kVecSize<typename C::T> / 4>> bytes;
#pragma unroll
    for (int h = 0; h < C::kHeads; ++h) {
      if (!map.has_head(h)) break;
      if (h % C::kPack == 0 || scale.strides.head != 0) {
        const char* address = step(scale.data, map.head + h, scale.strides.head);
        const float divisor =
            scale.data == nullptr ? operand.fixed_scale : *reinterpret_cast<const float*>(address);
        bytes = quantised<typename C::T>(x[h / C::kPack], divisor, dtype);
      }
      store_head(map, settings, h, bytes);
    }
  }

 private:
  template <int kWords>
  RK_DEVICE void store_head(const HeadMap<C>& map, const Settings& settings, int h,
                            const Two<Words<kWords>>& words) const {
    if constexpr (C::takes(kMovesChannels) && C::kVec > 1) {
      if (settings.has(kMovesChannels) && settings.has(kReadInterleaved) && map.is_rotated()) {
        // The fragment held whole pairs, which now are two runs in each half, as in the table.
        constexpr int kRunBytes = kWords * 4 / kVecSize<typename C::T> * C::kVec / 2;
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          if (!map.has_head(h)) break;
          const int runs = (run * map.layout.rotated_fragments) - map.index;
          store_part<kRunBytes, true>(words[run / 2], (h % C::kPack * 2) + (run % 2),
                                      step(step(first_, runs, kRunBytes), h, strides_.head));
        }
        return;
      }
    }
    map.store_head(first_, strides_.head, gap_, h, words);
  }

  Strides32 strides_;
  char* first_;
  int gap_;  // vectors from the first to the second
};

}  // namespace rk::cuda
