#pragma once

#include <numeric>

#include "core/pass.h"

namespace rk {

// Back ends pay once for each token and then run through its heads, so in a pass that only
// normalises narrow rows, neighbouring rows become the heads of one token. No result changes.
inline void group_rows(Pass& pass) {
  constexpr int kWideRow = 512;
  constexpr int64_t kRowsPerToken = 32;
  Stream& stream = pass.streams[0];
  if (stream.heads != 1 || stream.width >= kWideRow || stream.norm.across_heads) return;
  const int64_t rows = std::gcd(pass.tokens, kRowsPerToken);
  if (rows == 1) return;
  Extras& extras = pass.extras;
  for (View* view : {&stream.in, &stream.out, &stream.norm.weight, &extras.residual, &extras.bias,
                     &extras.sum, &extras.widened, &extras.inverse_rms}) {
    view->head = view->token;
    view->token *= rows;
  }
  stream.heads = static_cast<int32_t>(rows);
  pass.tokens /= rows;
}

}  // namespace rk
