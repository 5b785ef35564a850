// Sums of rows whose terms a block has put in shared memory, as a Stage lays them out.
#pragma once

#include "cuda/access.cuh"
#include "cuda/fold.cuh"
#include "cuda/pinned.cuh"

namespace rk::cuda {

inline constexpr int kStageLanes = 4;  // that sum a narrow row, or a segment of a wide one

// Writes terms [first, first + kCount) to `at`, which is aligned for them.
template <int kCount, int N>
RK_DEVICE void put_terms(float* at, const Floats<N>& terms, int first = 0) {
  store_nth<4 * kCount>(pack<float>(terms), first / kCount, at);
}

RK_DEVICE Floats<4> floats_of(const float4 quad) { return {quad.x, quad.y, quad.z, quad.w}; }

// The sum of a narrow row, padded as a Stage's are. The whole warp calls, and each four lanes get
// their total. A lane has a quad of every 16 partials, of which `quads` is the first.
RK_DEVICE float sum_by_four(const float4* quads, int count) {
  const auto read = [&](int i) { return floats_of(quads[i * kStageLanes]); };
  Array<Floats<4>, 4> partials = {read(0), read(1), read(2), read(3)};
  if (count > kPartials) {
#pragma unroll 1
    for (quads += kPartials / 4, count -= kPartials; count >= kPartials; quads += kPartials / 4, count -= kPartials) {
      partials = partials + Array<Floats<4>, 4>{read(0), read(1), read(2), read(3)};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (count <= 16 * i) break;
      if (count > (16 * i) + (4 * static_cast<int>(threadIdx.x % kStageLanes))) partials[i] = partials[i] + read(i);
    }
  }

  const Floats<4> sums = each([](float low, float high) { return trade(low, high, 2); }, partials[0] + partials[1], partials[2] + partials[3]);
  float sum = trade(sums[0], sums[1], 1) + trade(sums[2], sums[3], 1);
  sum += from_lane(sum, 1);
  return sum + from_lane(sum, 2);
}

// The same with 16 lanes, each with one quad of the partials. It takes more instructions in all, but
// keeps the block waiting less for a long row.
RK_DEVICE float sum_by_sixteen(const float4* quads, int count) {
  Floats<4> partials = floats_of(*quads);
  const int left = (count / 4) - static_cast<int>(threadIdx.x % 16);
#pragma unroll 4
  for (int i = 16; i < left; i += 16) partials = partials + floats_of(quads[i]);
  return fold(partials);
}

// A thread's part in summing a Stage. All that does not change from one sum to the next is worked out
// when it is made, which is best done before the wait.
class StageSummer {
 public:
  RK_DEVICE explicit StageSummer(const Stage& stage) : stage_(stage), count_(pinned(stage.summed)) {
    const bool wide = stage.count > kNarrowWidth;
    const uint32_t pitch = wide ? kPartials : stage.pitch;
    float* rows = shared_floats() + (wide ? stage.rows * stage.pitch : 0);
    const int shift = is_long() ? 4 : 2;
    row_ = pinned(threadIdx.x >> shift);
    row_step_ = pinned(blockDim.x >> shift);
    row_end_ = pinned(((stage.rows - 1) | ((kWarp >> shift) - 1)) + 1);
    first_ = pinned_shared(rows + (row_ * pitch) + (4 * (threadIdx.x - (row_ << shift))));
    step_ = pinned(row_step_ * pitch);
    pad(shared_floats(), stage.pitch, stage.count, stage.padded);
    if (wide) pad(rows, kPartials, stage.segments.value, kPartials);
  }

  // The whole block calls, after a barrier. Some lanes for each row then call deliver(row, total),
  // and so they do for the rows that Stage::rows is rounded up by.
  template <typename Deliver>
  RK_DEVICE void sum(const Deliver& deliver) const {
    if (stage_.count > kNarrowWidth) sum_segments();
    const float* first = first_;
#pragma unroll 1
    for (int row = row_; row < row_end_; row += row_step_, first += step_) {
      const auto* quads = reinterpret_cast<const float4*>(first);
      deliver(row, is_long() ? sum_by_sixteen(quads, count_) : sum_by_four(quads, count_));
    }
  }

 private:
  RK_DEVICE bool is_long() const { return count_ >= kLongStagedRow; }

  // Completes each row with zeros. No term ever lands on them, so once is enough.
  RK_DEVICE void pad(float* first, int pitch, int count, int padded) const {
    if (count == padded) return;
#pragma unroll 1
    for (int row = threadIdx.x / kStageLanes; row < stage_.rows; row += blockDim.x / kStageLanes) {
#pragma unroll 1
      for (int column = count + (threadIdx.x % kStageLanes); column < padded; column += kStageLanes) {
        first[(row * pitch) + column] = 0;
      }
    }
  }

  RK_DEVICE void sum_segments() const {
    const uint32_t last = (stage_.rows * stage_.segments.value) - 1;
    float* sums = shared_floats() + (stage_.rows * stage_.pitch);
#pragma unroll 1
    for (uint32_t unit = threadIdx.x / kStageLanes; unit <= (last | 7); unit += blockDim.x / kStageLanes) {
      const auto [row, segment] = stage_.segments.divide(min(unit, last));
      const float* terms = shared_floats() + (row * stage_.pitch) + (segment * kSegment);
      const float sum = sum_by_four(reinterpret_cast<const float4*>(terms) + (threadIdx.x % kStageLanes), kSegment);
      if (unit <= last) sums[(row * kPartials) + segment] = sum;
    }
    __syncthreads();
  }

  const Stage& stage_;
  int count_;
  int row_;
  int row_step_;
  int row_end_;
  int step_;
  const float* first_;
};

}  // namespace rk::cuda
