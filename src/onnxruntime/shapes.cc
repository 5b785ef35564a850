#include "onnxruntime/shapes.h"

#include <algorithm>
#include <memory>

namespace rk::ort {

Dim operator*(const Dim& a, const Dim& b) {
  if (a.size == 1) return b;
  if (!a.known() || !b.known()) return {};
  if (a.size >= 0 && b.size >= 0) {
    int64_t product = 0;
    return __builtin_mul_overflow(a.size, b.size, &product) ? Dim{} : Dim{product};
  }
  // Equal symbols promise equal sizes, so a product is named after its factors.
  const auto text = [](const Dim& d) { return d.size >= 0 ? std::to_string(d.size) : d.symbol; };
  return {.symbol = std::string("(").append(text(a) + ")*(" + text(b) + ")")};
}

Dim broadcast(const Dim& a, const Dim& b) {
  const bool b_decides = !a.known() || (b.known() && a.size == 1) || (b.size >= 0 && b.size != 1);
  return b_decides ? b : a;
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

void Shapes::set_output(ElementType type, const Dims& dims) {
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
  check(api_, api_.ShapeInferContext_SetOutputTypeShape(node_, 0, info));
}

}  // namespace rk::ort
