// Calling code that is compiled once for each instruction set. A file named *_simd.cc has this
// form:
//
//   #include <hwy/highway.h>          // and every other header, before the marker
//   HWY_BEFORE_NAMESPACE();
//   namespace rk::cpu::RK_ISA {
//   void scale(float* data) { ... }   // lambdas that use vectors need HWY_ATTR
//   }
//   HWY_AFTER_NAMESPACE();
//
// In namespace rk::cpu, RK_DECLARE_PER_ISA(void scale(float* data)) declares every copy, and
// RK_DISPATCH(scale)(data) calls the one in use.
#pragma once

#include <array>

// Best first.
#if defined(__x86_64__)
#define RK_EACH_ISA(APPLY, ...) \
  APPLY(avx512, __VA_ARGS__) APPLY(avx2, __VA_ARGS__) APPLY(baseline, __VA_ARGS__)
#elif defined(__aarch64__)
#define RK_EACH_ISA(APPLY, ...) APPLY(neon, __VA_ARGS__)
#else
#define RK_EACH_ISA(APPLY, ...) APPLY(baseline, __VA_ARGS__)
#endif

#define RK_ISA_DECLARATION(isa, ...) \
  namespace isa {                    \
  __VA_ARGS__;                       \
  }
#define RK_ISA_ADDRESS(isa, function) &::rk::cpu::isa::function,

#define RK_DECLARE_PER_ISA(...) RK_EACH_ISA(RK_ISA_DECLARATION, __VA_ARGS__)
#define RK_PER_ISA(function) (std::array{RK_EACH_ISA(RK_ISA_ADDRESS, function)})
#define RK_DISPATCH(function) (RK_PER_ISA(function)[::rk::cpu::active_isa()])

namespace rk::cpu {

// An index into RK_PER_ISA.
int active_isa();

}  // namespace rk::cpu
