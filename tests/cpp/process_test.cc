// The library inside somebody else's process: its threads, forks and floating-point settings.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <string>
#include <thread>

#include "layer.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ropekit::testing {
namespace {

constexpr int kThreads = 8;
constexpr int64_t kParallelTokens = 256;

template <typename Body>
void on_threads(const Body& body) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) threads.emplace_back(body, i);
}

TEST(Threads, ShareThePoolWhileTheInstructionSetChanges) {
  const Layer layer(kParallelTokens);
  const std::vector<float> expected = layer.run({.threads = 1});
  on_threads([&](int index) {
    for (int round = 0; round < 10; ++round) {
      EXPECT_EQ(rk_set_cpu_target(rk_cpu_target_name(round % 3)), RK_OK);
      EXPECT_TRUE(same_bits(layer.run({.threads = index}), expected));
    }
  });
  EXPECT_EQ(rk_set_cpu_target(nullptr), RK_OK);
}

TEST(Threads, EachHasItsOwnLastError) {
  on_threads([](int index) {
    Layer layer(1);
    layer.positions[0] = 1000 + index;
    for (int round = 0; round < 100; ++round) {
      EXPECT_THROW(layer.run(), Error);
      std::this_thread::yield();
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, std::to_string(1000 + index), rk_last_error());
    }
  });
}

TEST(Fork, TheChildWorksEvenIfThePoolWasBusy) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer's allocator may be locked in the child";
#endif
  const Layer layer(kParallelTokens);
  const std::vector<float> expected = layer.run({.threads = 4});
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) layer.run({.threads = 4});
  });
  for (int round = 0; round < 20; ++round) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(60);
      _exit(same_bits(layer.run({.threads = 4}), expected) ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}

// Sets flush-to-zero and upward rounding, and returns the control word without its sticky flags.
uint64_t disturb_floating_point(bool set) {
  if (set) std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  if (set) _mm_setcsr(_mm_getcsr() | 0x8040);
  return _mm_getcsr() & ~0x3FU;
#elif defined(__aarch64__)
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  if (set) asm volatile("msr fpcr, %0" : : "r"(control |= 1U << 24));
  return control;
#else
  return std::fegetround();
#endif
}

TEST(FloatingPoint, TheHostsModesChangeNoBitAndAreKept) {
  for (const float scale : {1e-40F, 1.0F}) {
    const Layer layer(kParallelTokens, scale);
    const std::vector<float> expected = layer.run({.threads = 1});
    ASSERT_EQ(std::fpclassify(expected[0]), scale < 1 ? FP_SUBNORMAL : FP_NORMAL);
    // New threads inherit the modes, as the workers of a host's pool would.
    const rk_parallel_for spawn = [](void*, int64_t count, auto task, void* closure) {
      for (int64_t i = 0; i < count; ++i) std::jthread(task, closure, i).join();
    };
    std::jthread([&] {
      const uint64_t modes = disturb_floating_point(true);
      for (int32_t i = 0; rk_cpu_target_name(i) != nullptr; ++i) {
        rk_set_cpu_target(rk_cpu_target_name(i));
        for (const rk_context& context : {rk_context{.threads = 1}, rk_context{.threads = 4},
                                          rk_context{.parallel_for = spawn, .threads = 4}}) {
          EXPECT_TRUE(same_bits(layer.run(context), expected)) << rk_cpu_target_name(i);
          EXPECT_EQ(disturb_floating_point(false), modes);
        }
      }
    }).join();
  }
  rk_set_cpu_target(nullptr);
}

}  // namespace
}  // namespace ropekit::testing
