// Where a token's heads go: to a view or a cache slot, quantised if the cache is fp8.
#pragma once

#include <cuda_fp8.h>

#include "core/token.h"
#include "cuda/cursor.cuh"
#include "cuda/norm.cuh"

namespace rk::cuda {

// Out of line: before sm_89 the conversion is a long sequence.
template <typename T>
__device__ __noinline__ Words<kChunk<T> / 4> quantised(Chunk chunk, float scale) {
  const Values<T> values = unpack<T>(chunk);
  Words<kChunk<T> / 4> words = {};
#pragma unroll
  for (int i = 0; i < kChunk<T> / 2; ++i) {
    const float2 pair = {values[2 * i] / scale, values[(2 * i) + 1] / scale};
    set_element<2>(words, i, __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3));
  }
  return words;
}

// Writes one item of a task's heads, one head after another.
template <typename T, bool kAligned>
class Output {
 public:
  RK_DEVICE Output(const Stream& stream, const Task& task, const Spans& spans, uint32_t head = 0)
      : head_(task.head + head),
        cursor_(stream.out,
                stream.to_cache ? head_ * stream.out.head : task.offset(stream.out, head), spans,
                size(stream)) {}

  RK_DEVICE void place(const Stream& stream, const Token& token) {
    wanted_ = token.action != Action::kSkip && (token.cached || !stream.to_cache);
    if (!stream.to_cache) return;
    const auto block = static_cast<uint32_t>(token.block);
    cursor_.advance(stream.out.offset(block, static_cast<uint32_t>(token.slot)), size(stream));
  }

  RK_DEVICE bool wanted() const { return wanted_; }

  RK_DEVICE void write(const Stream& stream, const Two<Chunk>& x) {
    if (!wanted_) return;
    if (stream.scale) {
      const float scale = static_cast<const float*>(stream.scale.data)[head_++ * stream.scale.head];
      cursor_.store(
          Two<Words<kChunk<T> / 4>>{quantised<T>(x[0], scale), quantised<T>(x[1], scale)});
      cursor_.advance(stream.out.head, 1);
    } else {
      cursor_.store(x);
      cursor_.advance(stream.out.head);
    }
  }

 private:
  RK_DEVICE static int size(const Stream& stream) { return stream.scale ? 1 : sizeof(T); }

  uint32_t head_;
  Cursor<T, kAligned> cursor_;
  bool wanted_ = false;
};

}  // namespace rk::cuda
