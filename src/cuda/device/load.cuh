// Loads weights and table entries, which may have any compute type. A warp stalls at the first use
// of a load, so loading them and widening them to floats are separate steps.
#pragma once

#include "cuda/device/head_map.cuh"
#include "cuda/device/norm.cuh"
#include "cuda/device/rope.cuh"
#include "cuda/device/token.cuh"

namespace rk::cuda {

// N elements as loaded. A constant dtype leaves only its own code and registers.
template <int N>
class RawVec {
 public:
  // In parts of kLength elements. Part p is at address_of(p, bytes of an element), if present(p).
  template <int kLength, typename AddressOf, typename Present>
  RK_DEVICE void load(DType dtype, const AddressOf& address_of, const Present& present) {
    const auto load_parts = [&](auto element) {
#pragma unroll
      for (int p = 0; p < N / kLength; ++p) {
        if (present(p))
          load_part<kLength * sizeof element>(words_, p, address_of(p, sizeof element));
      }
    };
    dtype == DType::kFloat32 ? load_parts(uint32_t{}) : load_parts(uint16_t{});
  }

  template <int kLength, typename AddressOf>
  RK_DEVICE void load(DType dtype, const AddressOf& address_of) {
    load<kLength>(dtype, address_of, [](int) { return true; });
  }

  RK_DEVICE static RawVec ones(DType dtype) {
    const uint32_t word =
        with_type(dtype, [](auto element) { return pack<decltype(element)>(Floats<2>{1, 1})[0]; });
    RawVec raw;
    raw.words_ = tabulate<N>([&](int) { return word; });
    return raw;
  }

  // The elements, again and again until there are kCount.
  template <int kCount>
  RK_DEVICE Floats<kCount> values(DType dtype) const {
    const Floats<N> once =
        with_type(dtype, [&](auto element) { return unpack<decltype(element), N>(words_); });
    return tabulate<kCount>([&](int i) { return once[i % N]; });
  }

 private:
  Words<N> words_ = {};
};

// A fragment's weights. Where there are none they are ones, which change no value. Each vector has
// N of them, loaded in parts of kLength.
template <typename C, int N = kVecSize<typename C::T>, int kLength = C::kVec>
class RawWeights {
 public:
  // Part p of vector i is at address_of(i, p, bytes of an element), if present(i, p).
  template <typename AddressOf, typename Present>
  RK_DEVICE void load(const Settings& settings, DType dtype, const AddressOf& address_of,
                      const Present& present) {
    dtype_ = C::weight_dtype(dtype);
    // Only ones that are constants. When ptxas 13.0 spills copies of a computed word that a wide
    // load may overwrite, it loses some of them.
    if (!C::kAnyWeight) vectors_ = {RawVec<N>::ones(dtype_), RawVec<N>::ones(dtype_)};
    if (!settings.has(kWeighted)) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      vectors_[i].template load<kLength>(
          dtype_, [&](int p, int size) { return address_of(i, p, size); },
          [&](int p) { return present(i, p); });
    }
  }

  RK_DEVICE FragmentValues<typename C::T> values(const Settings& settings) const {
    constexpr int kCount = kVecSize<typename C::T>;
    if (C::kAnyWeight && !settings.has(kWeighted))
      return tabulate<2>([](int) { return tabulate<kCount>([](int) { return 1.0F; }); });
    return with_unit_offset(
        settings, tabulate<2>([&](int i) { return vectors_[i].template values<kCount>(dtype_); }));
  }

 private:
  DType dtype_;
  Two<RawVec<N>> vectors_;
};

// The weights of a thread's heads in the qkv kernels: one set for all, unless kWeightPerHead.
template <typename C>
class HeadWeights {
 public:
  RK_DEVICE void load(const HeadMap<C>& map, const Settings& settings, const Tensor32& weight) {
    if (!C::takes(kNorm)) return;
    const char* first = map.first(weight, bytes(weight));
#pragma unroll
    for (int f = 0; f < kSets; ++f) {
      const auto address_of = [&](int i, int p, int size) {
        return map.to_head(
            i == 0 ? first : step(first, map.vectors[1] - map.vectors[0], C::kVec * size),
            (f * C::kPack) + p, weight.strides.head);
      };
      sets_[f].load(settings, weight.dtype, address_of, [](int, int) { return true; });
    }
  }

  RK_DEVICE FragmentValues<typename C::T> values(const Settings& settings, int f) const {
    return sets_[f % kSets].values(settings);
  }

 private:
  static constexpr bool kPerHead = C::takes(kWeightPerHead);
  static constexpr int kSets = kPerHead ? C::kFragments : 1;

  RK_DEVICE static int bytes(const Tensor32& weight) {
    return C::kVec * element_size(C::weight_dtype(weight.dtype));
  }

  Array<RawWeights<C, (kPerHead ? C::kPack : 1) * C::kVec>, kSets> sets_;
};

// The cosines and sines of a rotated fragment, in two runs of columns. Those are adjacent if pairs
// are read from the two halves, and lie half a table apart if each vector holds whole pairs.
template <typename C>
class TableLoader {
  using T = typename C::T;

 public:
  RK_DEVICE TableLoader(const HeadMap<C>& map, const Settings& settings, const TableParams& table) {
    const bool apart = C::kVec > 1 && settings.has(kReadInterleaved);
    column_ = map.index * (apart ? kRun : C::kVec);
    gap_ = apart ? map.layout.rotated_fragments * kRun : kRun;
    first_ = keep_in_register(step(table.cos.data, column_, element_size(dtype(table))));
  }

  RK_DEVICE void load(const QkvParams& params, const Settings& settings, int b,
                      const TokenIndex& token) {
    const TableParams& table = params.table;
    if (token.action != Action::kRotate) return;
    const char* const cos =
        step(first_, b, settings.has(kMultiAxis) ? 0 : token.rows[0], table.cos.strides);
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const int shift = side > 0 && settings.has(kFullWidthTable) ? params.pass.rotation.pairs : 0;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        RawVec<C::kVec>& raw = entries_[which][side];
        const char* const first = cos + (which * table.to_sin);
        if (settings.has(kMultiAxis)) {
          raw.template load<1>(dtype(table), [&](int k, int size) {
            const int columns = (k / kRun * gap_) + (k % kRun);
            const uint32_t row = token.row_of(params.pass.positions, column_ + columns);
            return step(first, row, table.cos.strides.token) + ((columns + shift) * size);
          });
        } else {
          raw.template load<kRun>(dtype(table), [&](int run, int size) {
            return first + (((run * gap_) + shift) * size);
          });
        }
      }
    }
  }

  RK_DEVICE auto rope(const QkvParams& params, const Settings& settings, Action action) const {
    const auto values = [&](int which) {
      return tabulate<kSides>([&](int side) {
        return entries_[which][side].template values<kVecSize<T>>(dtype(params.table));
      });
    };
    return Rope<T, C::kVec, kSides>(settings, params.pass.rotation, action, values(0), values(1));
  }

 private:
  static constexpr int kRun = C::kVec > 1 ? C::kVec / 2 : 1;
  static constexpr int kSides = C::takes(kFullWidthTable) ? 2 : 1;

  RK_DEVICE static DType dtype(const TableParams& table) { return C::table_dtype(table.cos.dtype); }

  int column_;
  int gap_;  // columns from the first run to the second
  const char* first_;
  Two<Array<RawVec<C::kVec>, kSides>> entries_;
};

}  // namespace rk::cuda
