#include "core/dtype.h"

#include <array>
#include <ostream>

namespace rk {
namespace {

struct Entry {
  uint8_t code;
  uint8_t bits;
  const char* name;
};

// In the order of DType.
constexpr std::array<Entry, static_cast<size_t>(DType::kOther)> kEntries = {{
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

constexpr Entry kOther = {kDLOpaqueHandle, 8, "an unsupported dtype"};

const Entry& entry(DType type) {
  return type == DType::kOther ? kOther : kEntries[static_cast<size_t>(type)];
}

}  // namespace

DType to_dtype(DLDataType type) {
  for (size_t i = 0; i < kEntries.size() && type.lanes == 1; ++i) {
    if (kEntries[i].code == type.code && kEntries[i].bits == type.bits) {
      return static_cast<DType>(i);
    }
  }
  return DType::kOther;
}

DLDataType to_dlpack(DType type) { return {entry(type).code, entry(type).bits, 1}; }

int size_of(DType type) { return entry(type).bits / 8; }

std::ostream& operator<<(std::ostream& out, DType type) { return out << entry(type).name; }

std::ostream& operator<<(std::ostream& out, DLDataType type) {
  if (to_dtype(type) != DType::kOther) return out << to_dtype(type);
  const int bits = type.bits;
  if (type.lanes == 1 && type.code == kDLInt) return out << "int" << bits;
  if (type.lanes == 1 && type.code == kDLUInt) return out << "uint" << bits;
  if (type.lanes == 1 && type.code == kDLComplex) return out << "complex" << bits;
  return out << "DLPack type " << int{type.code} << " with " << type.lanes << " x " << bits
             << " bits";
}

}  // namespace rk
