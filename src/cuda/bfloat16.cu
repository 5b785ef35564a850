#include "cuda/kernels.cuh"

const void* rk::cuda::bfloat16_kernel(Kernel kernel, bool aligned) {
  return kernel_of<BFloat>(kernel, aligned);
}
