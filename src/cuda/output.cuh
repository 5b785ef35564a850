// Where a token's heads go: to a view or a cache slot, quantised if the cache is fp8.
#pragma once

#include <cuda_fp8.h>

#include "core/token.h"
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

template <typename T, bool kAligned>
class Output {
 public:
  RK_DEVICE Output(const Stream& stream, const Task& task, const Token& token)
      : row_(stream.to_cache ? stream.out.offset(token.block, token.slot)
                             : stream.out.offset(task.b, task.s)),
        wanted_(token.action != Action::kSkip && (token.cached || !stream.to_cache)) {}

  RK_DEVICE bool wanted() const { return wanted_; }

  RK_DEVICE void write(const Stream& stream, int head, const Spans& spans,
                       const Two<Chunk>& x) const {
    if (!wanted_) return;
    const int64_t row = row_ + (head * stream.out.head);
    if (!stream.scale) return store_both<T, kAligned>(stream.out, row, spans, x);
    const float scale = static_cast<const float*>(stream.scale.data)[head * stream.scale.head];
    store<1, kAligned>(stream.out, row, spans[0], quantised<T>(x[0], scale));
    store<1, kAligned>(stream.out, row, spans[1], quantised<T>(x[1], scale));
  }

 private:
  int64_t row_;
  bool wanted_;
};

}  // namespace rk::cuda
