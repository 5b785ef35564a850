#include "core/fault.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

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

void require_usable_scales(const Operand& operand, const char* name) {
  const View& scales = operand.scale;
  for (int64_t head = 0; head < (scales.head == 0 ? 1 : operand.heads); ++head)
    require_usable_scale(name, static_cast<const float*>(scales.data)[head * scales.head], head);
}

// Calls body(index, token) for each token, counting on across the batch.
template <bool kPlain, typename Body>
void for_each_token(const Pass& pass, const Body& body) {
  for (int64_t b = 0; b < pass.batch; ++b) {
    for (int64_t s = 0; s < pass.tokens; ++s) {
      body((b * pass.tokens) + s, locate<kPlain>(pass, b, s, read_token(pass, b, s)));
    }
  }
}

// The token's row, counted through the whole cache.
int64_t cache_row(const Pass& pass, const Token& token) {
  return (int64_t{token.block} * pass.slots.block_size) + token.slot;
}

[[noreturn]] void raise_repeat(const Pass& pass, int64_t second, const Token& repeat) {
  const int64_t row = cache_row(pass, repeat);
  int64_t first = second;
  for_each_token<false>(pass, [&](int64_t index, const Token& token) {
    if (token.cached && cache_row(pass, token) == row) first = std::min(first, index);
  });
  fail(RK_INVALID_VALUE, "tokens ", first, " and ", second, " both have slot ",
       pass.slots.dense ? repeat.slot : row, pass.slots.ids ? "" : ", their position",
       ": give each token a slot of its own, or -1 or the padding_slot if it is padding");
}

// With open addressing in one sparse array. Sorting, or a set that allocates each entry, would take
// a good part of the time that many threads need for the call itself.
template <bool kPlain>
void reject_repeated_slots(const Pass& pass) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  std::vector<int64_t> seen(std::bit_ceil(static_cast<size_t>(4 * pass.batch * pass.tokens)), -1);
  const int shift = 64 - std::countr_zero(seen.size());
  for_each_token<kPlain>(pass, [&](int64_t index, const Token& token) {
    if (!token.cached) return;
    const int64_t row = cache_row(pass, token);
    size_t at = (row * kGoldenRatio) >> shift;
    for (; seen[at] >= 0; at = (at + 1) & (seen.size() - 1)) {
      if (seen[at] == row) raise_repeat(pass, index, token);
    }
    seen[at] = row;
  });
}

template <bool kPlain>
void scan(const Pass& pass) {
  bool rising = true;  // as in most prefills, and then no slot repeats
  int64_t last = -1;
  for_each_token<kPlain>(pass, [&](int64_t index, const Token& token) {
    if (token.action == Action::kPoison) raise_fault(token.fault, index);
    if (!token.cached) return;
    const int64_t row = cache_row(pass, token);
    rising = rising && row > last;
    last = row;
  });
  if (!rising) reject_repeated_slots<kPlain>(pass);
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

// By its bits, since the host may be flushing subnormals.
void require_usable_scale(const char* name, float scale, int64_t head) {
  require(std::isfinite(scale) && std::bit_cast<uint32_t>(scale) << 1 != 0, name,
          " must be finite and not 0, got ", scale, " for head ", head);
}

void reject_faults(const Pass& pass) {
  if (pass.operands[0].scale) require_usable_scales(pass.operands[0], "q_scale");
  if (pass.operands[1].scale) require_usable_scales(pass.operands[1], "k_scale");
  if (pass.operands[2].scale) require_usable_scales(pass.operands[2], "v_scale");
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
