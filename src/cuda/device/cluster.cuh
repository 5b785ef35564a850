// How the blocks of a cluster hand each other floats, from Hopper on.
#pragma once

#include "cuda/device/ptx.cuh"

namespace rk::cuda {

// An mbarrier at the same place in each block's shared memory, which counts the bytes that arrive.
// Unlike a cluster's barrier it needs no fence, which would wait for every access in flight.
//
// Every block calls expect(), ptx::cluster_arrive() and ptx::cluster_wait() before any sends. It
// must wait() before it exits, unless it expects nothing.
class Mailbox {
 public:
  static constexpr int kBytes = 8;

  RK_DEVICE explicit Mailbox(int smem_offset) : barrier_(ptx::smem() + smem_offset) {}

  RK_DEVICE void expect(int floats) const {
    if (threadIdx.x == 0) ptx::mbarrier_expect(barrier_, floats * sizeof(float));
  }

  // Writes to the place in block `rank` that `to` is in this block.
  RK_DEVICE void send(int rank, float* to, float value) const {
    ptx::store_async(rank, to, value, barrier_);
  }

  RK_DEVICE void wait() const { ptx::mbarrier_wait(barrier_); }

 private:
  char* barrier_;
};

}  // namespace rk::cuda
