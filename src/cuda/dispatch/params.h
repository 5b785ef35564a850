// The kernels' parameters. At a few tokens a launch lasts as long as one thread's instructions, and
// at many a GPU has few instructions to spare for each byte, so the host works out all that it can.
#pragma once

#include <cstdint>

#include "core/pass.h"
#include "core/projection.h"
#include "cuda/device/fast_divmod.h"
#include "cuda/dispatch/options.h"
#include "cuda/runtime/error_flag.h"

namespace rk::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kVecBytes = 16;  // the widest access

// In bytes. Channels are adjacent.
struct Strides32 {
  int32_t batch = 0;
  int32_t token = 0;
  int32_t head = 0;
};

struct Tensor32 {
  char* data = nullptr;
  Strides32 strides;
  DType dtype = DType::kFloat32;
};

// The tokens of all batch rows, counted on.
struct TokenRange {
  FastDivmod per_batch_row;
  uint32_t total = 0;
  // Forward, the tokens of one blockIdx.y. In a gradient, those that are in progress at once.
  uint32_t tile = 0;
  // Forward, from a thread's token to the one that it prefetches. Small passes have none so far on.
  uint32_t ahead = INT32_MAX;
  bool releases = true;
  bool starts_early = false;  // as a rule, so that there is time to spend before the wait
};

// How a head is cut into fragments, and how those are mapped to threads.
//
// A vector is the channels of one access. A fragment is two vectors: among the rotated channels,
// one from each half, so that a thread has both members of its pairs. A head's rotated fragments
// come first, then the plain ones. A thread takes the same fragment of a group of adjacent heads.
struct HeadLayout {
  uint32_t first_block = UINT32_MAX;
  uint32_t threads = 0;  // of a block that have work
  FastDivmod fragments;  // of a head
  FastDivmod groups;     // of a token
  int32_t heads = 0;
  int32_t rotated_fragments = 0;
  int32_t plain_fragments = 0;
  int32_t leading_vectors = 0;  // before the rotated channels
  int32_t vectors = 0;
};

// Rows of floats in shared memory.
struct SmemRows {
  int32_t start = 0;
  int32_t pitch = 0;
  int32_t count = 0;
  int32_t padded = 0;  // with zeros, to at least kPartials, and whole float4s or segments
};

// SmemReduce's memory. A team is the threads that hold the same rows of a norm. Each sum of each
// such row gets a row of terms. Whole warps take the last step, so its rows and their totals have
// room for a few more, which hold garbage.
struct SmemLayout {
  FastDivmod team_threads;
  int32_t team_rows = 0;
  int32_t term_step = 0;   // floats from one head's terms to the next one's
  int32_t total_step = 0;  // likewise rows: 0 across heads
  int32_t rows = 0;
  int32_t warp_rows = 0;   // rounded up to those of whole warps
  int32_t lane_shift = 0;  // 4 or 16 lanes take the last step for a row
  int32_t totals = 0;      // where two floats for each row start
  SmemRows terms;
  SmemRows last;        // the terms of narrow rows, or the sums of wide rows' segments
  FastDivmod segments;  // of a wide row
  int32_t swizzle = 0;  // 4 if pairs of float4 change places to avoid bank conflicts, or 0
  bool pads = false;
  bool presummed = false;  // each head is one segment, and its term is its sum

  RK_HOST_DEVICE bool is_wide() const { return last.start != 0; }
};

// A token is surely valid if its id is below `id_limit`, on each axis its position, id + b *
// batch_step + s * token_step, below `row_limit`, and its slot below `slot_limit` and not
// `padding_slot`.
struct IndexParams {
  const char* positions = nullptr;
  const char* slots = nullptr;
  Strides32 position_strides;  // `head` strides over axes
  Strides32 slot_strides;
  uint32_t id_limit = 0;
  uint32_t row_limit = 0;
  uint32_t slot_limit = 0;
  uint32_t batch_step = 0;
  uint32_t token_step = 0;
  int32_t position_words = 0;  // 32-bit words of an id; 0 if there are none
  int32_t slot_words = 0;
  int32_t axes = 1;
  FastDivmod block_size;
  bool dense = false;
  uint32_t padding_slot = UINT32_MAX;
  int32_t slot_tokens = 0;  // of a batch row that have a slot to load
  uint32_t fixed_id = 0;    // where there are no ids
};

struct TableParams {
  Tensor32 cos;
  int64_t to_sin = 0;  // bytes; both have the same strides
};

struct alignas(16) QkvOperand {
  HeadLayout layout;
  Settings settings;
  Tensor32 in;
  Tensor32 out;
  Tensor32 weight;
  Tensor32 scale;
  float fixed_scale = 1;
};

// What small passes read comes first: each line of parameters that is touched is a cache miss.
struct QkvParams {
  uint32_t second_block = UINT32_MAX;  // where the second and third operands start
  uint32_t third_block = UINT32_MAX;
  TokenRange tokens;
  IndexParams index;
  TableParams table;
  QkvOperand operands[kMaxOperands];
  SmemLayout smem[kMaxOperands];
  Tensor32 widened;
  // For a token that `index` does not vouch for.
  ErrorFlag* error = nullptr;
  Pass pass;
};

// An operand that only normalises. A row is one head of one token.
struct RowNormParams {
  TokenRange tokens;
  FastDivmod heads;
  uint32_t rows = 0;  // in a gradient, those that are in progress at once
  int32_t width = 0;
  int32_t segments = 0;  // of a wide row
  Settings settings;
  Tensor32 in;
  Tensor32 out;
  Tensor32 weight;
  Tensor32 side;  // the residual or the gate; in a gradient, the sum's gradient or the gate
  Tensor32 sum;
  Tensor32 bias;
  Tensor32 widened;
  Tensor32 inverse_rms;
};

// A block takes one row at a time: a head, or all heads of a token.
struct GenericOperand {
  HeadLayout layout;  // in vectors of one channel; a group is a row
  Settings settings;
  FastDivmod width;
  int32_t row_heads = 0;
};

struct GenericParams {
  GenericOperand operands[kMaxOperands];  // one for each blockIdx.y
  ErrorFlag* error = nullptr;
  Pass pass;
  bool releases = true;  // as in TokenRange
};

// The blocks of a gradient loop over tokens, and leave their share of a weight's gradient in the
// workspace as rows of a matrix, which a second kernel sums.
struct Partials {
  float* data = nullptr;  // absent if the weight's gradient is not wanted
  int32_t rows = 0;
  int32_t columns = 0;    // heads x width, or width
  bool per_team = false;  // otherwise a block adds up its teams' shares first
};

struct QkvBackwardParams {
  Tensor32 upstream[kMaxOperands];
  Partials partials[kMaxOperands];
  QkvParams forward;  // `out` receives dx
};

struct RowNormBackwardParams {
  RowNormParams forward;
  Tensor32 upstream;
  Tensor32 gate_gradient;
  Partials partials;
  int32_t stages = 0;        // rows of each team that shared memory holds: 1 or 2
  int32_t stages_start = 0;  // in bytes, after what the sums need
};

struct GenericBackwardParams {
  View upstream[kMaxOperands];
  View upstream_sum;
  View gate_gradient;
  Partials partials[kMaxOperands];
  int64_t token_tile = 0;
  GenericParams forward;
};

// How the rows of a projection's weight are split. Each span of them, a head or the whole weight,
// goes to `span_blocks` blocks, and a block takes its rows in groups.
struct RowSplit {
  uint32_t first_block = UINT32_MAX;
  FastDivmod span_blocks;
  int32_t span_rows = 0;
  int32_t block_rows = 0;
  int32_t group_rows = 0;
  int32_t first_output = 0;  // of this weight in `out`
};

// The warps of a block split the hidden axis: in each step, each takes one line of every row of a
// group and of every token. A stage of a warp's pipeline holds those lines and the norm's weights.
struct ProjectParams {
  static constexpr int kWarps = 8;
  static constexpr int kLineBytes = 128;
  static constexpr int kTileRows = 8;    // of one mma
  static constexpr int kGroupRows = 32;  // at most, with those of a gate
  static constexpr int kHalfRows = kGroupRows / 2;
  static constexpr int kMostStages = 4;
  static constexpr int kSumFragments = 4;              // of x, that a thread loads in one batch
  static constexpr int kTotalsPitch = kGroupRows + 8;  // floats; it avoids bank conflicts

  RowSplit splits[kMaxOperands];
  FastDivmod per_batch_row;
  int32_t tokens = 0;        // of all batch rows
  int32_t weight_lines = 0;  // of a stage, in whole tiles
  int32_t stage_bytes = 0;
  int32_t stages = 0;
  // The tokens' lines and the norm's weights have stages of their own, from `tokens_start` on. If
  // `resident`, they have one for every step, and the first group leaves x there normalised.
  int32_t token_stage_bytes = 0;
  int32_t token_stages = 0;
  int32_t tokens_start = 0;
  bool resident = false;
  int32_t prefetch_row_bytes = 0;  // of the first group, before the wait
  int32_t release_column = 0;      // of the last group, from which the next kernel may start

  Settings settings;  // of x's norm
  FastDivmod segments;
  int32_t sum_blocks = 1;      // of a cluster, which share the tokens' sums among them
  int32_t block_segments = 0;  // of all the tokens that one of them sums
  int32_t sum_batches = 1;
  SmemRows sums;  // TokenSums' rows

  // Where in shared memory a cluster's blocks have two Mailboxes, and each other's products.
  int32_t mailboxes = 0;
  int32_t inbox = 0;

  const char* x_rows[kMaxProjectedTokens] = {};
  Projection projection;
};

struct ProjectAppendParams {
  ProjectParams project;
  QkvParams pass;
};

static_assert(sizeof(ProjectAppendParams) <= 4096, "the most that every driver takes");

struct WeightGradParams {
  static constexpr int kThreads = 512;
  static constexpr int kColumns = 8;  // of a block: one 32-byte sector
  static constexpr int kWideColumns = 64;

  struct Matrix {
    Partials partials;
    FastDivmod width;
    View result;
  } matrices[kMaxOperands];  // one for each blockIdx.y
};

}  // namespace rk::cuda
