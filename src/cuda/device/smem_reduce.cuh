// Sums of rows of any width in the qkv kernels. Threads write their terms to shared memory, as a
// SmemLayout describes it, and a few lanes for each row read them back in the order of summation.
// Rows of idle threads hold garbage, and so do their totals.
#pragma once

#include "cuda/device/reduce.cuh"

namespace rk::cuda {

RK_DEVICE float* smem_floats() { return reinterpret_cast<float*>(ptx::smem()); }

RK_DEVICE Floats<4> load_float4(const float* address) {
  const float4 quad = *reinterpret_cast<const float4*>(address);
  return {quad.x, quad.y, quad.z, quad.w};
}

// The sum of a padded narrow row, by four lanes, which all get it. The whole warp calls. A lane has
// four of every 16 partials, and `terms` points to its first.
RK_DEVICE float sum_by_four(const float* terms, int count) {
  const auto sixty_four = [&] {
    return tabulate<4>([&](int i) { return load_float4(terms + (16 * i)); });
  };
  Array<Floats<4>, 4> partials = sixty_four();
  if (count > kPartials) {
#pragma unroll 1
    for (terms += kPartials, count -= kPartials; count >= kPartials;
         terms += kPartials, count -= kPartials) {
      partials = partials + sixty_four();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (count <= 16 * i) break;
      if (count > (16 * i) + (4 * static_cast<int>(threadIdx.x % 4)))
        partials[i] = partials[i] + load_float4(terms + (16 * i));
    }
  }
  const Floats<4> sums = each([](float low, float high) { return transpose_add(low, high, 2); },
                              partials[0] + partials[1], partials[2] + partials[3]);
  float sum = transpose_add(sums[0], sums[1], 1) + transpose_add(sums[2], sums[3], 1);
  sum += from_lane(sum, 1);
  return sum + from_lane(sum, 2);
}

// The same by 16 lanes, each with four of the partials. It takes more instructions in all, but
// keeps the block waiting less for a long row.
RK_DEVICE float sum_by_sixteen(const float* terms, int count) {
  Floats<4> partials = load_float4(terms);
  const int left = count - (4 * static_cast<int>(threadIdx.x % 16));
#pragma unroll 4
  for (int i = kPartials; i < left; i += kPartials) partials = partials + load_float4(terms + i);
  return fold(partials);
}

template <typename C, int kSums>
class SmemReduce {
  using T = typename C::T;

 public:
  RK_DEVICE SmemReduce(const QkvParams& params, const HeadMap<C>& map, const Settings& settings)
      : smem_(params.smem[map.operand]), map_(map), settings_(settings) {
    if (!settings.has(kNorm)) return;
    const int team = smem_.team_threads.divide(threadIdx.x).quotient;
    const int first_row = map.active ? team * smem_.team_rows : 0;
    // Across heads, a head's columns follow those of the heads before it.
    const int before = kMayCross && smem_.total_step == 0 ? map.head * smem_.term_step : 0;
    float* terms = smem_floats() + (first_row * smem_.terms.pitch);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Swapping neighbouring float4s in every other team and half of the partials ends bank
      // conflicts. No sum changes, since their partials are added to each other.
      const int column = before + (is_presummed() ? 0 : map.vectors[i] * C::kVec);
      const int swap = C::kVec == 8 ? smem_.swizzle * ((team ^ (column / 32)) & 1) : 0;
      terms_[i] = keep_smem_address(terms + column + swap);
    }
    totals_ = keep_smem_address(smem_floats() + smem_.totals + (2 * first_row));

    summed_row_ = keep_in_register(threadIdx.x >> smem_.lane_shift);
    const int lane = threadIdx.x - (summed_row_ << smem_.lane_shift);
    summed_ = keep_smem_address(smem_floats() + smem_.last.start +
                                (summed_row_ * smem_.last.pitch) + (4 * lane));
    if (!smem_.pads) return;
    pad(smem_.terms);
    if (smem_.is_wide()) pad(smem_.last);
  }

  RK_DEVICE void prepare_loop() {
    terms_ = {keep_across_loop(terms_[0]), keep_across_loop(terms_[1])};
    totals_ = keep_across_loop(totals_);
    summed_row_ = keep_across_loop(summed_row_);
    summed_ = keep_across_loop(summed_);
  }

  RK_DEVICE void put(int n, int f, const FragmentValues<T>& terms) const {
    if constexpr (C::kVec == kVecSize<T>) {
      if (is_presummed()) {
        const float sum = fold_segment(terms);
        if (map_.active && map_.has_head(f) && map_.index == 0) terms_[0][offset(n, f)] = sum;
        return;
      }
    }
#pragma unroll
    for (int p = 0; p < C::kPack; ++p) {
      const int h = (f * C::kPack) + p;
      const bool wanted = map_.active && (!kMayCross || map_.has_head(h));
      put_vector(wanted, terms_[0] + offset(n, h), terms[0], p);
      put_vector(wanted, terms_[1] + offset(n, h), terms[1], p);
    }
  }

  RK_DEVICE void finish() const {
    __syncthreads();
    if (smem_.is_wide()) sum_segments();
    const int rows_at_once = blockDim.x >> smem_.lane_shift;
    const int count = smem_.last.padded;
    const float* terms = summed_;
#pragma unroll 1
    for (int row = summed_row_; row < smem_.warp_rows;
         row += rows_at_once, terms += rows_at_once * smem_.last.pitch) {
      const float sum =
          smem_.lane_shift == 2 ? sum_by_four(terms, count) : sum_by_sixteen(terms, count);
      Rms& total = reinterpret_cast<Rms*>(smem_floats() + smem_.totals)[row];
      if (kRootsOnce) {
        total = rms_of(sum, settings_);
      } else {
        total.value = sum;
      }
    }
    __syncthreads();
  }

  RK_DEVICE Rms rms(int h) const {
    return kRootsOnce ? *total(h) : rms_of(total(h)->value, settings_);
  }
  RK_DEVICE float second(int h) const { return total(h)[1].value; }

  RK_DEVICE static void sync_head() { __syncthreads(); }

 private:
  // Whether a norm may span heads.
  static constexpr bool kMayCross = C::takes(kWeightPerHead);
  // The lanes that sum a row also take its root, which keeps the block waiting longer, if that
  // spares each thread several.
  static constexpr bool kRootsOnce = C::kPack > 1 && kSums == 1;

  RK_DEVICE bool is_presummed() const { return kMayCross && smem_.presummed; }

  RK_DEVICE const Rms* total(int h) const {
    return reinterpret_cast<const Rms*>(totals_) +
           (kMayCross ? map_.clamped(h) * smem_.total_step : h * kSums);
  }

  RK_DEVICE int offset(int n, int h) const {
    return (n * smem_.terms.pitch) + (h * smem_.term_step);
  }

  RK_DEVICE static void put_vector(bool wanted, float* at, const Values<T>& terms, int p) {
    ptx::store_smem_if<(C::kVec < 4 ? C::kVec : 4)>(wanted, at, &terms[p * C::kVec]);
    if constexpr (C::kVec == 8)
      ptx::store_smem_if<4>(wanted, ptx::smem_at<float>(ptx::smem_offset(at) ^ sizeof(float4)),
                            &terms[4]);
  }

  // Zeroes the columns where no term ever lands.
  RK_DEVICE void pad(const SmemRows& rows) const {
#pragma unroll 1
    for (int row = threadIdx.x / 4; row < smem_.rows; row += blockDim.x / 4) {
#pragma unroll 1
      for (int column = rows.count + (threadIdx.x % 4); column < rows.padded; column += 4)
        smem_floats()[rows.start + (row * rows.pitch) + column] = 0;
    }
  }

  // The first step for wide rows.
  RK_DEVICE void sum_segments() const {
    const uint32_t last = (smem_.rows * smem_.segments.value) - 1;
#pragma unroll 1
    for (uint32_t unit = threadIdx.x / 4; unit <= (last | 7); unit += blockDim.x / 4) {
      const auto [row, segment] = smem_.segments.divide(min(unit, last));
      const float* terms = smem_floats() + (row * smem_.terms.pitch) + (segment * kSegment);
      const float sum = sum_by_four(terms + (4 * (threadIdx.x % 4)), kSegment);
      if (unit <= last) smem_floats()[smem_.last.start + (row * smem_.last.pitch) + segment] = sum;
    }
    __syncthreads();
  }

  const SmemLayout& smem_;
  const HeadMap<C>& map_;
  Settings settings_;
  Two<float*> terms_;  // where the first head's two vectors go
  float* totals_;
  int summed_row_;  // the first that this thread helps to sum
  float* summed_;
};

template <typename C, int kSums>
using HeadReduce = std::conditional_t<C::kReduce == Reduce::kShuffle, ShuffleReduce<C, kSums>,
                                      SmemReduce<C, kSums>>;

}  // namespace rk::cuda
