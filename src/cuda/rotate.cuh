// The rotation of one item, and the table entries that it needs.
#pragma once

#include "core/token.h"
#include "cuda/factors.cuh"

namespace rk::cuda {

RK_DEVICE void report(const Plan& plan, const Token& token, int index) {
  if (token.action != Action::kPoison) return;
  const Fault& fault = token.fault;
  const uint32_t shown = min(static_cast<uint32_t>(index), FaultRecord::kLastToken);
  const auto value = static_cast<uint64_t>(fault.value);
  store_piece<0, 16>(
      Chunk{static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32),
            fault.limit > UINT32_MAX ? UINT32_MAX : static_cast<uint32_t>(fault.limit),
            shown << FaultRecord::kKindBits | static_cast<uint32_t>(fault.kind)},
      plan.faults);
}

// From (a0 b0 a1 b1 ...) to (a0 a1 ...) and (b0 b1 ...).
template <typename T>
RK_DEVICE Two<Chunk> unzip(const Two<Chunk>& in) {
  Two<Chunk> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = in[i / 2][i % 2 * 2];
    const uint32_t high = in[i / 2][(i % 2 * 2) + 1];
    out[0][i] = sizeof(T) == 4 ? low : __byte_perm(low, high, 0x5410);
    out[1][i] = sizeof(T) == 4 ? high : __byte_perm(low, high, 0x7632);
  }
  return out;
}

template <typename T>
RK_DEVICE Two<Chunk> zip(const Two<Chunk>& in) {
  Two<Chunk> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t a = in[0][i];
    const uint32_t b = in[1][i];
    out[i / 2][i % 2 * 2] = sizeof(T) == 4 ? a : __byte_perm(a, b, 0x5410);
    out[i / 2][(i % 2 * 2) + 1] = sizeof(T) == 4 ? b : __byte_perm(a, b, 0x7632);
  }
  return out;
}

// A tie has a zero lowest bit in fp32, so setting it moves ties, and nothing else, past the middle.
RK_DEVICE float nudged_away(float value) {
  return fabsf(value) < INFINITY ? bits_as<float>(bits_as<uint32_t>(value) | 1) : value;
}

enum class Tables : uint8_t {
  kPlain,  // one axis, read half a chunk at a time, not scaled
  kAny,
  kFullWidth,  // also full-width ones, and ties away from zero
};

// The table entries of one item, as loaded. Side 1 is the second half of a full-width table.
template <typename T, Tables kTables>
struct TableRead {
  static constexpr int kSides = kTables == Tables::kFullWidth ? 2 : 1;

  Array<Factors<kChunk<T>>, kSides> cos;
  Array<Factors<kChunk<T>>, kSides> sin;

  RK_DEVICE TableRead(const Plan& plan, const Token& token, const Item& item, bool vector) {
    if (!item.rotated || token.action != Action::kRotate) return;
    const Rotation& rotation = plan.pass.rotation;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const int shift = rotation.full_width ? side * rotation.pairs : 0;
      read(cos[side], rotation.cos, shift, plan.pass.positions, token, item, vector);
      read(sin[side], rotation.sin, shift, plan.pass.positions, token, item, vector);
    }
  }

 private:
  RK_DEVICE static void read(Factors<kChunk<T>>& factors, const View& table, int shift,
                             const Positions& positions, const Token& token, const Item& item,
                             bool vector) {
    const auto row = [&](int axis) {
      return table.offset(token.table_batch, token.rows[axis]) + (shift * table.channel);
    };
    if (kTables == Tables::kPlain || vector) return factors.read_halves(table, row(0), item.pairs);
    const Array<int64_t, kMaxAxes> rows = {row(0), row(1), row(2), row(3)};
    factors.gather(table, item.pairs, [&](int pair) {
      const int axis = positions.axes > 1 ? positions.axis_of(pair) : 0;
      return axis < 2 ? (axis == 0 ? rows[0] : rows[1]) : (axis == 2 ? rows[2] : rows[3]);
    });
  }
};

// Rotates the same item of any head of one token.
template <typename T, Tables kTables>
class Rotor {
 public:
  RK_DEVICE Rotor(const Rotation& rotation, const Token& token, const Item& item,
                  const TableRead<T, kTables>& read)
      : rotated_(item.rotated), keep_(token.action == Action::kKeep) {
    if (!rotated_) return;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      cos_[side] = read.cos[side].values(rotation.cos.dtype);
      sin_[side] = read.sin[side].values(rotation.cos.dtype);
      if (kTables != Tables::kPlain && rotation.scale != 1) {
        cos_[side] = rounded<T>(cos_[side] * rotation.scale);
        sin_[side] = rounded<T>(sin_[side] * rotation.scale);
      }
      if (rotation.inverse) sin_[side] = sin_[side] * -1.0F;
      if (token.action == Action::kPoison) cos_[side] = filled<kChunk<T>>(NAN);
      if (is_packed(rotation)) {
        keep_packed(cos_[side]);
        keep_packed(sin_[side]);
      }
    }
  }

  RK_DEVICE Two<Chunk> operator()(const Rotation& rotation, Two<Chunk> x) const {
    if (!rotated_) return x;
    if (rotation.read_interleaved) x = unzip<T>(x);
    if (!keep_) x = is_packed(rotation) ? stepwise(x) : in_fp32(rotation, x);
    return rotation.write_interleaved ? zip<T>(x) : x;
  }

 private:
  static constexpr int kSides = TableRead<T, kTables>::kSides;
  static constexpr int kLast = kSides - 1;

  RK_DEVICE static bool is_packed(const Rotation& rotation) {
    return sizeof(T) == 2 && rotation.rounding == Rounding::kStepwise;
  }

  // Stepwise rounding computes on pairs of T, which take the place of the first four floats.
  RK_DEVICE static void keep_packed(Values<T>& values) {
    const Chunk chunk = pack<T>(values);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = bits_as<float>(chunk[i]);
  }

  // One rounding of a product or sum of T equals rounding it to fp32 first. The _rn forms are never
  // contracted.
  RK_DEVICE Two<Chunk> stepwise(const Two<Chunk>& x) const {
    Two<Chunk> out = x;
    if constexpr (sizeof(T) == 2) {
      using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
      const auto times = [](uint32_t value, float factor) {
        return __hmul2_rn(bits_as<Pair>(value), bits_as<Pair>(factor));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[0][i] = bits_as<uint32_t>(
            __hsub2_rn(times(x[0][i], cos_[0][i]), times(x[1][i], sin_[kLast][i])));
        out[1][i] = bits_as<uint32_t>(
            __hadd2_rn(times(x[1][i], cos_[kLast][i]), times(x[0][i], sin_[0][i])));
      }
    }
    return out;
  }

  RK_DEVICE Two<Chunk> in_fp32(const Rotation& rotation, const Two<Chunk>& x) const {
    const Values<T> a = unpack<T>(x[0]);
    const Values<T> b = unpack<T>(x[1]);
    Two<Values<T>> out = {(a * cos_[0]) - (b * sin_[kLast]), (b * cos_[kLast]) + (a * sin_[0])};
    if (kTables == Tables::kFullWidth && sizeof(T) == 2 &&
        rotation.rounding == Rounding::kFp32TiesAway) {
      const auto nudge = [](float value) { return nudged_away(value); };
      out = {each(nudge, out[0]), each(nudge, out[1])};
    }
    return pack_both<T>(out);
  }

  Array<Values<T>, kSides> cos_;
  Array<Values<T>, kSides> sin_;
  bool rotated_;
  bool keep_;
};

}  // namespace rk::cuda
