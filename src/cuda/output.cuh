// Where a token's heads go: to a view or a cache slot, quantised if the cache is fp8.
#pragma once

#include <cuda_fp8.h>

#include "cuda/cursor.cuh"
#include "cuda/norm.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

// Out of line: before sm_89 the conversion is a long sequence.
template <typename T>
__device__ __noinline__ Two<Words<kChunk<T> / 4>> quantised(Two<Chunk> chunks, float scale) {
  Two<Values<T>> x = unpack_both<T>(chunks);
  if (sizeof(T) == 2 && is_safe_divisor(scale)) {
    // Dividends beyond divide_short()'s bounds saturate or vanish, whatever their last bits.
    const float inverse = 1 / scale;
    const auto divide = [&](float value) {
      const float bounded = fabsf(value) > kLargestDividend ? kLargestDividend : value;
      return copysignf(divide_short(bounded, scale, inverse), value);
    };
    x = {each(divide, x[0]), each(divide, x[1])};
  } else {
    x = each([&](const Values<T>& v) { return each([&](float y) { return y / scale; }, v); }, x);
  }
  Two<Words<kChunk<T> / 4>> words = {};
#pragma unroll
  for (int i = 0; i < 2 * kChunk<T>; i += 2) {
    const int chunk = i / kChunk<T>;
    const int k = i % kChunk<T>;
    const float2 pair = {x[chunk][k], x[chunk][k + 1]};
    set_element<2>(words[chunk], k / 2, __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3));
  }
  return words;
}

// Writes one item of a task's heads, one head after another.
template <typename T, bool kAligned>
class Output {
 public:
  RK_DEVICE Output(const Operand& operand, const Settings& settings, const Task& task,
                   const Spans& spans, uint32_t head, uint32_t head_step)
      : head_(task.head + head), head_step_(head_step) {
    const View& out = operand.out;
    const int size = settings.has(Option::kQuantise) ? 1 : sizeof(T);
    const bool cached = settings.has(Option::kToCache);
    cursor_ = {out, out.offset(cached ? 0 : task.b, cached ? 0 : task.s, head_), spans, size};
    block_bytes_ = pinned(cached ? out.batch * size : 0);
    slot_bytes_ = pinned(cached ? out.token * size : 0);
    head_bytes_ = pinned(out.head * head_step_ * size);
  }

  RK_DEVICE void aim(const Settings& settings, const Place& place) {
    wanted_ = place.writes(settings);
    cursor_.advance((place.block * block_bytes_) + (place.slot * slot_bytes_), 1);
  }

  RK_DEVICE uint32_t digest() const {
    return digest_of(cursor_, block_bytes_, slot_bytes_, head_bytes_);
  }
  RK_DEVICE bool wanted() const { return wanted_; }

  RK_DEVICE void write(const Operand& operand, const Settings& settings, const Two<Chunk>& x) {
    if (!wanted_) return;
    if (settings.has(Option::kQuantise)) {
      const View& scale = operand.scale;
      cursor_.store(quantised<T>(x, static_cast<const float*>(scale.data)[head_ * scale.head]));
      head_ += head_step_;
    } else {
      cursor_.store(x);
    }
    cursor_.advance(head_bytes_, 1);
  }

 private:
  uint32_t head_;
  uint32_t head_step_;
  Cursor<T, kAligned> cursor_;
  int64_t block_bytes_;
  int64_t slot_bytes_;
  int64_t head_bytes_;
  bool wanted_ = false;
};

}  // namespace rk::cuda
