// A Variant of dispatch/variants.h as a type: the one template argument of every kernel.
#pragma once

#include "cuda/device/pdl.cuh"
#include "cuda/device/registers.cuh"
#include "cuda/dispatch/variants.h"

namespace rk::cuda {

template <typename Element, int kVecChannels, int kThreadFragments, Reduce kReduceBy,
          Storage kTable, Storage kWeight, Options kOptions, int kThreads, Options kRequired>
struct Compiled {
  using T = Element;
  static constexpr int kVec = kVecChannels;
  static constexpr int kFragments = kThreadFragments;
  static constexpr Reduce kReduce = kReduceBy;
  static constexpr int kMaxThreads = kThreads;
  static constexpr bool kAnyWeight = kWeight == Storage::kAny;

  static constexpr int kAccessBytes = kVec * sizeof(T);
  // Accesses that fill one Vec. In the qkv kernels each is from another head.
  static constexpr int kPack = kVecSize<T> / kVec;
  // Of a thread in the qkv kernels.
  static constexpr int kHeads = kFragments * kPack;

  // Whether the variant is compiled for any of the options.
  RK_HOST_DEVICE static constexpr bool takes(Options any) { return (kOptions & any) != 0; }

  // The compiler drops the code of every option whose bit this makes a constant.
  RK_DEVICE static Settings settings(const Settings& given) {
    return {(keep_in_register(given.options) & kOptions) | kRequired, given.eps, given.mean_factor};
  }

  // These are constants unless the storage is kAny.
  RK_DEVICE static DType table_dtype(DType given) { return dtype(kTable, given); }
  RK_DEVICE static DType weight_dtype(DType given) { return dtype(kWeight, given); }

 private:
  RK_DEVICE static DType dtype(Storage storage, DType given) {
    if (storage == Storage::kAny) return given;
    return storage == Storage::kSame ? kDType<T> : DType::kFloat32;
  }
};

}  // namespace rk::cuda
