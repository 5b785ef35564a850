// What the forward and backward planners share: cutting heads into items, and telling which tensors
// allow wide accesses.
#pragma once

#include <cstdint>

#include "cuda/plan.h"

namespace rk::cuda {

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int whole_warps(int64_t threads) {
  return static_cast<int>(ceil_div(threads, kWarp) * kWarp);
}

inline int chunk_size(const Pass& pass) { return pass.dtype() == DType::kFloat32 ? 4 : 8; }

// Whether any `elements` channels from a multiple of that many are one aligned piece.
bool is_aligned(const View& view, int elements);

// Whether every chunk of the stream is whole, and aligned in its input and output.
bool is_aligned(const Pass& pass, const Stream& stream);

// Whether the stream's norm takes a block for each row.
inline bool has_wide_rows(const Stream& stream) {
  return stream.norm && (stream.norm.across_heads || stream.width > kNarrowWidth);
}

inline bool regroups(const Pass& pass, const Stream& stream) {
  return stream.rotate && pass.rotation.read_interleaved != pass.rotation.write_interleaved;
}

// Fills in everything but the threads, for the plan's pass.
void lay_out_channels(Plan& plan);

// Whether an aligned plan suits the kDirect kernels.
bool is_direct(const Plan& plan);

// The longest run, up to `limit`, that wastes at most an eighth of the threads' work.
int even_run(int heads, int64_t limit);

// Bytes of shared memory for `rows` staged rows.
size_t stage_bytes(const Layout& layout, int rows);

// Fails beyond the 32 bits that kernels count threads, blocks and tokens in.
uint32_t countable(int64_t count);

}  // namespace rk::cuda
