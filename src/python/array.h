// A Python array seen as a DLTensor, and what the binding needs from the library that made it.
#pragma once

#include <ropekit/ropekit.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/tensor.h"
#include "python/objects.h"

namespace rk::python {

class Framework;

// Left uninitialised until a Framework fills it: a Call holds many and uses few.
struct Array {
  std::span<const int64_t> sizes() const {
    return {tensor.shape, static_cast<size_t>(tensor.ndim)};
  }
  int64_t count() const;

  DLTensor tensor;
  nb::object object;
  nb::object memory;  // what keeps the data alive, where `object` does not
  const Framework* framework;
  bool written;
  std::array<int64_t, kMaxRank> shape;  // for frameworks that do not lend their own
  std::array<int64_t, kMaxRank> strides;
};

class Framework {
 public:
  // Fills array.tensor from array.object, or raises an error that calls it `name`.
  virtual void describe(const char* name, Array& array) const = 0;
  // The same for what the next two have made.
  virtual void describe_new(Array& array) const { describe("the result", array); }
  virtual nb::object empty_like(const Array& array) const = 0;
  // Contiguous, on the device of `beside`. Only NumPy takes null for that.
  virtual nb::object empty(const Array* beside, DLDataType dtype,
                           std::span<const int64_t> shape) const = 0;
  // Sets the stream or the thread pool that the framework is using on `device`.
  virtual void fill(rk_context& context, DLDevice device) const = 0;

 protected:
  ~Framework() = default;
};

const Framework& numpy();

// NumPy, torch, CuPy or outlines; null for any other object. Imports neither torch nor CuPy.
const Framework* framework_of(nb::handle object);

// The names that NumPy, ml_dtypes and torch share, such as "bfloat16". Null for other types.
const char* dtype_name(DLDataType dtype);
std::optional<DLDataType> dtype_named(std::string_view name);

nb::object to_tuple(std::span<const int64_t> values);

}  // namespace rk::python
