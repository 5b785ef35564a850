// The CUDA runtime as the back end uses it: errors, the current device, and launches.
#pragma once

#include <cuda_runtime_api.h>
#include <ropekit/ropekit.h>

#include <cstdint>

struct CUctx_st;

namespace rk::cuda {

// Throws RK_DEVICE_ERROR unless `status` is cudaSuccess.
void require_success(cudaError_t status, const char* what);

inline cudaStream_t stream_of(const rk_context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

// Makes `device` current for its lifetime, and then leaves the thread with the context that it had,
// or with none. Going back by cudaSetDevice() would create a context on GPU 0 for a fresh thread.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUctx_st* previous_ = nullptr;
  bool switched_ = false;
};

inline constexpr int kMaxDevices = 64;

// Bytes of shared memory that a block gets without asking, and that the system adds to each.
inline constexpr int kDefaultSmem = 48 << 10;
inline constexpr int kReservedSmem = 1 << 10;

struct DeviceInfo {
  int multiprocessors = 0;
  int smem_per_sm = 0;
  int smem_per_block = 0;
  // Whether the code that this build runs on the device has clusters and the wait of
  // device/pdl.cuh. Code for Ampere runs on Hopper too, and has neither.
  bool hopper_code = false;
};

// Cached after the first call.
const DeviceInfo& device_info(int device);

// An empty kernel that is compiled as all others are.
const void* probe_kernel();

struct LaunchConfig {
  int blocks_x = 1;
  int blocks_y = 1;
  int threads = 0;
  int64_t smem_bytes = 0;
  // Whether the kernel may start early behind the caller's last one. That gains a microsecond or
  // two if that one releases it, but costs 0.2 to 0.4 if not, and most kernels do not.
  bool overlaps = false;
  int cluster_blocks = 0;  // along x; 0 for no clusters
};

// Says that the next launch on this thread follows a kernel of the caller's, not one of ours.
void forget_last_launch();

// Launches a kernel of one parameter on `device`, which need not be current. The kernel may start
// before its predecessor has finished, so it must call wait_for_previous_kernel().
void launch(const void* kernel, const LaunchConfig& config, const void* parameter, int device,
            const rk_context& context);

}  // namespace rk::cuda
