// The numbers that decide how work is mapped to threads, chosen on an H100. None changes a result,
// except that those of a gradient fix the order in which a weight's gradient is summed. The bounds
// on each variant's registers are in variants.h.
#pragma once

namespace rk::cuda::tuning {

// Of a block, unless its rows need more, or would leave over an eighth of it idle.
inline constexpr int kBlockThreads = 128;
inline constexpr int kMostPackedThreads = 256;

// A qkv thread takes two fragments if that leaves this many threads on each SM. It saves set-up;
// more than two lose that again in the last wave of blocks, except for an fp8 q.
inline constexpr int kNormThreads = 512;
inline constexpr int kRotationThreads = 256;

// Blocks take the q, k and v of this many tokens before the next, so that table rows stay in L2.
inline constexpr int kTileTokens = 128;

// Beyond kLargeBytes of input, threads prefetch what others will load kAheadBytes later. That keeps
// enough requests in flight however long a thread computes. Further ahead it gets slower again.
inline constexpr int kLargeBytes = 12 << 20;
inline constexpr int kAheadBytes = 4 << 20;

// A pass may start while the previous kernel runs if it has more bytes of input than this, or is a
// norm of so few rows. In between, that makes a model slower.
inline constexpr int kOverlapBytes = 32 << 20;
inline constexpr int kEarlyRows = 32;

// Narrower rows with no residual or gate go to the qkv kernels, which leave no lane idle.
inline constexpr int kNarrowestRow = 512;

// The threads of a wide row beyond which they take two fragments. From kManyRows on, they do so at
// half as many.
inline constexpr int kRowThreads = 256;
inline constexpr int kManyRows = 1024;

// These give whole layers of eight models their least mean time at 1, 8 and 16 tokens.
struct Projection {
  int blocks_per_sm = 1;      // without an append
  int ahead_bytes = 4 << 20;  // of weights, which it asks L2 for before its wait
  int least_stages = 2;       // below which a block takes a whole SM's shared memory
  bool keeps_norm = false;    // whether it also does so to normalise x once, if each has an SM
};

inline constexpr Projection kWithoutNorm = {.least_stages = 3};
inline constexpr Projection kWithNorm = {.blocks_per_sm = 2};
inline constexpr Projection kWithAppend = {.ahead_bytes = 2 << 20, .keeps_norm = true};

// Beyond so many tokens an append's blocks compute for so long that two share an SM.
inline constexpr int kFewAppendedTokens = 8;

// A projection lets the next kernel start when so many bytes of weights are left to read.
inline constexpr int kProjectReleaseBytes = 6 << 20;

// From so many elements of x on, the blocks of a cluster share its sums of squares.
inline constexpr int kSharedSumElements = 8 << 10;

// The sum of a weight's partial gradients takes wider blocks beyond so many.
inline constexpr int kWeightGradBlocks = 528;

}  // namespace rk::cuda::tuning
