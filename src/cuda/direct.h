// The common case, digested so far that a thread needs few instructions: at a few tokens a launch
// lasts as long as one thread does, and at many the GPU has few instructions to spare for each
// byte. Offsets and strides have 32 bits and count chunks, or in unaligned streams elements.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/plan.h"

namespace rk::cuda {

// The kernel for one head a thread is compiled without these.
inline constexpr uint32_t kNotForOneHead = bit(Option::kReadInterleaved) |
                                           bit(Option::kWriteInterleaved) | bit(Option::kInverse) |
                                           bit(Option::kQuantise) | bit(Option::kUnitOffset);

struct Steps {
  int32_t batch = 0;
  int32_t token = 0;
  int32_t head = 0;
};

struct alignas(16) DirectStream {
  uint32_t first_block = 0;
  uint32_t threads = 0;
  Divisor items;
  Divisor groups;
  int32_t heads = 0;
  int32_t rotated_items = 0;
  int32_t plain_items = 0;
  int32_t leading_chunks = 0;
  int32_t chunks = 0;
  Steps in_steps;
  Steps out_steps;
  Settings settings;
  int32_t weight_step = 0;
  int32_t scale_step = 0;
  const char* in = nullptr;
  char* out = nullptr;
  const char* weight = nullptr;
  const float* scale = nullptr;
};

struct DirectPlan {
  uint32_t second_block = UINT32_MAX;  // where the second and third streams start
  uint32_t third_block = UINT32_MAX;
  Divisor tokens;
  uint32_t total = 0;
  uint32_t slab = 0;
  uint32_t ahead = 0;
  Lookup lookup;
  Steps position_steps;  // in 32-bit words
  Steps slot_steps;
  Steps table_steps;      // in halves of a chunk; `head` leads from one item to the next
  int32_t table_gap = 0;  // from an item's first half to its second
  const int32_t* positions = nullptr;
  const int32_t* slots = nullptr;
  const char* cos = nullptr;
  const char* sin = nullptr;
  DirectStream streams[kMaxStreams];

  // Read only by the kernels that stage their sums.
  Layout layouts[kMaxStreams];
  char* widened = nullptr;
  Steps widened_steps;

  // Read only for a token that `lookup` does not vouch for.
  FaultRecord* faults = nullptr;
  Pass pass;
};

// Launches the direct kernel if it suits the plan, which has its slabs.
bool try_direct(Plan& plan, bool aligned, int device, const rk_context& context);

}  // namespace rk::cuda
