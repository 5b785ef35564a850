// The gate of a norm. For *_simd.cc files only.
#pragma once

#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

// Computes the SiLU of each tile's gate once, for the norm or its gradient to read twice.
class Gate {
 public:
  Gate() = default;
  Gate(const Operand& operand, const Extras& extras, bool with_derivative, Scratch& scratch);

  explicit operator bool() const { return silu_ != nullptr; }
  bool first() const { return extras_->gate_first; }

  void prepare(const Tile& tile) const;

  // Of one of that tile's rows: whole blocks of fp32, in T's lane order.
  const float* silu(const Tile& tile, const Row& row) const { return silu_ + offset(tile, row); }
  const float* derivative(const Tile& tile, const Row& row) const {
    return derivative_ + offset(tile, row);
  }

 private:
  int64_t offset(const Tile& tile, const Row& row) const {
    return (&row - tile.rows.data()) * whole_blocks(width_);
  }

  const Extras* extras_ = nullptr;
  int64_t width_ = 0;
  float* silu_ = nullptr;
  float* derivative_ = nullptr;
};

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
