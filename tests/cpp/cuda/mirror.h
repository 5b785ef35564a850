// Buffers in host memory and copies of them on the GPU, for running one call on both.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "gpu.h"
#include "random_problem.h"

namespace rk::cuda {

using Bytes = std::vector<std::byte>;

// Calls body(span) with the elements, if they are of a compute type.
template <typename Body>
void with_elements(DType dtype, Bytes& bytes, const Body& body) {
  const auto as = [&]<typename T>(T) {
    body(std::span(reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)));
  };
  if (dtype == DType::kFloat32) as(float{});
  if (dtype == DType::kFloat16) as(__half{});
  if (dtype == DType::kBFloat16) as(__nv_bfloat16{});
}

class Mirror {
 public:
  std::vector<char*> host;
  std::vector<char*> device;

  // Values are finite, so that no NaN's payload is compared.
  Mirror(const std::vector<Buffer>& buffers, std::mt19937& random) : buffers_(buffers) {
    for (const Buffer& buffer : buffers) {
      const int size = size_of(buffer.dtype);
      Bytes& bytes = contents_.emplace_back(buffer.elements * size);
      for (int64_t i = 0; i < buffer.elements && !buffer.indices.empty(); ++i)
        std::memcpy(&bytes[i * size], &buffer.indices[i], size);
      with_elements(buffer.dtype, bytes, [&](auto elements) {
        for (size_t i = 0; i < elements.size(); ++i) elements[i] = buffer.value(i, random);
      });
      host.push_back(reinterpret_cast<char*>(bytes.data()));
      device.push_back(memory_.emplace_back(upload(bytes)).get());
    }
  }

  void expect_same() {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      Bytes actual(contents_[i].size());
      download(memory_[i], actual);
      if (buffers_[i].is_weight_gradient) {
        expect_near(buffers_[i].dtype, actual, contents_[i]);
      } else {
        ASSERT_EQ(std::ranges::mismatch(actual, contents_[i]).in1 - actual.begin(), actual.size())
            << "buffer " << i << " differs at this byte";
      }
    }
  }

 private:
  // The order of a weight gradient's sum is each kernel's own.
  static void expect_near(DType dtype, Bytes& actual, const Bytes& expected) {
    with_elements(dtype, actual, [&]<typename T>(std::span<T> elements) {
      for (size_t i = 0; i < elements.size(); ++i) {
        const float wanted = reinterpret_cast<const T*>(expected.data())[i];
        ASSERT_NEAR(elements[i], wanted,
                    1e-3F + (std::abs(wanted) * (sizeof(T) == 4 ? 1e-5F : 8e-3F)))
            << i;
      }
    });
  }

  const std::vector<Buffer>& buffers_;
  std::vector<Bytes> contents_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace rk::cuda
