// Every instruction that has to be written in PTX, and the barriers against the optimiser.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define RK_DEVICE __device__ __forceinline__

namespace rk::cuda::ptx {

// Programmatic dependent launch, which pdl.cuh explains. Both are nothing before Hopper.
// The wait is the same whatever `needed` is, but ptxas has to compute that first.
RK_DEVICE void grid_dependency_wait([[maybe_unused]] uint32_t needed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 1; @p griddepcontrol.wait; @!p griddepcontrol.wait; }" ::
          "r"(needed)
      : "memory");
#endif
}

RK_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Never faults, whatever the address.
RK_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// nvcc may otherwise widen a factor early, and then multiply in 64 bits with five instructions.
RK_DEVICE int64_t multiply_wide(int32_t a, int32_t b) {
  int64_t product;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// The same, added to an address in global memory.
template <typename Byte>
RK_DEVICE Byte* step_global(Byte* address, int32_t count, int32_t stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The launch's dynamic shared memory.
RK_DEVICE char* smem() {
  extern __shared__ __align__(128) char dynamic_smem[];
  return dynamic_smem;
}

RK_DEVICE uint32_t smem_offset(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

template <typename Element>
RK_DEVICE Element* smem_at(uint32_t offset) {
  return static_cast<Element*>(__cvta_shared_to_generic(offset));
}

// nvcc 13.0 splits some aligned stores through an address from assembly into single words.
template <int N>
RK_DEVICE void store_global(void* address, const uint32_t* words) {
  if constexpr (N == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

// Stores N floats if `wanted`. With a branch around the stores, nvcc would move the work for them
// there too, and then repeat it afterwards.
template <int N>
RK_DEVICE void store_smem_if(bool wanted, float* address, const float* values) {
#define RK_STORE(instruction, ...)                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared" instruction \
               "; }" ::"r"(uint32_t{wanted}),                                   \
               "r"(smem_offset(address)), __VA_ARGS__                           \
               : "memory")
  if constexpr (N == 1) RK_STORE(".f32 [%1], %2", "f"(values[0]));
  if constexpr (N == 2) RK_STORE(".v2.f32 [%1], {%2, %3}", "f"(values[0]), "f"(values[1]));
  if constexpr (N == 4)
    RK_STORE(".v4.f32 [%1], {%2, %3, %4, %5}", "f"(values[0]), "f"(values[1]), "f"(values[2]),
             "f"(values[3]));
#undef RK_STORE
}

// Starts to copy 16 bytes from global to shared memory, or unless `present` to write zeros.
RK_DEVICE void cp_async_or_zero(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_offset(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

RK_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups of copies are unfinished.
template <int kPending>
RK_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// c += a * b on tensor cores, for matrices of 16 x 16 and 16 x 8 that a warp holds.
template <bool kBFloat>
RK_DEVICE void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define RK_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kBFloat) {
    RK_MMA("bf16");
  } else {
    RK_MMA("f16");
  }
#undef RK_MMA
}

// A cluster's instructions, which Mailbox explains. No kernel that uses them is launched
// before Hopper.
#if __CUDA_ARCH__ >= 900
#define RK_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define RK_HOPPER_ASM(...) __trap()
#endif

RK_DEVICE void cluster_arrive() { RK_HOPPER_ASM("barrier.cluster.arrive.relaxed;" :: : "memory"); }
RK_DEVICE void cluster_wait() { RK_HOPPER_ASM("barrier.cluster.wait;" :: : "memory"); }

// Makes an mbarrier whose first phase ends when so many bytes have arrived.
RK_DEVICE void mbarrier_expect(void* barrier, uint32_t bytes) {
  RK_HOPPER_ASM(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(smem_offset(barrier)),
      "r"(bytes) : "memory");
}

RK_DEVICE void mbarrier_wait(void* barrier) {
  for (uint32_t done = 0; done == 0;) {
    RK_HOPPER_ASM(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, "
        "p; }" : "=r"(done) : "r"(smem_offset(barrier)) : "memory");
  }
}

RK_DEVICE void store_async(uint32_t rank, float* to, float value, void* barrier) {
  RK_HOPPER_ASM(
      "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], %3, [b]; }" ::"r"(
          smem_offset(to)),
      "r"(smem_offset(barrier)), "r"(rank), "r"(__float_as_uint(value)) : "memory");
}

#undef RK_HOPPER_ASM

// 1 / x within one unit in the last place, for a normal x whose reciprocal is normal.
RK_DEVICE float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The same value, but nvcc no longer knows where it came from, and so cannot compute it later.
RK_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename Element>
RK_DEVICE Element* opaque_global(Element* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace rk::cuda::ptx
