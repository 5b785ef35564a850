// The numbers that decide how work is dealt to threads, chosen on an H100. None changes a result,
// except that those of the gradient fix the order in which a weight's gradient is summed.
#pragma once

namespace rk::cuda::tuning {

inline constexpr int kHeadThreads = 128;

// A thread takes more heads, up to two or in the head kernel a longest run, while that leaves this
// many threads on each SM.
inline constexpr int kNormThreads = 512;
inline constexpr int kRotationThreads = 256;
inline constexpr int kLongestRun = 8;

// The blocks for each SM at which a launch is worth spreading evenly.
inline constexpr int kFewestSpreadBlocks = 5;
inline constexpr int kMostSpreadBlocks = 7;

// Blocks take the q, k and v of this many tokens before the next, so that table rows stay in L2.
inline constexpr int kSlabTokens = 128;

// Beyond kLargeBytes of input, threads prefetch what others will load kAheadBytes later. That keeps
// enough requests in flight however long a thread computes.
inline constexpr int kLargeBytes = 12 << 20;
inline constexpr int kAheadBytes = 4 << 20;

// The block for hidden states: narrow rows, a warp each, or the threads of a wide row beyond which
// they take two items. From kManyRows on, they do so at half as many.
inline constexpr int kHiddenWarps = 4;
inline constexpr int kHiddenThreads = 256;
inline constexpr int kManyRows = 1024;

// On any GPU, a gradient is planned as one wave of blocks on this many SMs, with this many threads
// each.
inline constexpr int kWaveMultiprocessors = 132;
inline constexpr int kBackwardThreads = 512;

// The sum of a weight's partial gradients takes wider blocks beyond so many.
inline constexpr int kReductionBlocks = 528;

}  // namespace rk::cuda::tuning
