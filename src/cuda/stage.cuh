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
#ifdef __CUDA_ARCH__
  // nvcc 13.0 forgets that a pinned address is aligned, and would store its words one by one.
  if constexpr (kCount == 4) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared_offset(at)),
                 "f"(terms[first]), "f"(terms[first + 1]), "f"(terms[first + 2]),
                 "f"(terms[first + 3])
                 : "memory");
    return;
  }
#endif
  store_nth<4 * kCount>(pack<float>(terms), first / kCount, at);
}

// The other half of the same 32 bytes of shared memory.
RK_DEVICE float* other_quad(float* quad) { return shared_at(shared_offset(quad) ^ 16); }

RK_DEVICE Floats<4> floats_of(const float4 quad) { return {quad.x, quad.y, quad.z, quad.w}; }

// The sum of a narrow row, padded as a Stage's are. The whole warp calls, and each four lanes get
// their total. A lane has a quad of every 16 partials, of which `quads` is the first.
RK_DEVICE float sum_by_four(const float4* quads, int count) {
  const auto read = [&](int i) { return floats_of(quads[i * kStageLanes]); };
  Array<Floats<4>, 4> partials = {read(0), read(1), read(2), read(3)};
  if (count > kPartials) {
#pragma unroll 1
    for (quads += kPartials / 4, count -= kPartials; count >= kPartials;
         quads += kPartials / 4, count -= kPartials) {
      partials = partials + Array<Floats<4>, 4>{read(0), read(1), read(2), read(3)};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (count <= 16 * i) break;
      if (count > (16 * i) + (4 * static_cast<int>(threadIdx.x % kStageLanes)))
        partials[i] = partials[i] + read(i);
    }
  }

  const Floats<4> sums = each([](float low, float high) { return trade(low, high, 2); },
                              partials[0] + partials[1], partials[2] + partials[3]);
  float sum = trade(sums[0], sums[1], 1) + trade(sums[2], sums[3], 1);
  sum += from_lane(sum, 1);
  return sum + from_lane(sum, 2);
}

// The same with 16 lanes, each with one quad of the partials. It takes more instructions in all,
// but keeps the block waiting less for a long row.
RK_DEVICE float sum_by_sixteen(const float4* quads, int count) {
  Floats<4> partials = floats_of(*quads);
  const int left = (count / 4) - static_cast<int>(threadIdx.x % 16);
#pragma unroll 4
  for (int i = 16; i < left; i += 16) partials = partials + floats_of(quads[i]);
  return fold(partials);
}

RK_DEVICE void pad_rows(const StagedRows& rows, int count) {
#pragma unroll 1
  for (int row = threadIdx.x / kStageLanes; row < count; row += blockDim.x / kStageLanes) {
#pragma unroll 1
    for (int column = rows.count + (threadIdx.x % kStageLanes); column < rows.padded;
         column += kStageLanes) {
      shared_floats()[rows.start + (row * rows.pitch) + column] = 0;
    }
  }
}

// The first step for wide rows.
RK_DEVICE void sum_segments(const Stage& stage) {
  const uint32_t last = (stage.rows * stage.segments.value) - 1;
#pragma unroll 1
  for (uint32_t unit = threadIdx.x / kStageLanes; unit <= (last | 7);
       unit += blockDim.x / kStageLanes) {
    const auto [row, segment] = stage.segments.divide(min(unit, last));
    const float* terms = shared_floats() + (row * stage.terms.pitch) + (segment * kSegment);
    const float sum =
        sum_by_four(reinterpret_cast<const float4*>(terms) + (threadIdx.x % kStageLanes), kSegment);
    if (unit <= last) shared_floats()[stage.last.start + (row * stage.last.pitch) + segment] = sum;
  }
  __syncthreads();
}

// A thread's part in summing a Stage. It pads the rows, where no term ever lands, when it is made.
class StageSummer {
 public:
  RK_DEVICE explicit StageSummer(const Stage& stage)
      : stage_(stage), row_(pinned(threadIdx.x >> stage.lane_shift)) {
    const uint32_t lane = threadIdx.x - (row_ << stage.lane_shift);
    first_ =
        pinned_shared(shared_floats() + stage.last.start + (row_ * stage.last.pitch) + (4 * lane));
    if (!stage.pads) return;
    pad_rows(stage.terms, stage.rows);
    if (stage.is_wide()) pad_rows(stage.last, stage.rows);
  }

  RK_DEVICE void keep() {
    row_ = kept(row_);
    first_ = kept_shared(first_);
  }

  // The whole block calls, after a barrier. Some lanes for each of Stage::warp_rows then call
  // deliver(row, total).
  template <typename Deliver>
  RK_DEVICE void sum(const Deliver& deliver) const {
    if (stage_.is_wide()) sum_segments(stage_);
    const int step = blockDim.x >> stage_.lane_shift;
    const int count = stage_.last.padded;
    const float* first = first_;
#pragma unroll 1
    for (int row = row_; row < stage_.warp_rows; row += step, first += step * stage_.last.pitch) {
      const auto* quads = reinterpret_cast<const float4*>(first);
      deliver(row,
              stage_.lane_shift == 2 ? sum_by_four(quads, count) : sum_by_sixteen(quads, count));
    }
  }

 private:
  const Stage& stage_;
  uint32_t row_;
  float* first_;
};

}  // namespace rk::cuda
