#include "cuda/kernels.cuh"

const void* rk::cuda::float32_kernel(Kernel kernel, bool aligned) {
  return kernel_of<float>(kernel, aligned);
}
