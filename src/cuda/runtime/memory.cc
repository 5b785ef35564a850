// What operators need of a stream besides launches.
#include "core/error.h"
#include "cuda/cuda.h"
#include "cuda/runtime/device.h"

namespace rk::cuda {

bool is_capturing(int device, const rk_context& context) {
  const DeviceGuard guard(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require_success(cudaStreamIsCapturing(stream_of(context), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void read_back(void* host, const void* data, size_t bytes, int device, const rk_context& context) {
  const DeviceGuard guard(device);
  require_success(cudaMemcpyAsync(host, data, bytes, cudaMemcpyDefault, stream_of(context)),
                  "reading a scalar");
  require_success(cudaStreamSynchronize(stream_of(context)), "reading a scalar");
}

void* allocate(size_t bytes, int device, const rk_context& context) {
  const DeviceGuard guard(device);
  void* data = nullptr;
  require_success(cudaMallocAsync(&data, bytes, stream_of(context)), "allocating a dense copy");
  return data;
}

void deallocate(void* data, int device, const rk_context& context) noexcept {
  guarded("freeing a dense copy", [&] {
    const DeviceGuard guard(device);
    cudaFreeAsync(data, stream_of(context));
  });
}

}  // namespace rk::cuda
