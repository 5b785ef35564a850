// The CUDA runtime as the back end uses it: errors, the current device, and launches.
#pragma once

#include <cuda_runtime_api.h>
#include <ropekit/ropekit.h>

#include <cstddef>
#include <cstdint>

struct CUctx_st;

namespace rk::cuda {

// Throws RK_DEVICE_ERROR unless `status` is cudaSuccess.
void require_success(cudaError_t status, const char* what);

// Makes `device` current for its lifetime. A thread that had no context is left with none.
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

struct alignas(8) DeviceInfo {
  int16_t multiprocessors;
  int16_t shared_kib;  // of one of them
  bool dependent_launch;
};

// An empty kernel, compiled as all the others are.
const void* probe_kernel();

// Cached after the first call.
DeviceInfo device_info(int device);

struct Geometry {
  dim3 grid;
  unsigned threads = 0;
  size_t shared_bytes = 0;
};

// Launches a kernel of one parameter on `device`, which need not be current. The kernel may start
// before its predecessor has finished, so it must call wait_for_previous_kernel() before it touches
// memory.
void launch(const void* kernel, const Geometry& geometry, const void* parameter, int device,
            const rk_context& context);

}  // namespace rk::cuda
