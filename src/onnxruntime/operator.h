// What an operator of the ropekit domain provides. library.cc turns it into ONNX Runtime's terms.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "onnxruntime/attributes.h"
#include "onnxruntime/run.h"
#include "onnxruntime/shapes.h"

namespace rk::ort {

// A node with its attributes read. One kernel serves both devices, and many runs at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void infer(Shapes& shapes) const = 0;
  // Bit i of `outputs` is set if the node has output i.
  virtual void compute(Run& run, uint32_t outputs) const = 0;
};

inline constexpr ElementType kAnyType = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;

struct Operator {
  std::string name;
  size_t inputs = 0;
  uint32_t optional_inputs = 0;  // masks
  uint32_t host_inputs = 0;
  // ONNX Runtime picks a kernel, and so the output types, by one input. Kernels check the others.
  size_t typed_input = 0;
  std::vector<ElementType> types = {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
                                    ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16};
  std::vector<ElementType> outputs;  // kAnyType follows that input; only the first is required
  std::function<std::unique_ptr<Kernel>(const Attributes&)> create;
};

// The attributes that both fused operators have.
inline rk_norm read_norm(const Attributes& attributes) {
  rk_norm norm{.eps = attributes.real("epsilon", 1e-6F)};
  if (attributes.flag("divide")) norm.flags |= uint32_t{RK_NORM_DIVIDE};
  if (attributes.flag("round_before_weight")) norm.flags |= uint32_t{RK_NORM_ROUND_BEFORE_WEIGHT};
  return norm;
}

Operator rope_operator();
Operator rms_norm_operator();
std::vector<Operator> named_operators();

}  // namespace rk::ort
