#include "cuda/kernels.cuh"

const void* rk::cuda::float16_kernel(Variant variant) { return kernel_of<Half>(variant); }
