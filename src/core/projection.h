// The description of a matrix product on a few tokens, with the small steps around it:
//
//   h = norm(x)                          as a pass gives it; x itself with no norm
//   p = [h . weight + bias]              summed in fp32, in an order that `hidden` and the device
//   fix y = p, or [[activation(p of gate)] * p] out = y, or [residual + y]
//
// [v] rounds to T, the dtype of x and of every other tensor but the norm's weight.
#pragma once

#include <cstdint>

#include "core/pass.h"

namespace rk {

inline constexpr int kMaxProjectedTokens = 16;  // of all batch rows

enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu };

struct Linear {
  View weight;  // `head` strides over outputs, and `channel` over the hidden axis
  View bias;    // optional; `channel` strides over outputs
  int32_t outputs = 0;
};

struct Projection {
  int64_t batch = 0;
  int64_t tokens = 0;
  int32_t hidden = 0;
  View x;     // [batch, token, channel], as are `residual` and `out`
  Norm norm;  // optional; its weight varies along channels alone
  int32_t linear_count = 0;
  Linear linears[kMaxOperands];  // their outputs lie side by side in `out`
  // These go with one linear only.
  Linear gate;  // optional; as many outputs
  Activation activation = Activation::kSilu;
  View residual;  // optional; may be the same elements as `out`
  View out;

  DType dtype() const { return x.dtype; }
};

}  // namespace rk
