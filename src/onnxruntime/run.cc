#include "onnxruntime/run.h"

namespace rk::ort {

std::ostream& operator<<(std::ostream& stream, const Sizes& sizes) {
  stream << '[';
  for (size_t i = 0; i < sizes.shape.size(); ++i) stream << (i > 0 ? ", " : "") << sizes.shape[i];
  return stream << ']';
}

Run::Run(const OrtApi& api, OrtKernelContext* node, rk_error_sink* errors, uint32_t host_inputs)
    : api_(api),
      node_(node),
      context_{.parallel_for = parallel_for, .pool = this, .errors = errors} {
  if (on_gpu()) check(api, api.KernelContext_GetGPUComputeStream(node, &context_.stream));
  size_t count = 0;
  check(api, api.KernelContext_GetInputCount(node, &count));
  for (size_t i = 0; i < count; ++i) {
    const OrtValue* value = nullptr;
    check(api, api.KernelContext_GetInput(node, i, &value));
    if (value == nullptr) continue;
    tensors_[i] = describe(value, on_gpu() && (host_inputs >> i & 1U) == 0);
    inputs_[i] = &tensors_[i];
  }
}

const DLTensor* Run::allocate(size_t index, Shape shape) {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(node_, index, shape.data(), shape.size(), &value));
  require(value != nullptr, "with these inputs the node must have output ", index);
  return &(tensors_[kMaxInputs + index] = describe(value, on_gpu()));
}

DLTensor Run::describe(const OrtValue* value, bool on_device) const {
  ElementType type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  const void* data = nullptr;
  DLDevice device{kDLCPU, 0};
  check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  check(api_, api_.GetTensorData(value, &data));
  if (on_device) {
    const OrtMemoryInfo* memory = nullptr;
    device.device_type = kDLCUDA;
    check(api_, api_.GetTensorMemoryInfo(value, &memory));
    check(api_, api_.MemoryInfoGetId(memory, &device.device_id));
  }
  return {.data = const_cast<void*>(data),
          .device = device,
          .ndim = static_cast<int32_t>(rank),
          .dtype = to_dlpack(type),
          .shape = const_cast<int64_t*>(shape)};
}

void Run::parallel_for(void* run, int64_t count, void (*task)(void*, int64_t), void* closure) {
  const auto& self = *static_cast<const Run*>(run);
  auto call = [=](size_t i) { task(closure, static_cast<int64_t>(i)); };
  const auto trampoline = [](void* f, size_t i) { (*static_cast<decltype(call)*>(f))(i); };
  check(self.api_, self.api_.KernelContext_ParallelFor(self.node_, trampoline, count, 0, &call));
}

}  // namespace rk::ort
