// What a launch does to the kernels and the thread around it. This file is compiled for Hopper too,
// whatever the library is built for.
#include <cuda.h>
#include <dlfcn.h>

#include <ropekit/ropekit.hpp>
#include <thread>
#include <vector>

#include "gpu.h"

namespace rk::cuda {
namespace {

constexpr int kWidth = 128;

// Lets the next kernel start, and only much later writes what that one reads.
__global__ void fill_after_release(float* x, float value) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const int64_t start = clock64(); clock64() - start < 400'000;) {
  }
  x[threadIdx.x] = value;
}

class Launch : public OnGpu {
 protected:
  // With eps 0, y is the sign of a constant x.
  static void normalise(const DeviceMemory& x, const DeviceMemory& y, cudaStream_t stream) {
    const ropekit::Tensor in(x.get(), ropekit::kFloat32, {kWidth}, {}, ropekit::cuda(0));
    const ropekit::Tensor out(y.get(), ropekit::kFloat32, {kWidth}, {}, ropekit::cuda(0));
    ropekit::rms_norm({.x = in, .out = out}, {.stream = stream});
  }

  std::vector<float> values_ = std::vector<float>(kWidth, 2);
};

TEST_F(Launch, ReadsNothingStaleBehindAKernelThatReleasesEarly) {
  const DeviceMemory x = upload(std::as_bytes(std::span(values_)));
  const DeviceMemory y = upload(std::as_bytes(std::span(values_)));
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  for (int i = 0; i < 100; ++i) {
    const float sign = i % 2 == 0 ? -1 : 1;
    fill_after_release<<<1, kWidth, 0, stream>>>(reinterpret_cast<float*>(x.get()), 2 * sign);
    normalise(x, y, stream);
    download(y, std::as_writable_bytes(std::span(values_)));
    ASSERT_EQ(values_, std::vector<float>(kWidth, sign)) << "launch " << i;
  }
  cudaStreamDestroy(stream);
}

TEST_F(Launch, LeavesAFreshThreadWithoutAContext) {
  const DeviceMemory x = upload(std::as_bytes(std::span(values_)));
  const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxGetCurrent"));
  CUcontext context = nullptr;
  std::thread([&] {
    normalise(x, x, nullptr);
    ropekit::check();
    get_context(&context);
  }).join();
  EXPECT_EQ(context, nullptr);
  download(x, std::as_writable_bytes(std::span(values_)));
  EXPECT_EQ(values_, std::vector<float>(kWidth, 1));
}

}  // namespace
}  // namespace rk::cuda
