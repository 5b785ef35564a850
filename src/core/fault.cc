#include "core/fault.h"

#include "core/error.h"

namespace rk {
namespace {

void require_rising(const Positions& positions) {
  int64_t previous = 0;
  for (int64_t i = 0; i <= positions.sequences; ++i) {
    const int64_t bound = read_index(positions.bounds, i * positions.bounds.batch);
    require(i == 0 ? bound == 0 : bound >= previous,
            "cu_seqlens must start at 0 and never fall, got ", bound, " at index ", i);
    previous = bound;
  }
}

template <bool kPlain>
void scan(const Pass& pass) {
  for (int64_t b = 0; b < pass.batch; ++b) {
    for (int64_t s = 0; s < pass.tokens; ++s) {
      const Token token = locate<kPlain>(pass, b, s, read_token(pass, b, s));
      if (token.action == Action::kPoison) raise_fault(token.fault, (b * pass.tokens) + s);
    }
  }
}

}  // namespace

void raise_fault(const Fault& fault, int64_t token, const char* prefix) {
  switch (fault.kind) {
    case FaultKind::kSlot:
      fail(RK_OUT_OF_RANGE, prefix, "token ", token, " has slot ", fault.value,
           ", outside the cache's [0, ", fault.limit, ")");
    case FaultKind::kRun:
      fail(RK_OUT_OF_RANGE, prefix, "token ", token, " has the base position ", fault.value,
           ", from which its sequence does not fit the table's [0, ", fault.limit, ")");
    case FaultKind::kUnpacked:
      fail(RK_OUT_OF_RANGE, prefix, "token ", token, " is in none of the ", fault.limit,
           " sequences of cu_seqlens");
    default:
      fail(RK_OUT_OF_RANGE, prefix, "token ", token, " has position ", fault.value,
           ", outside the table's [0, ", fault.limit, ")");
  }
}

void reject_faults(const Pass& pass) {
  const Positions& positions = pass.positions;
  if (positions.source == PositionSource::kPacked) require_rising(positions);
  if (!pass.slots.used && (positions.source == PositionSource::kTableRows || positions.keep_bad)) {
    return;
  }
  if (has_plain_positions(positions)) {
    scan<true>(pass);
  } else {
    scan<false>(pass);
  }
}

}  // namespace rk
