#include "core/dtype.h"

#include <ostream>

namespace rk {

std::ostream& operator<<(std::ostream& out, DType type) { return out << dtypes::entry(type).name; }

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
