#include "cuda/kernels.cuh"

const void* rk::cuda::float16_kernel(Kernel kernel, bool aligned) {
  return kernel_of<Half>(kernel, aligned);
}
