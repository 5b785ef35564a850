#include "cpu/runtime/pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace rk::cpu {
namespace {

struct Job {
  void (*task)(void* closure, int64_t i);
  void* closure;
  int64_t count;
  int openings;  // how many more workers may join; under the pool's mutex
  std::atomic<int> workers = 0;
  std::atomic<int64_t> next = 0;

  void drain() {
    for (int64_t i = next++; i < count; i = next++) task(closure, i);
  }
};

class Pool {
 public:
  // The caller works too, so a job ends even if every worker is busy with another.
  void run(Job& job) {
    {
      const std::lock_guard lock(mutex_);
      grow(job.openings);
      open_.push_back(&job);
    }
    opened_.notify_one();
    job.drain();
    std::unique_lock lock(mutex_);
    std::erase(open_, &job);
    lock.unlock();
    // The last tasks usually end sooner than a sleeping caller would wake.
    for (int i = 0; i < kYields && job.workers != 0; ++i) std::this_thread::yield();
    lock.lock();
    left_.wait(lock, [&] { return job.workers == 0; });
  }

 private:
  static constexpr int kYields = 200;

  void grow(int size) {
    try {
      for (; size_ < size; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // At the limit on threads, those that exist do the work.
    }
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "ropekit");
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [&] { return !open_.empty(); });
      Job& job = *open_.front();
      ++job.workers;
      if (--job.openings == 0) open_.erase(open_.begin());
      const bool more = !open_.empty();
      lock.unlock();
      // Each worker wakes two more, so that the caller pays for one wake-up only.
      for (int i = 0; more && i < 2; ++i) opened_.notify_one();
      job.drain();
      lock.lock();
      std::erase(open_, &job);
      if (--job.workers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::vector<Job*> open_;
  int size_ = 0;
};

// Never destroyed, since its threads never end. The child of a fork has none of them, and may have
// inherited a locked mutex, so it starts again.
std::atomic<Pool*> shared_pool = nullptr;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { shared_pool = nullptr; });

Pool& pool() {
  Pool* current = shared_pool;
  if (current != nullptr) return *current;
  auto fresh = std::make_unique<Pool>();
  return shared_pool.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

}  // namespace

int available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(getpid(), sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

void run_on_pool(int threads, int64_t count, void (*task)(void* closure, int64_t i),
                 void* closure) {
  const auto helpers = static_cast<int>(std::min<int64_t>(threads, count) - 1);
  Job job{.task = task, .closure = closure, .count = count, .openings = helpers};
  if (helpers > 0) {
    pool().run(job);
  } else {
    job.drain();
  }
}

}  // namespace rk::cpu
