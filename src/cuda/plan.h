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

// What an operand's arithmetic depends on, small enough to stay in registers.
struct Settings {
  uint32_t options = 0;
  float eps = 0;
  float mean_factor = 1;  // a row's length, or with kExactMean its exact reciprocal

  RK_HOST_DEVICE bool has(Option option) const { return (options & bit(option)) != 0; }
  RK_HOST_DEVICE void set(Option option, bool on) { options |= on ? bit(option) : 0; }
};

// Rows of terms in shared memory, counted in floats.
struct StagedRows {
  int start = 0;
  int pitch = 0;
  int count = 0;
  int padded = 0;  // with zeros, to at least kPartials, and whole quads or segments
};

// Shared memory for summing rows. Whole warps take the last step, so its rows and their totals have
// room for a few more, which hold garbage.
struct Stage {
  int rows = 0;
  int warp_rows = 0;   // rounded up to those of whole warps
  int lane_shift = 0;  // 4 or 16 lanes take the last step for a row
  int totals = 0;      // where two floats for each row start
  StagedRows terms;
  StagedRows last;  // the terms of narrow rows, or the sums of wide rows' segments
  bool pads = false;
  bool folded = false;  // the terms already are the sums of segments
  Divisor segments;     // of a wide row; at most kPartials

  RK_HOST_DEVICE bool is_wide() const { return last.start != 0; }
};

struct Layout {
  Settings settings;

  // Channels.
  Divisor items;  // of a head
  int rotated_items = 0;
  int plain_items = 0;
  int leading_chunks = 0;  // plain chunks before the rotated channels
  int tail = 0;            // the first channel after them

  // Threads. A token has `groups` tasks of up to `run` heads. In the direct and head kernels those
  // lie `groups` apart, so that the tasks of a token move through its memory side by side.
  uint32_t first_block = UINT32_MAX;
  int threads = 0;  // of a block that have work
  int rows = 0;     // that a block holds at once, if it holds whole ones
  Divisor row_threads;
  int run = 1;
  Divisor groups;

  // The norm. A row is a head, or all heads of a token.
  Stage stage;
  int count = 0;     // elements of a row
  int pitch = 0;     // floats between SegmentSums' buffers
  Divisor segments;  // of a row; a narrow one counts as 1
  Divisor width;
  bool folds_heads =
      false;  // each head is a segment of the row, and its items are as DirectSums wants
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

// A token is surely valid if its id is below `ids`, on each axis its position, id + b * batch_step
// + s * token_step, below `rows`, and its slot below `slots`. All are below 2^31.
struct Lookup {
  uint32_t ids = 0;
  uint32_t rows = 0;
  uint32_t slots = 0;
  uint32_t batch_step = 0;
  uint32_t token_step = 0;
  int position_words = 0;  // 32-bit words of an id; 0 if there are none
  int slot_words = 0;
  bool dense = false;
  uint8_t axes = 1;
  Divisor block_size;
  int32_t axis_words = 0;  // from the id of one axis to the next
};

struct Plan {
  Divisor tokens;              // of a batch row
  uint32_t total = 0;          // tokens of all batch rows
  uint32_t slab = 0;           // tokens for each blockIdx.y
  uint32_t ahead = INT32_MAX;  // tokens between a task and the one that it prefetches
  bool vector_table = false;
  Lookup lookup;
  FaultRecord* faults = nullptr;
  Layout layouts[kMaxOperands];
  Pass pass;
};

}  // namespace rk::cuda
