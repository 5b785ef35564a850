// Where a token's table rows and cache slot are, and what to do when they do not exist. The host
// check and both back ends share these rules.
#pragma once

#include <cstdint>

#include "core/pass.h"

namespace rk {

// An index as loaded. A GPU stalls at the first use of a load, and even widening is a use, so
// reading and interpreting are separate steps.
struct RawIndex {
  int32_t low = 0;
  int32_t high = 0;

  RK_HOST_DEVICE static RawIndex read(const View& view, int64_t offset) {
    const bool wide = view.dtype == DType::kInt64;
    const int32_t* words = static_cast<const int32_t*>(view.data) + (wide ? 2 * offset : offset);
    RawIndex raw{.low = words[0]};
    if (wide) raw.high = words[1];
    return raw;
  }

  RK_HOST_DEVICE int64_t value(const View& view) const {
    if (view.dtype != DType::kInt64) return low;
    return static_cast<int64_t>((static_cast<uint64_t>(high) << 32) | static_cast<uint32_t>(low));
  }
};

RK_HOST_DEVICE int64_t read_index(const View& view, int64_t offset) {
  return RawIndex::read(view, offset).value(view);
}

enum class Action : uint8_t {
  kRotate,
  kKeep,    // rotated channels pass through, moved if the pairing moves them; no table is read
  kPoison,  // rotated channels become NaN, and `fault` is to be reported; no table is read
  kSkip,    // nothing is written
};

enum class FaultKind : uint8_t { kNone, kPosition, kRun, kSlot, kUnpacked };

struct Fault {
  FaultKind kind = FaultKind::kNone;
  int64_t value = 0;
  int64_t limit = 0;
};

struct Token {
  int64_t rows[kMaxAxes] = {};  // for each axis; under kTableRows the token's own index
  int64_t table_batch = 0;      // so a table row starts at cos.offset(table_batch, rows[axis])
  int32_t block = 0;            // a cache row starts at out.offset(block, slot, head)
  int32_t slot = 0;
  Action action = Action::kRotate;
  bool cached = false;  // operands that go to a cache are written
  Fault fault;
};

struct RawToken {
  RawIndex position;
  RawIndex slot;
};

// Starts the loads that locate() needs first.
RK_HOST_DEVICE RawToken read_token(const Pass& pass, int64_t b, int64_t s) {
  const Positions& positions = pass.positions;
  RawToken raw;
  if (positions.ids) raw.position = RawIndex::read(positions.ids, positions.ids.offset(b, s));
  const Slots& slots = pass.slots;
  if (slots.ids && s < slots.tokens) raw.slot = RawIndex::read(slots.ids, slots.ids.offset(b, s));
  return raw;
}

namespace detail {

RK_HOST_DEVICE bool within(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

// A start near the top of int64 must stay out of range, not wrap round to a negative position.
RK_HOST_DEVICE int64_t advance(int64_t start, int64_t steps) {
  return start > INT64_MAX - steps ? INT64_MAX : start + steps;
}

RK_HOST_DEVICE void locate_packed(const Positions& positions, int64_t s, Token& token) {
  const auto bound = [&](int i) {
    return read_index(positions.bounds, i * positions.bounds.batch);
  };
  int low = 0;
  for (int high = positions.sequences; high - low > 1;) {
    const int middle = low + ((high - low) / 2);
    if (bound(middle) <= s) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const int64_t first = bound(low);
  if (first < 0 || first > s || bound(low + 1) <= s) {
    token.fault = {.kind = FaultKind::kUnpacked, .value = s, .limit = positions.sequences};
    return;
  }
  const int64_t start =
      positions.ids ? read_index(positions.ids, low * positions.ids.batch) : positions.fixed_start;
  token.rows[0] = advance(start, s - first);
}

}  // namespace detail

inline bool has_plain_positions(const Positions& positions) {
  return positions.source <= PositionSource::kIds && positions.axes == 1 &&
         !positions.skip_negative;
}

// kPlain promises has_plain_positions(), which lets a hot kernel drop the other cases.
template <bool kPlain = false>
RK_HOST_DEVICE Token locate(const Pass& pass, int64_t b, int64_t s, const RawToken& raw) {
  using detail::within;
  const Positions& positions = pass.positions;
  const int64_t rows = pass.rotation.rows;
  Token token;
  if (positions.source == PositionSource::kTableRows) {
    token.table_batch = b;
    token.rows[0] = s;
  } else {
    const int64_t id =
        kPlain || positions.ids ? raw.position.value(positions.ids) : positions.fixed_start;
    if (kPlain || positions.source == PositionSource::kIds) {
      token.rows[0] = id;
    } else if (positions.source == PositionSource::kStarts) {
      token.rows[0] = detail::advance(id, (b * positions.batch_step) + s);
      if (positions.run != 0 && (id < 0 || id > rows - positions.run)) {
        token.fault = {.kind = FaultKind::kRun, .value = id, .limit = rows};
      }
    } else {
      detail::locate_packed(positions, s, token);
    }
    for (int axis = 0; axis < (kPlain ? 1 : kMaxAxes); ++axis) {
      if (axis > 0 && axis >= positions.axes) continue;
      if (axis > 0) token.rows[axis] = read_index(positions.ids, positions.ids.offset(b, s, axis));
      if (token.fault.kind == FaultKind::kNone && !within(token.rows[axis], rows)) {
        token.fault = {.kind = FaultKind::kPosition, .value = token.rows[axis], .limit = rows};
      }
    }
  }

  bool forgiven = positions.keep_bad;
  if (pass.slots.used) {
    const Slots& slots = pass.slots;
    const int64_t slot = slots.ids ? raw.slot.value(slots.ids) : token.rows[0];
    if (!kPlain && !slots.ids && token.fault.kind == FaultKind::kUnpacked) {
      forgiven = false;
    } else if (slots.ids && (slot == -1 || slot == slots.padding || s >= slots.tokens)) {
      forgiven = true;
    } else if (within(slot, slots.capacity)) {
      const auto index = static_cast<uint32_t>(slot);
      const auto block_size = static_cast<uint32_t>(slots.block_size);
      token.cached = true;
      token.block = static_cast<int32_t>(slots.dense ? b : index / block_size);
      token.slot = static_cast<int32_t>(slots.dense ? index : index % block_size);
    } else {
      token.fault = {.kind = FaultKind::kSlot, .value = slot, .limit = slots.capacity};
      forgiven = false;
    }
  }

  if (token.fault.kind != FaultKind::kNone) {
    token.action = forgiven ? Action::kKeep : Action::kPoison;
    if (!kPlain && positions.skip_negative && token.rows[0] < 0) token.action = Action::kSkip;
  }
  return token;
}

RK_HOST_DEVICE Token locate(const Pass& pass, int64_t b, int64_t s) {
  return locate(pass, b, s, read_token(pass, b, s));
}

}  // namespace rk
