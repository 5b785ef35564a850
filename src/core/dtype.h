#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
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

// In the header, because a one-token call spends most of its time on checks that use them.
namespace dtypes {

struct Entry {
  uint8_t code;
  uint8_t bits;
  const char* name;
};

// In the order of DType.
inline constexpr std::array<Entry, static_cast<size_t>(DType::kOther)> kEntries = {{
    {kDLFloat, 32, "float32"},
    {kDLFloat, 16, "float16"},
    {kDLBfloat, 16, "bfloat16"},
    {kDLFloat, 64, "float64"},
    {kDLFloat8_e4m3fn, 8, "float8_e4m3fn"},
    {kDLFloat8_e4m3fnuz, 8, "float8_e4m3fnuz"},
    {kDLFloat8_e5m2, 8, "float8_e5m2"},
    {kDLFloat8_e5m2fnuz, 8, "float8_e5m2fnuz"},
    {kDLInt, 16, "int16"},
    {kDLInt, 32, "int32"},
    {kDLInt, 64, "int64"},
    {kDLBool, 8, "bool"},
}};

inline constexpr Entry kOther = {kDLOpaqueHandle, 8, "an unsupported dtype"};

inline const Entry& entry(DType type) {
  return type == DType::kOther ? kOther : kEntries[static_cast<size_t>(type)];
}

}  // namespace dtypes

inline DType to_dtype(DLDataType type) {
  for (size_t i = 0; i < dtypes::kEntries.size() && type.lanes == 1; ++i) {
    if (dtypes::kEntries[i].code == type.code && dtypes::kEntries[i].bits == type.bits) {
      return static_cast<DType>(i);
    }
  }
  return DType::kOther;
}

inline DLDataType to_dlpack(DType type) {
  return {dtypes::entry(type).code, dtypes::entry(type).bits, 1};
}

inline int size_of(DType type) { return dtypes::entry(type).bits / 8; }

// The three types that the pass computes on.
constexpr bool is_compute_type(DType type) { return type <= DType::kBFloat16; }

// The two that it quantises to.
constexpr bool is_fp8(DType type) {
  return type == DType::kFloat8E4M3FN || type == DType::kFloat8E5M2;
}

std::ostream& operator<<(std::ostream& out, DLDataType type);
std::ostream& operator<<(std::ostream& out, DType type);

}  // namespace rk
