// Aligned tensors, digested so far that a thread needs few instructions to find its data: at a few
// tokens a launch lasts as long as one thread does, and at many the GPU has few instructions to
// spare for each byte. Offsets and strides have 32 bits and count chunks, or pieces.
#pragma once

#include <cstdint>

#include "cuda/plan.h"

namespace rk::cuda {

struct Steps {
  int32_t batch = 0;
  int32_t token = 0;
  int32_t head = 0;
};

struct DirectTokens {
  Steps position_steps;  // in 32-bit words
  Steps slot_steps;
  Steps table_steps;  // in halves of a chunk, or for pieces in elements; `head` leads from one item
                      // to the next
  int32_t table_gap = 0;  // from an item's first half to its second
  const int32_t* positions = nullptr;
  const int32_t* slots = nullptr;
  const char* cos = nullptr;
  const char* sin = nullptr;
};

struct alignas(16) DirectOperand {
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

inline bool tables_match(const Rotation& rotation) {
  return rotation.cos.batch == rotation.sin.batch && rotation.cos.token == rotation.sin.token;
}

// Whether a rotation's tables can be digested, and a kernel is compiled for their dtype: T or
// float32.
bool has_direct_tables(const Pass& pass);

// Digests the parts of one plan, and notices offsets that 32 bits cannot hold.
class Digester {
 public:
  // `piece` is the channels of a step.
  Digester(const Plan& plan, int piece);

  DirectTokens tokens();
  // If `shifted`, the input's steps count elements.
  DirectOperand operand(int index, bool shifted = false);
  // Of a tensor that is indexed as the operand's input is.
  Steps steps(const View& view, int operand_index);

  bool fits() const { return fits_; }

 private:
  // The view is indexed up to these extents. A step is 2^shift elements, or with -1 half of one.
  Steps narrow(const View& view, int64_t batch, int64_t tokens, int64_t heads, int shift);

  const Plan& plan_;
  const Pass& pass_;
  int shift_;
  bool fits_ = true;
};

}  // namespace rk::cuda
