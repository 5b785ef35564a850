#include "cuda/runtime/device.h"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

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

thread_local bool follows_own_kernel = false;

DeviceInfo query(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    require_success(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8)
    fail(RK_UNSUPPORTED, "the GPU must have compute capability 8.0 or newer, got ", major, ".x");
  const DeviceGuard guard(device);
  cudaFuncAttributes code = {};
  require_success(cudaFuncGetAttributes(&code, probe_kernel()), "loading code for the GPU");
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), code.ptxVersion >= 90};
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

const DeviceInfo& device_info(int device) {
  static std::array<DeviceInfo, kMaxDevices> infos;
  static std::array<std::atomic<bool>, kMaxDevices> known;
  static std::mutex mutex;
  require(device >= 0 && device < kMaxDevices, "the GPU's index must be below ", kMaxDevices,
          ", got ", device);
  if (!known[device]) {
    const std::lock_guard lock(mutex);
    if (!known[device]) infos[device] = query(device);
    known[device] = true;
  }
  return infos[device];
}

void forget_last_launch() { follows_own_kernel = false; }

void launch(const void* kernel, const LaunchConfig& config, const void* parameter, int device,
            const rk_context& context) {
  const DeviceInfo& info = device_info(device);
  const DeviceGuard guard(device);
  if (config.smem_bytes > kDefaultSmem) {
    // Always the most, so that no other thread's call can lower it before this launch.
    require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         info.smem_per_block),
                    "asking for shared memory");
  }
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed =
      std::exchange(follows_own_kernel, true) || config.overlaps;
  attributes[1].val.clusterDim = {static_cast<unsigned>(config.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t launch_config = {
      .gridDim = dim3(config.blocks_x, config.blocks_y),
      .blockDim = dim3(config.threads),
      .dynamicSmemBytes = static_cast<size_t>(config.smem_bytes),
      .stream = stream_of(context),
      .attrs = attributes,
      .numAttrs = !info.hopper_code           ? 0U
                  : config.cluster_blocks > 0 ? 2U
                                              : 1U,
  };
  void* parameters[] = {const_cast<void*>(parameter)};
  require_success(cudaLaunchKernelExC(&launch_config, kernel, parameters), "launching a kernel");
}

}  // namespace rk::cuda
