#pragma once

#include <array>
#include <span>

#include "onnxruntime/api.h"

namespace rk::ort {

inline constexpr size_t kMaxInputs = 11;
inline constexpr size_t kMaxOutputs = 4;

using Shape = std::span<const int64_t>;

inline Shape shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

// Prints as [2, 3].
struct Sizes {
  Shape shape;
};
std::ostream& operator<<(std::ostream& stream, const Sizes& sizes);

// One execution of a node: its tensors as DLTensors, and ONNX Runtime's stream and thread pool.
class Run {
 public:
  // `errors` is null on the CPU. `host_inputs` masks the inputs that stay in host memory.
  Run(const OrtApi& api, OrtKernelContext* node, rk_error_sink* errors, uint32_t host_inputs);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // Null if the node leaves it out.
  const DLTensor* input(size_t index) const { return inputs_[index]; }
  const DLTensor* const* inputs() const { return inputs_.data(); }
  const DLTensor* allocate(size_t index, Shape shape);

  const rk_context* context() const { return &context_; }
  bool on_gpu() const { return context_.errors != nullptr; }

 private:
  DLTensor describe(const OrtValue* value, bool on_device) const;
  static void parallel_for(void* run, int64_t count, void (*task)(void*, int64_t), void* closure);

  const OrtApi& api_;
  OrtKernelContext* node_;
  rk_context context_{};
  std::array<const DLTensor*, kMaxInputs> inputs_{};
  std::array<DLTensor, kMaxInputs + kMaxOutputs> tensors_;
};

}  // namespace rk::ort
