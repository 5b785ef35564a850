// Left alone, the compiler moves arithmetic and parameter loads down to their use, which may be
// after the wait for the previous kernel or inside a loop. There a parameter load stalls for 50
// cycles or more. pinned() keeps a value in a register from where it is called.
#pragma once

#include "cuda/chunk.cuh"

namespace rk::cuda {

RK_DEVICE uint32_t pinned(uint32_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

RK_DEVICE int32_t pinned(int32_t value) { return pinned(static_cast<uint32_t>(value)); }

RK_DEVICE int64_t pinned(int64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(value));
#endif
  return value;
}

template <typename Element, int N>
RK_DEVICE Array<Element, N> pinned(const Array<Element, N>& values) {
  return each([](const Element& value) { return pinned(value); }, values);
}

// Tells the compiler what it cannot see of an address that came through assembly or shared memory.
template <typename Element>
RK_DEVICE Element* as_global(Element* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// An address in global memory.
template <typename Element>
RK_DEVICE Element* pinned(Element* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address));
#endif
  return as_global(address);
}

RK_DEVICE float* pinned_shared(float* address) { return shared_at(pinned(shared_offset(address))); }

// The assembler does not see pinned(), and inside a loop recomputes whatever it can from threadIdx,
// however long that takes. It cannot do so for the result of a shuffle. The whole warp calls.
RK_DEVICE uint32_t kept(uint32_t value) {
#ifdef __CUDA_ARCH__
  value = __shfl_sync(~0U, value, threadIdx.x % kWarp);
#endif
  return value;
}

RK_DEVICE int32_t kept(int32_t value) { return kept(static_cast<uint32_t>(value)); }

RK_DEVICE float* kept_shared(float* address) { return shared_at(kept(shared_offset(address))); }

RK_DEVICE Settings pinned(const Settings& settings) {
  const auto pin = [](float value) { return bits_as<float>(pinned(bits_as<uint32_t>(value))); };
  return {pinned(settings.options), pin(settings.eps), pin(settings.mean_factor)};
}

RK_DEVICE uint32_t digest(uint32_t value) { return value; }
RK_DEVICE uint32_t digest(int32_t value) { return value; }
RK_DEVICE uint32_t digest(int64_t value) { return value ^ (value >> 32); }
RK_DEVICE uint32_t digest(const void* address) {
  return digest(reinterpret_cast<int64_t>(address));
}
RK_DEVICE uint32_t digest(const Divisor& divisor) {
  return divisor.value ^ divisor.multiplier ^ divisor.shift;
}
RK_DEVICE uint32_t digest(const Settings& settings) {
  return settings.options ^ bits_as<uint32_t>(settings.eps) ^
         bits_as<uint32_t>(settings.mean_factor);
}
template <typename Part>
RK_DEVICE auto digest(const Part& part) -> decltype(part.digest()) {
  return part.digest();
}

template <typename... Parts>
RK_DEVICE uint32_t digest_of(const Parts&... parts) {
  return (digest(parts) ^ ...);
}

// Waits for the previous kernel, but only once `parts` have been computed. The assembler does not
// see pinned(), and would move the wait up past them.
template <typename... Parts>
RK_DEVICE void wait_with(const Parts&... parts) {
  wait_for_previous_kernel(digest_of(parts...));
}

}  // namespace rk::cuda
