// The rms of each token of a projection, summed in the order of a pass.
#pragma once

#include "cuda/device/cluster.cuh"
#include "cuda/device/smem_reduce.cuh"

namespace rk::cuda {

// Part `part` of `words` from kCount elements of a row, starting at `column`. It is left alone from
// `end` on. With kAligned they are adjacent, aligned, and all before the end or all past it.
template <bool kAligned, int kSize, int kCount, int kWords>
RK_DEVICE void load_run(Words<kWords>& words, int part, const char* row, int64_t stride, int column,
                        int end) {
  if constexpr (kAligned) {
    if (column < end) load_part<kCount * kSize>(words, part, step(row, column, kSize));
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column + i < end)
        load_part<kSize>(words, (part * kCount) + i, row + ((column + i) * stride * kSize));
    }
  }
}

// A thread loads a batch of fragments at a time. The block leaves for each token a row of shared
// memory, with the partials of a narrow row or the sums of a wide one's segments, which every warp
// then sums for itself. With kClusters, the blocks of a cluster may each take some of the tokens.
template <typename T, bool kAligned, bool kClusters>
class TokenSums {
 public:
  RK_DEVICE TokenSums(const ProjectParams& params, int rank)
      : params_(params), rank_(is_shared() ? rank : 0), mailbox_(params.mailboxes) {
    const SmemRows& sums = params.sums;
#pragma unroll 1
    for (int column = sums.count + (threadIdx.x % 16); column < sums.padded; column += 16) {
      if (threadIdx.x / 16 < params.tokens) row(threadIdx.x / 16)[column] = 0;
    }
    if (is_shared()) mailbox_.expect(params.tokens * sums.count);
  }

  RK_DEVICE void load(int batch) {
    is_narrow() ? load_narrow(batch * kNarrowTokens) : load_wide(batch * kBatch * kTeams);
  }

  RK_DEVICE void add(int batch) const {
    is_narrow() ? add_narrow(batch * kNarrowTokens) : add_wide(batch * kBatch * kTeams);
  }

  // The whole block calls, after the last batch.
  RK_DEVICE void finish() const {
    __syncthreads();
    if (is_shared()) mailbox_.wait();
  }

  // The whole warp calls, with one token for each four lanes.
  RK_DEVICE Rms rms(int token, const Settings& settings) const {
    return rms_of(sum_by_four(row(token) + (4 * (threadIdx.x % 4)), params_.sums.padded), settings);
  }

 private:
  static constexpr int kBatch = ProjectParams::kSumFragments;
  static constexpr int kWarps = ProjectParams::kWarps;
  // A narrow row takes a warp, with two of every 64 columns to each lane.
  static constexpr int kTrips = kNarrowWidth / kPartials;
  static constexpr int kRowFragments = kTrips / kVecSize<T>;
  static constexpr int kNarrowTokens = kWarps * kBatch / kRowFragments;
  // A segment of a wide one takes a team of lanes.
  static constexpr int kLanes = kPartials / kVecSize<T>;
  static constexpr int kTeams = kWarps * kWarp / kLanes;

  RK_DEVICE int hidden() const { return params_.projection.hidden; }
  RK_DEVICE bool is_narrow() const { return hidden() <= kNarrowWidth; }
  RK_DEVICE bool is_shared() const { return kClusters && params_.sum_blocks > 1; }
  RK_DEVICE float* row(int token) const {
    return smem_floats() + params_.sums.start + (token * params_.sums.pitch);
  }

  RK_DEVICE void load_narrow(int first_token) {
    const int64_t stride = kAligned ? 1 : params_.projection.x.channel;
    const int column = threadIdx.x % kWarp * 2;
#pragma unroll
    for (int f = 0; f < kBatch; f += kRowFragments) {
      const int token = first_token + (f / kRowFragments * kWarps) + (threadIdx.x / kWarp);
      if (token >= params_.tokens) break;
      const char* first =
          keep_in_register(params_.x_rows[token] + (column * stride * int{sizeof(T)}));
      const int end = keep_in_register(hidden() - column);  // or nvcc would save 16 comparisons
#pragma unroll
      for (int trip = 0; trip < kTrips; ++trip) {
        constexpr int kParts = kVecSize<T> / 2;
        Vec& vec = x_[f + (trip / kParts / 2)][trip / kParts % 2];
        if (trip % kParts == 0) vec = {};
        load_run<kAligned, sizeof(T), 2>(vec, trip % kParts, first, stride, trip * kPartials, end);
      }
    }
  }

  RK_DEVICE void add_narrow(int first_token) const {
#pragma unroll
    for (int f = 0; f < kBatch; f += kRowFragments) {
      const int token = first_token + (f / kRowFragments * kWarps) + (threadIdx.x / kWarp);
      if (token >= params_.tokens) break;
      Floats<2> partials = {};
#pragma unroll
      for (int k = 0; k < 2 * kTrips; ++k) {
        const int v = k / kVecSize<T>;
        const float value = unpack<T>(x_[f + (v / 2)][v % 2])[k % kVecSize<T>];
        partials[k % 2] += value * value;
      }
      store_part<8>(pack<float>(partials), 0,
                    reinterpret_cast<char*>(row(token) + (threadIdx.x % kWarp * 2)));
    }
  }

  // The segments of this block's tokens are counted on, and each team takes one for each fragment.
  RK_DEVICE FastDivmod::Result token_and_segment(int first, int f) const {
    const auto [own, segment] =
        params_.segments.divide(first + (f * kTeams) + (threadIdx.x / kLanes));
    return {kClusters ? (own * params_.sum_blocks) + rank_ : own, segment};
  }

  RK_DEVICE bool has_fragment(int first, int f) const {
    return first + (f * kTeams) < params_.block_segments;
  }

  RK_DEVICE void load_wide(int first) {
#pragma unroll
    for (int f = 0; f < kBatch; ++f) {
      if (!has_fragment(first, f)) break;
      const auto [token, segment] = token_and_segment(first, f);
      const char* x = params_.x_rows[token % kMaxProjectedTokens];
      x_[f] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column =
            (segment * kSegment) + (i * kPartials) + (threadIdx.x % kLanes * kVecSize<T>);
        load_run<kAligned, sizeof(T), kVecSize<T>>(x_[f][i], 0, x, params_.projection.x.channel,
                                                   column, token < params_.tokens ? hidden() : 0);
      }
    }
  }

  RK_DEVICE void add_wide(int first) const {
#pragma unroll
    for (int f = 0; f < kBatch; ++f) {
      const float sum = fold_segment(unpack<T>(x_[f]) * unpack<T>(x_[f]));
      const auto [token, segment] = token_and_segment(first, f);
      const int lane = threadIdx.x % kLanes;
      if (token < params_.tokens && lane < params_.sum_blocks) {
        float* to = row(token) + segment;
        is_shared() ? mailbox_.send(lane, to, sum) : void(*to = sum);
      }
      if (!has_fragment(first, f + 1)) break;
    }
  }

  const ProjectParams& params_;
  int rank_;
  Mailbox mailbox_;
  Array<Fragment, kBatch> x_;
};

}  // namespace rk::cuda
