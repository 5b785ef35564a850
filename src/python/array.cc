#include "python/array.h"

#include <functional>
#include <numeric>

#include "python/ndarray.h"
#include "python/torch.h"

namespace rk::python {
namespace {

struct NamedType {
  const char* name;
  DLDataType dtype;
};

constexpr auto kTypes = std::to_array<NamedType>({
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float32", {kDLFloat, 32, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"float64", {kDLFloat, 64, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int32", {kDLInt, 32, 1}},
    {"int64", {kDLInt, 64, 1}},
    {"uint8", {kDLUInt, 8, 1}},
    {"bool", {kDLBool, 8, 1}},
});

}  // namespace

int64_t Array::count() const {
  return std::accumulate(sizes().begin(), sizes().end(), int64_t{1}, std::multiplies());
}

const Framework* framework_of(nb::handle object) {
  const Torch* torch = Torch::known();
  if (torch != nullptr && torch->is_plain(object)) return torch;
  if (is_numpy(object)) return &numpy();
  torch = Torch::find();
  if (torch != nullptr && torch->is_tensor(object)) return torch;
  return is_cupy(object) ? &cupy() : nullptr;
}

const char* dtype_name(DLDataType dtype) {
  for (const NamedType& type : kTypes) {
    if (type.dtype.code == dtype.code && type.dtype.bits == dtype.bits) return type.name;
  }
  return nullptr;
}

std::optional<DLDataType> dtype_named(std::string_view name) {
  for (const NamedType& type : kTypes) {
    if (name == type.name) return type.dtype;
  }
  return std::nullopt;
}

nb::object to_tuple(std::span<const int64_t> values) {
  nb::object tuple = checked(PyTuple_New(std::ssize(values)));
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return tuple;
}

}  // namespace rk::python
