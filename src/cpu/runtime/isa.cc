#include "cpu/runtime/isa.h"

#include <atomic>
#include <string>
#include <string_view>

#include "core/error.h"
#include "cpu/cpu.h"

namespace rk::cpu {
namespace {

#define RK_ISA_NAME(isa, unused) #isa,
constexpr std::array kNames{RK_EACH_ISA(RK_ISA_NAME, 0)};
constexpr int kCount = kNames.size();

// A machine that has one set has all that follow it.
int detect_best() noexcept {
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512cd");
  if (!avx2) return 2;
  if (!avx512) return 1;
#endif
  return 0;
}

const int best = detect_best();
std::atomic<int> active = best;

}  // namespace

int active_isa() { return active.load(std::memory_order_relaxed); }

const char* target_name(int index) {
  return index >= 0 && index < kCount - best ? kNames[best + index] : nullptr;
}

void set_target(const char* name) {
  std::string available;
  for (int isa = best; isa < kCount; ++isa) {
    if (name == nullptr || std::string_view(name) == kNames[isa]) {
      active = isa;
      return;
    }
    available.append(isa == best ? "" : ", ").append(kNames[isa]);
  }
  fail(RK_INVALID_VALUE, "the CPU target must be one of ", available, ", got '", name, "'");
}

}  // namespace rk::cpu
