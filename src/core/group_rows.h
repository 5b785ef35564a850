#pragma once

#include <numeric>

#include "core/pass.h"

namespace rk {

// Back ends pay once for each token and then run through its heads, so in a pass that only
// normalises narrow rows, neighbouring rows become the heads of one token. No result changes.
inline void group_rows(Pass& pass) {
  constexpr int kWideRow = 512;
  constexpr int64_t kRowsPerToken = 32;
  Operand& operand = pass.operands[0];
  if (operand.heads != 1 || operand.width >= kWideRow || operand.norm.across_heads) return;
  const int64_t rows = std::gcd(pass.tokens, kRowsPerToken);
  if (rows == 1) return;
  Extras& extras = pass.extras;
  for (View* view :
       {&operand.in, &operand.out, &operand.norm.weight, &extras.residual, &extras.bias,
        &extras.sum, &extras.widened, &extras.inverse_rms, &extras.gate}) {
    view->head = view->token;
    view->token *= rows;
  }
  operand.heads = static_cast<int32_t>(rows);
  pass.tokens /= rows;
}

}  // namespace rk
