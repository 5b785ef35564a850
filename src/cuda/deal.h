// Deals a plan's items to blocks and threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/layout.h"

namespace rk::cuda {

// The items of all operands and tokens.
int64_t total_items(const Plan& plan);

// Whether there is work enough for threads to take two items each.
bool is_busy(const Plan& plan, bool norms, int device);

// Cuts the heads into even runs of at most `longest`.
void set_run(Layout& layout, int heads, int64_t longest);

// These prepare the layout for StagedSums, SegmentSums or row_sums() to take `sums` sums of each
// row, and return the bytes of shared memory. The first takes as many of `layout.rows` as fit.
size_t use_stage(Layout& layout, int sums);
size_t use_segment_sums(Layout& layout, int sums);
size_t use_row_sums(const Operand& operand, Layout& layout, int sums);

// The threads of a block that holds whole rows of `row_threads`, at most kMaxRowThreads.
int block_threads(int64_t row_threads);

// Gives the operand the next `count` blocks of the grid.
void add_blocks(Layout& layout, int64_t count, Geometry& geometry);

// A kernel that starts while another still runs gets whatever room is free, and one that half fills
// the GPU would so crowd some SMs. This asks for as much shared memory as keeps each SM to its
// share of the blocks.
void spread_evenly(Geometry& geometry, int device);

// The threads of the widest row or head that one block must hold at once.
int64_t widest_row(const Plan& plan);

// Gives each thread one item of up to `longest` heads. A thread takes `staged` StagedSums at once,
// or none. Unless it reads `every_weight`, a thread takes only heads that share theirs.
Geometry deal_heads(Plan& plan, int64_t longest, int staged, bool every_weight = false);

}  // namespace rk::cuda
