// Tensors of one shape and any rank, seen as rows along their last axis.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "core/pass.h"
#include "core/tensor.h"

namespace rk {

// Merges the leading axes as far as all the tensors' strides allow. A pass has three such axes;
// any that are left over make several blocks, each a pass of its own.
class Rows {
 public:
  static constexpr int kMaxTensors = 6;

  // The first tensor is required; the others may be null.
  Rows(std::initializer_list<const Tensor*> tensors);

  int64_t blocks() const { return blocks_; }
  // A pass with one operand of the rows' extents, and no views yet.
  Pass blank_pass() const;
  // The view of the index-th tensor within one block.
  View view(int index, int64_t block = 0) const;

 private:
  struct Axis {
    int64_t size;
    std::array<int64_t, kMaxTensors> strides;
  };

  std::array<const Tensor*, kMaxTensors> tensors_{};
  std::array<Axis, kMaxRank> axes_;  // innermost first
  int rank_ = 0;
  int64_t blocks_ = 1;
};

}  // namespace rk
