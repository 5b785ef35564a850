// The thread map of the row-norm kernels, and its sums. A lane holds the same kVec columns of every
// 64, so the terms of its partials are its own.
//
//   Reduce::kShuffle   a team of 64 / kVec lanes to a narrow row, and several teams to a block
//   Reduce::kBlock     a block to a wide row, and such a team to each segment
#pragma once

#include "cuda/device/load.cuh"
#include "cuda/device/reduce.cuh"

namespace rk::cuda {

template <typename C>
class RowMap {
  using T = typename C::T;

 public:
  static constexpr bool kWide = C::kReduce == Reduce::kBlock;
  static constexpr int kLanes = kPartials / C::kVec;

  int team;  // of this block's `teams`
  int teams;
  uint32_t row;
  uint32_t token;
  int head;
  int column;  // the thread's first

  RK_DEVICE explicit RowMap(const RowNormParams& params)
      : team(kWide ? 0 : threadIdx.x / kLanes),
        teams(kWide ? 1 : blockDim.x / kLanes),
        row((blockIdx.x * teams) + team),
        column((kWide ? threadIdx.x / kLanes * kSegment : 0) + (threadIdx.x % kLanes * C::kVec)),
        left_(params.width - column) {
    const auto [row_token, row_head] = params.heads.divide(row);
    token = row_token;
    head = row_head;
  }

  // The thread's first column of a token's row, in a tensor whose elements have so many bytes.
  RK_DEVICE char* first(const Tensor32& tensor, int b, int s, int size = sizeof(T)) const {
    return step(step(step(tensor.data, b, s, tensor.strides), head, tensor.strides.head), column,
                size);
  }

  RK_DEVICE bool has(int f) const { return has(f, 0, 0); }
  // Columns from the thread's first to part p of vector i of fragment f.
  RK_DEVICE static int offset(int f, int i = 0, int p = 0) {
    const int stride = kWide ? blockDim.x * 2 * kVecSize<T> : 2 * C::kPack * kPartials;
    return (f * stride) + (((i * C::kPack) + p) * kPartials);
  }

  // From a copy of the row that has zeros up to the last column that any thread holds.
  RK_DEVICE static Fragment load_padded(const char* first, int f) {
    Fragment x;
#pragma unroll
    for (int k = 0; k < 2 * C::kPack; ++k)
      load_part<C::kAccessBytes>(x[k / C::kPack], k % C::kPack,
                                 first + (offset(f, k / C::kPack, k % C::kPack) * int{sizeof(T)}));
    return x;
  }

  // Columns past the row's end are zeros.
  template <bool kAligned = true>
  RK_DEVICE Fragment load(const char* first, int f) const {
    Fragment x = {};
    for_each_part(f, [&](int i, int p) {
      const char* address = first + (offset(f, i, p) * int{sizeof(T)});
      if constexpr (kAligned) {
        load_part<C::kAccessBytes>(x[i], p, address);
      } else {
        x[i] = load_unaligned<T>(address);
      }
    });
    return x;
  }

  // Likewise from an fp32 tensor.
  RK_DEVICE FragmentValues<T> load_floats(const char* first, int f) const {
    constexpr int kSize = sizeof(float);
    Two<Words<kVecSize<T>>> x = {};
    for_each_part(f, [&](int i, int p) {
      load_part<C::kVec * kSize>(x[i], p, first + (offset(f, i, p) * kSize));
    });
    return unpack<float, kVecSize<T>>(x);
  }

  RK_DEVICE RawWeights<C> load_weights(const Settings& settings, const Tensor32& weight,
                                       const char* first, int f) const {
    RawWeights<C> weights;
    weights.load(
        settings, weight.dtype,
        [&](int i, int p, int size) { return first + (offset(f, i, p) * size); },
        [&](int i, int p) { return has(f, i, p); });
    return weights;
  }

  // Stores what a fragment became, in elements of any size.
  template <int kWords>
  RK_DEVICE void store(char* first, int f, const Two<Words<kWords>>& words) const {
    constexpr int kSize = kWords * 4 / kVecSize<T>;
    for_each_part(f, [&](int i, int p) {
      store_part<C::kVec * kSize>(words[i], p, first + (offset(f, i, p) * kSize));
    });
  }

  // Splits the row evenly among its team, in whole Vecs however narrow the accesses above are.
  // Calls visit(columns from the thread's first, whether the row has it). Each Vec stays within the
  // warp that holds it.
  template <typename Visit>
  RK_DEVICE void for_each_vec(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < 2 * C::kFragments; ++k) {
      const int columns = offset(k / 2, k % 2) + (C::kPack > 1 ? column * (C::kPack - 1) : 0);
      visit(columns, columns < left_);
    }
  }

  RK_DEVICE void prefetch(const char* first, int size = sizeof(T)) const {
    for_each_vec([&](int columns, bool present) {
      if (present) ptx::prefetch_l2(first + (columns * size));
    });
  }

 private:
  RK_DEVICE bool has(int f, int i, int p) const { return offset(f, i, p) < left_; }

  template <typename Visit>
  RK_DEVICE void for_each_part(int f, const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < 2 * C::kPack; ++k) {
      if (has(f, k / C::kPack, k % C::kPack)) visit(k / C::kPack, k % C::kPack);
    }
  }

  int left_;  // columns from the thread's first to the row's end
};

// For a narrow row. Fragments must be put in order.
template <typename C, int kSums>
class WarpReduce {
 public:
  RK_DEVICE WarpReduce(const RowNormParams&, const RowMap<C>&, const Settings& settings)
      : settings_(settings) {}

  RK_DEVICE void put(int n, int f, const FragmentValues<typename C::T>& terms) {
#pragma unroll
    for (int k = 0; k < 2 * C::kPack; ++k) {
      const auto part = tabulate<C::kVec>(
          [&](int j) { return terms[k / C::kPack][(k % C::kPack * C::kVec) + j]; });
      partials_[n] = f == 0 && k == 0 ? part : partials_[n] + part;
    }
  }

  RK_DEVICE void finish() {
    totals_ = tabulate<kSums>([&](int n) { return fold(partials_[n]); });
  }
  RK_DEVICE Rms rms() const { return rms_of(totals_[0], settings_); }
  RK_DEVICE float second() const { return totals_[1]; }

 private:
  Settings settings_;
  Array<Floats<C::kVec>, kSums> partials_;
  Floats<kSums> totals_;
};

// For a wide row. The segments' sums go through the start of shared memory, and every warp then
// sums those for itself, which saves a barrier.
template <typename C, int kSums>
class BlockReduce {
 public:
  RK_DEVICE BlockReduce(const RowNormParams& params, const RowMap<C>& map, const Settings& settings)
      : settings_(settings), segments_(params.segments), column_(map.column) {
#pragma unroll
    for (int n = 0; n < kBuffers * kSums; ++n) {
      if (threadIdx.x < pitch() - segments_) sums(n)[segments_ + threadIdx.x] = 0;
    }
  }

  RK_DEVICE void put(int n, int f, const FragmentValues<typename C::T>& terms) {
    const float sum = fold_segment(terms);
    const uint32_t segment = (column_ + RowMap<C>::offset(f)) / kSegment;
    if (column_ % kSegment == 0 && segment < segments_) sums(n)[segment] = sum;
  }

  RK_DEVICE void finish() {
    __syncthreads();
    const auto read = [&](uint32_t first) {
      return tabulate<kSums>([&](int n) {
        const float2 pair = reinterpret_cast<const float2*>(sums(n) + first)[threadIdx.x % kWarp];
        return Floats<2>{pair.x, pair.y};
      });
    };
    auto partials = read(0);
#pragma unroll 1
    for (uint32_t first = kPartials; first < segments_; first += kPartials)
      partials = partials + read(first);
    totals_ = tabulate<kSums>([&](int n) { return fold(partials[n]); });
    if (kBuffers > 1) buffer_ ^= kSums;
  }

  RK_DEVICE Rms rms() const { return rms_of(totals_[0], settings_); }
  RK_DEVICE float second() const { return totals_[1]; }

 private:
  // In a gradient, a warp may start the next row while another still reads this one's sums.
  static constexpr int kBuffers = kSums;

  RK_DEVICE uint32_t pitch() const { return (segments_ + kPartials - 1) / kPartials * kPartials; }
  RK_DEVICE float* sums(int n) const {
    return reinterpret_cast<float*>(ptx::smem()) + ((buffer_ + n) * pitch());
  }

  Settings settings_;
  uint32_t segments_;
  uint32_t column_;
  int buffer_ = 0;
  Floats<kSums> totals_;
};

template <typename C, int kSums>
using RowReduce = std::conditional_t<RowMap<C>::kWide, BlockReduce<C, kSums>, WarpReduce<C, kSums>>;

}  // namespace rk::cuda
