#include "python/outline.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <utility>
#include <vector>

#include "dispatch/run.h"
#include "python/bindings.h"

namespace rk::python {
namespace {

// Each storage gets addresses of its own, more than the C API lets a tensor span.
constexpr int kStorageBits = 56;
// Results take the upper half of the storages in turn. A call has fewer arrays than that.
constexpr uint64_t kArgumentStorages = 32;

struct Outline {
  uint64_t storage;
  uint64_t offset;  // bytes
  DLDataType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // none if contiguous
};

class Outlines final : public Framework {
 public:
  void describe(const char* /*name*/, Array& array) const override {
    auto& outline = nb::cast<Outline&>(array.object);
    const uintptr_t address = ((outline.storage + 1) << kStorageBits) + outline.offset;
    array.tensor = {.data = std::bit_cast<void*>(address),
                    .device = {kDLCPU, 0},
                    .ndim = static_cast<int32_t>(outline.shape.size()),
                    .dtype = outline.dtype,
                    .shape = outline.shape.data(),
                    .strides = outline.strides.empty() ? nullptr : outline.strides.data()};
  }

  nb::object empty_like(const Array& array) const override {
    return empty(&array, array.tensor.dtype, array.sizes());
  }

  nb::object empty(const Array* /*beside*/, DLDataType dtype,
                   std::span<const int64_t> shape) const override {
    static uint64_t results = 0;  // the GIL protects it
    const uint64_t storage = kArgumentStorages + (results++ % kArgumentStorages);
    return nb::cast(Outline{storage, 0, dtype, {shape.begin(), shape.end()}, {}});
  }

  void fill(rk_context& context, DLDevice /*device*/) const override {
    context.errors = check_only_mark(context);
  }
};

}  // namespace

bool is_outline(nb::handle object) { return nb::isinstance<Outline>(object); }

const Framework& outlines() {
  static const Outlines framework;
  return framework;
}

void bind_outline(nb::module_& module) {
  const auto construct = [](Outline* self, uint64_t storage, uint64_t offset,
                            std::string_view dtype, std::vector<int64_t> shape,
                            std::vector<int64_t> strides) {
    const DLDataType other =
        dtype == "uint8" ? DLDataType{kDLUInt, 8, 1} : to_dlpack(DType::kOther);
    const DLDataType type = dtype_named(dtype).value_or(other);
    new (self) Outline{storage, offset, type, std::move(shape), std::move(strides)};
  };
  nb::class_<Outline>(module, "Outline").def("__init__", construct);
}

}  // namespace rk::python
