// ropekit's own threads, for callers that bring none. They start on first use and sleep when idle.
// Any number of threads may call at once, and so may the child of a fork.
#pragma once

#include <cstdint>

namespace rk::cpu {

// The cores that this process may run on.
int available_cores();

// Calls task(closure, i) for each i in [0, count) on at most `threads` threads, the caller's among
// them. The task must not throw.
void run_on_pool(int threads, int64_t count, void (*task)(void* closure, int64_t i), void* closure);

}  // namespace rk::cpu
