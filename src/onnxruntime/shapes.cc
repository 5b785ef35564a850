#include "onnxruntime/shapes.h"

#include <algorithm>
#include <memory>

namespace rk::ort {
namespace {

// Equal symbols promise equal sizes, so a derived size is named after its expression.
Dim expression(const Dim& a, const char* operation, const Dim& b) {
  if (!a.known() || !b.known()) return {};
  const auto text = [](const Dim& d) { return d.size >= 0 ? std::to_string(d.size) : d.symbol; };
  return {.symbol = std::string("(").append(text(a) + operation + text(b) + ")")};
}

}  // namespace

Dim operator+(const Dim& a, const Dim& b) {
  if (a.size < 0 || b.size < 0) return expression(a, "+", b);
  int64_t sum = 0;
  return __builtin_add_overflow(a.size, b.size, &sum) ? Dim{} : Dim{sum};
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.size == 1) return b;
  if (a.size < 0 || b.size < 0) return expression(a, "*", b);
  int64_t product = 0;
  return __builtin_mul_overflow(a.size, b.size, &product) ? Dim{} : Dim{product};
}

std::optional<Shapes::Input> Shapes::input(size_t index) const {
  size_t count = 0;
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.ShapeInferContext_GetInputCount(node_, &count));
  if (index >= count ||
      !succeeded(api_, api_.ShapeInferContext_GetInputTypeShape(node_, index, &info)) ||
      info == nullptr) {
    return std::nullopt;
  }
  Input input{};
  size_t rank = 0;
  check(api_, api_.GetTensorElementType(info, &input.type));
  if (input.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED) return std::nullopt;
  check(api_, api_.GetDimensionsCount(info, &rank));
  std::vector<int64_t> sizes(rank);
  std::vector<const char*> symbols(rank, "");
  check(api_, api_.GetDimensions(info, sizes.data(), rank));
  check(api_, api_.GetSymbolicDimensions(info, symbols.data(), rank));
  for (size_t i = 0; i < rank; ++i) input.dims.push_back({sizes[i], symbols[i]});
  return input;
}

void Shapes::set_output(size_t index, ElementType type, const Dims& dims) {
  if (dims.empty() || !std::ranges::all_of(dims, &Dim::known)) return;
  std::vector<int64_t> sizes;
  std::vector<const char*> symbols;
  for (const Dim& dim : dims) {
    sizes.push_back(dim.size);
    symbols.push_back(dim.symbol.c_str());
  }
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.CreateTensorTypeAndShapeInfo(&info));
  const std::shared_ptr<OrtTensorTypeAndShapeInfo> owner(info, api_.ReleaseTensorTypeAndShapeInfo);
  check(api_, api_.SetTensorElementType(info, type));
  check(api_, api_.SetDimensions(info, sizes.data(), sizes.size()));
  check(api_, api_.SetSymbolicDimensions(info, symbols.data(), symbols.size()));
  // Fails for an output that the node leaves out.
  succeeded(api_, api_.ShapeInferContext_SetOutputTypeShape(node_, index, info));
}

}  // namespace rk::ort
