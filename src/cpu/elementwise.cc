#include "cpu/kernels/elementwise.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/cpu.h"
#include "cpu/runtime/parallel.h"

namespace rk::cpu {
namespace {

// Calls body(run, index of its first element) on runs along the last axis that cover `in`.
template <typename Body>
void for_each_run(const Elements& in, int out_bytes, const rk_context& context, const Body& body) {
  const int last = in.rank - 1;
  parallel_ranges(context, in.count, in.bytes + out_bytes, [&](int64_t begin, int64_t end) {
    std::array<int64_t, RK_OP_MAX_RANK + 1> index;
    int64_t offset = 0;
    int64_t rest = begin;
    for (int axis = last; axis >= 0; --axis) {
      index[axis] = rest % in.sizes[axis];
      rest /= in.sizes[axis];
      offset += index[axis] * in.strides[axis];
    }
    while (begin < end) {
      const int64_t count = std::min(end - begin, in.sizes[last] - index[last]);
      const char* data = static_cast<const char*>(in.data) + (offset * in.bytes);
      body(Run{data, count, in.strides[last], in.bytes}, begin);
      begin += count;
      offset -= index[last] * in.strides[last];
      index[last] = 0;
      for (int axis = last - 1; axis >= 0; --axis) {
        offset += in.strides[axis];
        if (++index[axis] < in.sizes[axis]) break;
        offset -= in.sizes[axis] * in.strides[axis];
        index[axis] = 0;
      }
    }
  });
}

}  // namespace

void test_bits(const Elements& in, BitTest<uint64_t> test, uint8_t* out, int /*device*/,
               const rk_context& context) {
  const auto kernel = RK_DISPATCH(test_run);
  for_each_run(in, 1, context,
               [&](const Run& run, int64_t first) { kernel(run, test, out + first); });
}

void copy(const Elements& in, void* out, int /*device*/, const rk_context& context) {
  with_bits(in.bytes, [&]<typename Bits>(Bits) {
    for_each_run(in, in.bytes, context, [&](const Run& run, int64_t first) {
      const auto* from = static_cast<const Bits*>(run.data);
      Bits* to = static_cast<Bits*>(out) + first;
      if (run.stride == 1) {
        std::memcpy(to, from, run.count * sizeof(Bits));
      } else {
        for (int64_t i = 0; i < run.count; ++i) to[i] = from[i * run.stride];
      }
    });
  });
}

void fill(const Progression& progression, void* out, int /*device*/, const rk_context& context) {
  const auto kernel = RK_DISPATCH(fill_part);
  parallel_ranges(context, progression.count, size_of(progression.dtype),
                  [&](int64_t begin, int64_t end) { kernel(progression, begin, end, out); });
}

}  // namespace rk::cpu
