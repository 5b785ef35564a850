#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <iosfwd>

#ifdef __CUDACC__
#define RK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RK_HOST_DEVICE inline
#endif

namespace rk {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kOther,
};

DType to_dtype(DLDataType type);
DLDataType to_dlpack(DType type);
int size_of(DType type);

// The three types that the pass computes on.
constexpr bool is_compute_type(DType type) { return type <= DType::kBFloat16; }

std::ostream& operator<<(std::ostream& out, DLDataType type);
std::ostream& operator<<(std::ostream& out, DType type);

}  // namespace rk
