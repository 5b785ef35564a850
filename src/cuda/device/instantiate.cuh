// How a kernel's file compiles its variants of dispatch/variants.h. CMake compiles each such file
// once for each compute type, which it names RK_DTYPE.
#pragma once

#include <utility>

#include "cuda/device/compiled.cuh"

namespace rk::cuda {

template <Kernel kKernel>
struct KernelTemplate;

template <Kernel kKernel, DType kType, size_t kIndex>
const void* instantiate() {
  using T = std::conditional_t<kType == DType::kFloat32, float,
                               std::conditional_t<kType == DType::kFloat16, Half, BFloat>>;
  constexpr Variant kV = variants_of(kType)[kIndex];
  if constexpr (kV.kernel == kKernel) {
    return KernelTemplate<kKernel>::template code<
        Compiled<T, kV.vec, kV.fragments, kV.reduce, kV.table, kV.weight, kV.options,
                 kV.max_threads, kV.required>>();
  }
  return nullptr;
}

template <Kernel kKernel, DType kType, size_t... kIndices>
const void* code_at(size_t index, std::index_sequence<kIndices...>) {
  static const void* const codes[] = {instantiate<kKernel, kType, kIndices>()...};
  return codes[index];
}

template <Kernel kKernel, DType kType>
const void* kernel_code(size_t index) {
  return code_at<kKernel, kType>(index, std::make_index_sequence<variants_of(kType).size()>());
}

}  // namespace rk::cuda

#define RK_INSTANTIATE(kind, kernel)                    \
  template <>                                           \
  struct KernelTemplate<Kernel::kind> {                 \
    template <typename C>                               \
    static const void* code() {                         \
      return reinterpret_cast<const void*>(&kernel<C>); \
    }                                                   \
  };                                                    \
  template const void* kernel_code<Kernel::kind, DType::RK_DTYPE>(size_t)
