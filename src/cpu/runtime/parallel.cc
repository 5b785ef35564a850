#include "cpu/runtime/parallel.h"

#include <atomic>
#include <exception>

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

#include "cpu/runtime/pool.h"

namespace rk::cpu {
namespace {

// A host's threads usually spin between calls, while ours have to be woken.
constexpr int64_t kHostTaskBytes = 128 * kKi;
constexpr int64_t kOwnTaskBytes = 512 * kKi;
// Several tasks for each thread let the others make up for one that starts late.
constexpr int64_t kTasksPerThread = 4;

// Rounds to nearest, keeps subnormals and masks traps for as long as it lives.
class DefaultArithmetic {
 public:
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

#if defined(__x86_64__)
  // <cfenv> would also reload the x87 state, which takes longer than a small call.
  DefaultArithmetic() {
    if ((saved_ & ~_MM_EXCEPT_MASK) != _MM_MASK_MASK) _mm_setcsr(_MM_MASK_MASK);
  }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

struct Tasks {
  void (*task)(const void* closure, int64_t i);
  const void* closure;
  std::atomic_flag failed;
  std::exception_ptr error;

  static void run(void* self, int64_t i) noexcept {
    Tasks& tasks = *static_cast<Tasks*>(self);
    const DefaultArithmetic arithmetic;
    try {
      tasks.task(tasks.closure, i);
    } catch (...) {
      if (!tasks.failed.test_and_set()) tasks.error = std::current_exception();
    }
  }
};

int thread_count(const rk_context& context) {
  return context.threads > 0 ? context.threads : available_cores();
}

}  // namespace

int64_t task_count(const rk_context& context, int64_t bytes) {
  const int64_t most = bytes / (context.parallel_for != nullptr ? kHostTaskBytes : kOwnTaskBytes);
  if (most < 2) return 1;
  const int64_t threads = thread_count(context);
  if (threads == 1 || most < threads) return std::min(most, threads);
  return threads * std::min(most / threads, kTasksPerThread);
}

void run_tasks(const rk_context& context, int64_t count,
               void (*task)(const void* closure, int64_t i), const void* closure) {
  Tasks tasks{.task = task, .closure = closure};
  if (count <= 1 || thread_count(context) == 1) {
    for (int64_t i = 0; i < count; ++i) Tasks::run(&tasks, i);
  } else if (context.parallel_for != nullptr) {
    context.parallel_for(context.pool, count, Tasks::run, &tasks);
  } else {
    run_on_pool(thread_count(context), count, Tasks::run, &tasks);
  }
  if (tasks.error) std::rethrow_exception(tasks.error);
}

}  // namespace rk::cpu
