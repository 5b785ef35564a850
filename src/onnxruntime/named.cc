// The operators of ropekit/ops.h, under the same names.

#include <algorithm>

#include "onnxruntime/operator.h"

namespace rk::ort {
namespace {

static_assert(RK_OP_MAX_INPUTS <= kMaxInputs && RK_OP_MAX_OUTPUTS <= kMaxOutputs);

template <size_t kSize>
size_t count(const char* const (&names)[kSize]) {
  return std::find(names, names + kSize, nullptr) - names;
}

class Named final : public Kernel {
 public:
  Named(const rk_op_schema& schema, const Attributes& attributes) : schema_(schema) {
    for (const rk_attribute& declared : schema.attributes) {
      if (declared.name == nullptr) break;
      if (const auto given = attributes.find(declared.name, lists_)) attributes_.push_back(*given);
    }
  }

  void infer(Shapes& shapes) const override {
    DLTensor tensors[RK_OP_MAX_INPUTS];
    const DLTensor* inputs[RK_OP_MAX_INPUTS] = {};
    std::vector<int64_t> sizes[RK_OP_MAX_INPUTS];
    Dims first;
    for (size_t i = 0; i < count(schema_.inputs); ++i) {
      const auto input = shapes.input(i);
      if (!input) continue;
      if (i == 0) first = input->dims;
      for (const Dim& dim : input->dims) sizes[i].push_back(dim.size);
      tensors[i] = {.device = {kDLCPU, 0},
                    .ndim = sizes[i].empty() ? RK_UNKNOWN : static_cast<int32_t>(sizes[i].size()),
                    .dtype = to_dlpack(input->type),
                    .shape = sizes[i].data()};
      inputs[i] = &tensors[i];
    }
    const rk_op_args args = arguments(inputs, 1);
    rk_op_answer answer;
    check(rk_op_query(&args, kDLCPU, &answer));
    const rk_op_output& output = answer.outputs[0];
    if (answer.supported != 0) shapes.set_output(to_onnx(output.dtype), dims_of(output, first));
  }

  void compute(Run& run, uint32_t outputs) const override {
    struct Allocation {
      Run& run;
      std::exception_ptr failure;
    } allocation{run};
    const auto allocate = [](void* user, int32_t index, DLDataType, int32_t rank,
                             const int64_t* shape) -> const DLTensor* {
      auto& self = *static_cast<Allocation*>(user);
      try {
        return self.run.allocate(index, {shape, static_cast<size_t>(rank)});
      } catch (...) {
        self.failure = std::current_exception();
        return nullptr;
      }
    };
    for (size_t i = 0; i < RK_OP_MAX_INPUTS; ++i) {
      require((schema_.written_inputs >> i & 1U) == 0 || run.input(i) == nullptr,
              "ONNX inputs are read-only: leave out ", schema_.inputs[i]);
    }
    const rk_op_args args = arguments(run.inputs(), outputs);
    const rk_status status = rk_op_run(&args, allocate, &allocation, run.context());
    if (allocation.failure) std::rethrow_exception(allocation.failure);
    check(status);
  }

 private:
  rk_op_args arguments(const DLTensor* const* inputs, uint32_t outputs) const {
    return {.name = schema_.name,
            .inputs = inputs,
            .input_count = static_cast<int32_t>(count(schema_.inputs)),
            .attributes = attributes_.data(),
            .attribute_count = static_cast<int32_t>(attributes_.size()),
            .outputs = outputs};
  }

  static Dims dims_of(const rk_op_output& output, const Dims& first) {
    Dims dims;
    for (int32_t i = 0; i < output.rank; ++i) {
      Dim& dim = dims.emplace_back(Dim{output.shape[i]});
      if (dim.known() || output.factor[i] == RK_UNKNOWN || first.empty()) continue;
      dim.size = output.factor[i];
      for (size_t axis = 0; axis < first.size(); ++axis) {
        if ((output.axes[i] >> axis & 1U) != 0) dim = dim * first[axis];
      }
    }
    return dims;
  }

  const rk_op_schema& schema_;
  std::vector<rk_attribute> attributes_;
  std::deque<std::vector<int64_t>> lists_;
};

Operator describe(const rk_op_schema& schema) {
  Operator op{.name = schema.name,
              .inputs = count(schema.inputs),
              .optional_inputs = schema.optional_inputs,
              .host_inputs = schema.host_inputs,
              .create = [&schema](const Attributes& attributes) {
                return std::make_unique<Named>(schema, attributes);
              }};
  op.outputs.assign(count(schema.outputs), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  op.outputs[0] = kAnyType;
  if (op.name == "rms_normalization" || op.name == "simplified_layer_normalization") {
    op.typed_input = 1;
  } else if (op.name == "skip_simplified_layer_normalization") {
    op.outputs[3] = kAnyType;
  } else if (op.name == "is_inf" || op.name == "is_nan") {
    op.types = {kAnyType};
    op.outputs[0] = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
  } else if (op.name == "range") {
    op.types.insert(op.types.end(),
                    {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
                     ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64});
  }
  return op;
}

}  // namespace

std::vector<Operator> named_operators() {
  std::vector<Operator> operators;
  for (int32_t i = 0; rk_op_at(i) != nullptr; ++i) operators.push_back(describe(*rk_op_at(i)));
  return operators;
}

}  // namespace rk::ort
