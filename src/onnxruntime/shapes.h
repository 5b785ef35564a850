#pragma once

#include <optional>
#include <string>
#include <vector>

#include "onnxruntime/api.h"

namespace rk::ort {

// A size when the session is created: a number, a symbol, or (with neither) unknown.
struct Dim {
  int64_t size = -1;
  std::string symbol;

  bool known() const { return size >= 0 || !symbol.empty(); }
};

Dim operator*(const Dim& a, const Dim& b);
// The size of an axis along which a and b broadcast. One that is unknown is taken to be the other.
Dim broadcast(const Dim& a, const Dim& b);

using Dims = std::vector<Dim>;

// Shape inference for one node. Its failures are ignored, so kernels validate again.
class Shapes {
 public:
  struct Input {
    ElementType type;
    Dims dims;  // empty for a scalar and for an unknown rank, which ONNX Runtime reports alike
  };

  Shapes(const OrtApi& api, OrtShapeInferContext* node) : api_(api), node_(node) {}

  std::optional<Input> input(size_t index) const;
  // Sets the first output's shape. ONNX Runtime hides which others the node has, and writes out of
  // bounds for one that it lacks. Sets nothing unless every size is known, since a Shape node
  // downstream would be folded to a guess.
  void set_output(ElementType type, const Dims& dims);

 private:
  const OrtApi& api_;
  OrtShapeInferContext* node_;
};

}  // namespace rk::ort
