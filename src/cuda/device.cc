#include "cuda/device.h"

#include <array>
#include <atomic>

#include "core/error.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  require_success(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

}  // namespace

void require_success(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(RK_DEVICE_ERROR, "CUDA failed while ", what, ": ", cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) {
  require_success(cudaGetDevice(&previous_), "looking for the current GPU");
  if (previous_ == device) return;
  require_success(cudaSetDevice(device), "selecting the tensors' GPU");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) cudaSetDevice(previous_);
}

DeviceInfo device_info(int device) {
  // Twice the multiprocessors, plus one for dependent launch; 0 until it is known.
  static std::array<std::atomic<int>, kMaxDevices> cache;
  require(device < kMaxDevices, "the GPU's index must be below ", kMaxDevices, ", got ", device);
  int packed = cache[device].load(std::memory_order_relaxed);
  if (packed == 0) {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    if (major < 8) {
      fail(RK_UNSUPPORTED, "the GPU must have compute capability 8.0 or newer, got ", major, ".x");
    }
    packed = (2 * attribute(cudaDevAttrMultiProcessorCount, device)) + (major >= 9 ? 1 : 0);
    cache[device].store(packed, std::memory_order_relaxed);
  }
  return {packed / 2, packed % 2 != 0};
}

void launch(const void* kernel, const Geometry& geometry, const void* parameter, int device,
            const rk_context& context) {
  const DeviceGuard guard(device);
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = geometry.grid,
      .blockDim = geometry.threads,
      .dynamicSmemBytes = geometry.shared_bytes + tuning::kPad,
      .stream = static_cast<cudaStream_t>(context.stream),
      .attrs = &dependent,
      .numAttrs = device_info(device).dependent_launch && !tuning::kNoPdl ? 1U : 0U,
  };
  void* parameters[] = {const_cast<void*>(parameter)};
  require_success(cudaLaunchKernelExC(&config, kernel, parameters), "launching a kernel");
}

}  // namespace rk::cuda
