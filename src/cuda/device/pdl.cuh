// Programmatic dependent launch. From Hopper on, a kernel may start while the one before it still
// runs; launch() decides whether it does. Before its wait it may compute and prefetch, but must not
// read or write, not even weights.
#pragma once

#include "cuda/device/ptx.cuh"

namespace rk::cuda {

// Waits until the previous kernel's writes are visible. With `releases`, the next kernel may then
// start; otherwise it starts when this one's blocks have exited. `needed` is computed before the
// wait.
RK_DEVICE void wait_for_previous_kernel(bool releases = true, uint32_t needed = 0) {
  ptx::grid_dependency_wait(needed);
  if (releases) ptx::launch_dependents();
}

}  // namespace rk::cuda
