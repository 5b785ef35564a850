#include "cuda/kernels.cuh"

const void* rk::cuda::float32_kernel(Variant variant) { return kernel_of<float>(variant); }
