#include "python/array.h"

#include <functional>
#include <numeric>

#include "python/ndarray.h"
#include "python/outline.h"
#include "python/torch.h"

namespace rk::python {

int64_t Array::count() const {
  return std::accumulate(sizes().begin(), sizes().end(), int64_t{1}, std::multiplies());
}

const Framework* framework_of(nb::handle object) {
  const Torch* torch = Torch::known();
  if (torch != nullptr && torch->is_plain(object)) return torch;
  if (is_numpy(object)) return &numpy();
  torch = Torch::of(object);
  if (torch != nullptr) return torch;
  if (is_cupy(object)) return &cupy();
  return is_outline(object) ? &outlines() : nullptr;
}

const char* dtype_name(DLDataType dtype) {
  const DType type = to_dtype(dtype);
  return type == DType::kOther ? nullptr : dtypes::entry(type).name;
}

std::optional<DLDataType> dtype_named(std::string_view name) {
  for (const dtypes::Entry& entry : dtypes::kEntries) {
    if (name == entry.name) return DLDataType{entry.code, entry.bits, 1};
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
