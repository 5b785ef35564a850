// The numbers that decide how work is dealt to threads, chosen on an H100. None changes a result,
// except that those of the gradient fix the order in which a weight's gradient is summed.
#pragma once

namespace rk::cuda::tuning {

inline constexpr int kHeadThreads = 128;

// A thread takes more heads, up to kLongestRun, while that leaves this many threads on each SM.
inline constexpr int kThreadsPerMultiprocessor = 320;
inline constexpr int kLongestRun = 4;

// Blocks take the q, k and v of this many tokens before the next, so that table rows stay in L2.
inline constexpr int kSlabTokens = 512;

// Items for each thread of a row's block, once there are rows enough to fill the GPU.
inline constexpr int kRowItems = 2;

// A gradient runs as one wave of about this many threads, on any GPU.
inline constexpr int kBackwardThreads = 132 * 512;
inline constexpr int kRowBackwardThreads = 132 * 1024;
inline constexpr int kLongestBackwardRun = 8;

}  // namespace rk::cuda::tuning
