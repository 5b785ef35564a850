#include "cuda/device.h"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <atomic>

#include "core/error.h"

namespace rk::cuda {
namespace {

// The runtime cannot name or restore a context. The driver is looked up, not linked, so that the
// library loads where there is none.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context;
  decltype(&cuCtxSetCurrent) set_context;
};

// Only after a successful call of the runtime, which has then loaded the driver.
const Driver& driver() {
  static const Driver loaded = [] {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    return Driver{reinterpret_cast<decltype(&cuCtxGetCurrent)>(dlsym(library, "cuCtxGetCurrent")),
                  reinterpret_cast<decltype(&cuCtxSetCurrent)>(dlsym(library, "cuCtxSetCurrent"))};
  }();
  return loaded;
}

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
  int current = 0;
  require_success(cudaGetDevice(&current), "looking for the current GPU");
  driver().get_context(&previous_);
  if (previous_ != nullptr && current == device) return;
  require_success(cudaSetDevice(device), "selecting the tensors' GPU");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver().set_context(previous_);
}

DeviceInfo device_info(int device) {
  static std::array<std::atomic<DeviceInfo>, kMaxDevices> cache;  // zeros until they are known
  require(device < kMaxDevices, "the GPU's index must be below ", kMaxDevices, ", got ", device);
  DeviceInfo info = cache[device].load(std::memory_order_relaxed);
  if (info.multiprocessors == 0) {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    if (major < 8) {
      fail(RK_UNSUPPORTED, "the GPU must have compute capability 8.0 or newer, got ", major, ".x");
    }
    // The wait is compiled into code for Hopper on, which a build may lack even on such a GPU.
    const DeviceGuard guard(device);
    cudaFuncAttributes code = {};
    require_success(cudaFuncGetAttributes(&code, probe_kernel()), "loading code for the GPU");
    info = {
        static_cast<int16_t>(attribute(cudaDevAttrMultiProcessorCount, device)),
        static_cast<int16_t>(attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) >> 10),
        code.ptxVersion >= 90};
    cache[device].store(info, std::memory_order_relaxed);
  }
  return info;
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
      .dynamicSmemBytes = geometry.shared_bytes,
      .stream = static_cast<cudaStream_t>(context.stream),
      .attrs = &dependent,
      .numAttrs = device_info(device).dependent_launch ? 1U : 0U,
  };
  void* parameters[] = {const_cast<void*>(parameter)};
  require_success(cudaLaunchKernelExC(&config, kernel, parameters), "launching a kernel");
}

}  // namespace rk::cuda
