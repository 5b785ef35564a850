#include "cuda/kernels.cuh"

const void* rk::cuda::bfloat16_kernel(Variant variant) { return kernel_of<BFloat>(variant); }
