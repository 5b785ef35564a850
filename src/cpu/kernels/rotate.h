// The rotation stage. For *_simd.cc files only.
#pragma once

#include <span>

#include "cpu/kernels/norm.h"
#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

// Prepares each token's cosines and sines once, as fp32 in T's lane order with every option
// applied, and then rotates any number of heads with them.
//
// For halves, a token's table has a block of cosines and one of sines for each block of pairs (two
// of each if the tables are full width). For neighbours, it has the same for each block of
// channels, with the sine signed so that y = x * cos + neighbour * sin.
class Rotator {
 public:
  Rotator(const Pass& pass, Scratch& scratch);

  int64_t table_floats() const;
  void prepare(std::span<const Place> places);
  // Also copies the channels that do not rotate.
  void rotate(const Operand& operand, Tile& tile) const;

  // In fp32 nothing is rounded between a norm and the rotation, so one sweep can scale and rotate.
  bool can_normalise(const Operand& operand, const Weights& weights) const;
  void normalise_and_rotate(const Operand& operand, const Weights& weights, const Tile& tile) const;

 private:
  const Pass& pass_;
  float* axes_ = nullptr;      // for each pair, if there are several
  void* regrouped_ = nullptr;  // one tile, if the pairing moves channels
  bool any_kept_ = false;
};

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
