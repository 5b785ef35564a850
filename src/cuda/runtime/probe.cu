#include "cuda/runtime/device.h"

namespace rk::cuda {

static __global__ void probe() {}

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace rk::cuda
