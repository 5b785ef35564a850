#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <span>

#include "cuda/runtime/device.h"

namespace rk::cuda {

// Skipped on a machine without a GPU.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "needs a GPU";
  }
};

struct Free {
  void operator()(char* data) const { cudaFree(data); }
};
using DeviceMemory = std::unique_ptr<char, Free>;

inline DeviceMemory upload(std::span<const std::byte> bytes) {
  void* data = nullptr;
  require_success(cudaMalloc(&data, bytes.size()), "allocating");
  require_success(cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyDefault), "uploading");
  return DeviceMemory(static_cast<char*>(data));
}

inline void download(const DeviceMemory& memory, std::span<std::byte> bytes) {
  require_success(cudaMemcpy(bytes.data(), memory.get(), bytes.size(), cudaMemcpyDefault),
                  "downloading");
}

}  // namespace rk::cuda
