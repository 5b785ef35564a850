// Running work on the caller's threads, or on ropekit's own pool.
//
// Every task runs in the default floating-point environment, whatever the host has set. An
// exception from a task is thrown again in the caller.
#pragma once

#include <ropekit/ropekit.h>

#include <algorithm>
#include <cstdint>

namespace rk::cpu {

inline constexpr int64_t kKi = 1024;

// How many tasks to cut work into that reads and writes `bytes` in all: 1 where threads cost more
// than they save.
int64_t task_count(const rk_context& context, int64_t bytes);

void run_tasks(const rk_context& context, int64_t count,
               void (*task)(const void* closure, int64_t i), const void* closure);

// Calls body(i) for each i in [0, count).
template <typename Body>
void parallel_for(const rk_context& context, int64_t count, const Body& body) {
  const auto task = [](const void* closure, int64_t i) { (*static_cast<const Body*>(closure))(i); };
  run_tasks(context, count, task, &body);
}

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;
};

// Part `index` of [0, count), cut into `parts` that differ in size by at most one.
inline Interval part_of(int64_t count, int64_t parts, int64_t index) {
  if (parts == 1) return {0, count};
  const int64_t size = count / parts;
  const int64_t longer = count % parts;
  const int64_t begin = (index * size) + std::min(index, longer);
  return {begin, begin + size + (index < longer ? 1 : 0)};
}

// Calls body(begin, end) on parts that together cover [0, count).
template <typename Body>
void parallel_ranges(const rk_context& context, int64_t count, int64_t bytes_per_item,
                     const Body& body) {
  const int64_t parts = std::min(count, task_count(context, count * bytes_per_item));
  parallel_for(context, parts, [&](int64_t index) {
    const Interval part = part_of(count, parts, index);
    body(part.begin, part.end);
  });
}

}  // namespace rk::cpu
