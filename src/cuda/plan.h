// What a kernel is told: the pass, and how its work is dealt to threads.
//
// A chunk is 16 bytes of a head. An item is the two chunks that one thread holds: for rotated
// channels, both members of each of its pairs. A head's rotated items come first, then plain ones.
#pragma once

#include <bit>
#include <cstdint>

#include "core/pass.h"
#include "cuda/sink.h"

namespace rk::cuda {

inline constexpr int kChunkBytes = 16;
inline constexpr int kWarp = 32;
// A sum's 64 partials are held by eight lanes, eight each.
inline constexpr int kSumLanes = 8;

// In a large pass an earlier task prefetches this many heads of a run, and the run the rest as it
// goes.
inline constexpr int kPrefetchedHeads = 4;

// Divides numbers below 2^31 with one multiplication.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  struct Result {
    int quotient;
    int remainder;
  };

  static Divisor of(int64_t number) {
    const auto value = static_cast<uint32_t>(number);
    const auto shift = static_cast<uint32_t>(std::bit_width(value - 1));
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value) + 1, shift};
  }

  RK_HOST_DEVICE Result divide(uint32_t number) const {
    const auto high = static_cast<uint32_t>((uint64_t{number} * multiplier) >> 32);
    const uint32_t quotient = (high + number) >> shift;
    return {static_cast<int>(quotient), static_cast<int>(number - (quotient * value))};
  }
};

enum class Option : uint8_t {
  kNorm,
  kNormLast,
  kWeighted,
  kDivide,
  kRoundBeforeWeight,
  kUnitOffset,
  kExactMean,
  kReadInterleaved,
  kWriteInterleaved,
  kInverse,
  kStepwise,
  kTiesAway,
  kToCache,
  kQuantise,
  kResidual,
  kBias,
  kRoundSum,
  kSum,
  kWidened,
};

RK_HOST_DEVICE constexpr uint32_t bit(Option option) { return 1U << static_cast<int>(option); }

// What a stream's arithmetic depends on, small enough to stay in registers.
struct Settings {
  uint32_t options = 0;
  float eps = 0;
  float mean_factor = 1;  // a row's length, or with kExactMean its exact reciprocal

  RK_HOST_DEVICE bool has(Option option) const { return (options & bit(option)) != 0; }
  RK_HOST_DEVICE void set(Option option, bool on) { options |= on ? bit(option) : 0; }
};

struct Layout {
  Settings settings;

  // Channels.
  Divisor items;  // of a head
  int rotated_items = 0;
  int plain_items = 0;
  int leading_chunks = 0;  // plain chunks before the rotated channels
  int tail = 0;            // the first channel after them

  // Threads. A task is every `groups`-th head of one token, `run` of them or one fewer, so that
  // the tasks of a token move through its memory side by side. It takes `items` threads.
  uint32_t first_block = UINT32_MAX;
  int threads = 0;  // of a block that have work
  int rows = 0;     // that a block holds at once, if it holds whole ones
  Divisor row_threads;
  int run = 1;
  Divisor groups;  // tasks of a token

  // The norm. A row is a head, or all heads of a token.
  int count = 0;     // elements of a row
  int pitch = 0;     // floats between rows in shared memory
  int units = 0;     // segments of all staged rows, rounded up to a multiple of 4
  Divisor segments;  // of a row; a narrow one counts as 1
  Divisor width;
  bool vector_weight = false;  // the weight can be read half a chunk at a time
  bool whole_chunks = false;   // no chunk of a row, counted from its start, spans two parts of it
};

// What SegmentSums needs of a Layout.
struct Segments {
  int count = 0;
  int pitch = 0;
};

RK_HOST_DEVICE Segments segments_of(const Layout& layout) {
  return {static_cast<int>(layout.segments.value), layout.pitch};
}

// A token is surely valid if its id is below `ids`, its position, id + b * batch_step + s *
// token_step, below `rows`, and its slot below `slots`. All are below 2^31.
struct Lookup {
  uint32_t ids = 0;
  uint32_t rows = 0;
  uint32_t slots = 0;
  uint32_t batch_step = 0;
  uint32_t token_step = 0;
  int position_words = 0;  // 32-bit words of an id; 0 if there are none
  int slot_words = 0;
  bool dense = false;
  Divisor block_size;
};

struct Plan {
  Divisor tokens;              // of a batch row
  uint32_t total = 0;          // tokens of all batch rows
  uint32_t slab = 0;           // tokens for each blockIdx.y
  uint32_t ahead = INT32_MAX;  // tokens between a task and the one that it prefetches
  bool vector_table = false;
  Lookup lookup;
  FaultRecord* faults = nullptr;
  Layout layouts[kMaxStreams];
  Pass pass;
};

// Blocks of a gradient loop over their tasks, and leave their share of the weight's gradient in
// the workspace as rows of a matrix, which a second kernel sums.
struct GradientLayout {
  View upstream;
  float* partials = nullptr;  // absent if the weight's gradient is not wanted
  uint32_t tasks = 0;
  uint32_t slots = 0;     // tasks in progress at once
  bool per_head = false;  // each slot keeps to one head, and writes its own row of partials
};

struct BackwardPlan {
  Plan plan;
  GradientLayout gradients[kMaxStreams];
  View upstream_sum;
};

struct Reduction {
  struct Matrix {
    const float* partials = nullptr;
    int rows = 0;
    int columns = 0;  // heads x width, or width
    int width = 1;
    View result;
  };
  static constexpr int kColumns = 8;  // of a block: one 32-byte sector
  static constexpr int kThreads = 512;

  Matrix matrices[kMaxStreams];  // one for each blockIdx.y
};

}  // namespace rk::cuda
