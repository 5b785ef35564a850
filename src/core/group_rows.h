#pragma once

#include <numeric>
#include <utility>

#include "core/pass.h"

namespace rk {

// Back ends pay once for each token and then run through its heads, so in a pass that only
// normalises narrow rows, neighbouring rows become the heads of one token. No result changes.
inline void group_rows(Pass& pass) {
  constexpr int kWideRow = 512;
  constexpr int64_t kRowsPerToken = 32;
  // Back ends share out work by token, so a token is kept to about this many elements.
  constexpr int64_t kUsualTokenSize = 1 << 15;
  Operand& operand = pass.operands[0];
  if (operand.heads != 1 || operand.norm.across_heads) return;
  const bool narrow = operand.width < kWideRow;
  // A weight that changes from row to row is cheapest where it changes from head to head.
  const bool whole_axis = pass.batch > 1 && pass.tokens * operand.width <= kUsualTokenSize &&
                          (narrow || operand.norm.weight.token != 0);
  if (!narrow && !whole_axis) return;
  const int64_t rows = whole_axis ? pass.tokens : std::gcd(pass.tokens, kRowsPerToken);
  if (rows == 1) return;
  Extras& extras = pass.extras;
  for (View* view :
       {&operand.in, &operand.out, &operand.norm.weight, &extras.residual, &extras.bias,
        &extras.sum, &extras.widened, &extras.inverse_rms, &extras.gate}) {
    view->head = view->token;
    view->token = whole_axis ? std::exchange(view->batch, 0) : view->token * rows;
  }
  operand.heads = static_cast<int32_t>(rows);
  pass.tokens = whole_axis ? std::exchange(pass.batch, 1) : pass.tokens / rows;
}

}  // namespace rk
