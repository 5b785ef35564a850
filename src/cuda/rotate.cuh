// The rotation of one item, and the table entries that it needs.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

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
  kNone,
  kPlain,  // one axis, read half a chunk at a time, not scaled
  kAny,
  kFullWidth,  // also full-width ones, and ties away from zero
};

RK_DEVICE Format table_format(const Plan& plan) {
  return {plan.pass.rotation.cos.dtype, plan.vector_table};
}

// Side 1 is the second half of a full-width table.
template <Tables kTables>
inline constexpr int kSidesOf = kTables == Tables::kFullWidth ? 2 : 1;

// The table entries of one item: their addresses but for the row, and then the entries as loaded.
template <typename T, bool kAligned, Tables kTables>
class TableRead {
 public:
  Array<Factors<kChunk<T>>, kSidesOf<kTables>> cos;
  Array<Factors<kChunk<T>>, kSidesOf<kTables>> sin;
  Format format;

  RK_DEVICE TableRead(const Rotation& rotation, const Task& task, const Item& item, Format format)
      : format(format),
        cos_(address(rotation.cos, task, item)),
        sin_(address(rotation.sin, task, item)) {}

  RK_DEVICE void read(const Plan& plan, const Place& place, const Item& item) {
    if (!item.rotated || place.action != Action::kRotate) return;
    const Rotation& rotation = plan.pass.rotation;
#pragma unroll
    for (int side = 0; side < kSidesOf<kTables>; ++side) {
      const uint32_t shift = rotation.full_width ? side * rotation.pairs : 0;
      if (format.halves) {
        read_halves(cos[side], cos_, (place.rows[0] * rotation.cos.token) + shift, item);
        read_halves(sin[side], sin_, (place.rows[0] * rotation.sin.token) + shift, item);
      } else {
        gather(cos[side], cos_, rotation.cos, shift, plan.pass.positions, place, item);
        gather(sin[side], sin_, rotation.sin, shift, plan.pass.positions, place, item);
      }
    }
  }

 private:
  RK_DEVICE const char* address(const View& table, const Task& task, const Item& item) const {
    const int64_t stride = format.halves ? 1 : table.channel;
    return pinned(static_cast<const char*>(table.data) +
                  (((task.b * table.batch) + (item.pairs[0].first * stride)) * format.size()));
  }

  RK_DEVICE void read_halves(Factors<kChunk<T>>& factors, const char* first, int64_t row,
                             const Item& item) const {
    const char* low = first + (row * format.size());
    const char* high = low + ((item.pairs[1].first - item.pairs[0].first) * format.size());
    factors.read_halves({low, high}, {true, kAligned || item.pairs[1].count > 0}, format.dtype);
  }

  // Has no branches, so that the loads overlap.
  RK_DEVICE void gather(Factors<kChunk<T>>& factors, const char* first, const View& table,
                        uint32_t shift, const Positions& positions, const Place& place,
                        const Item& item) const {
    factors.gather(format.dtype, [&](int half, int i) {
      const Span span = item.pairs[half];
      const uint32_t pair = kAligned || i < span.count ? span.first + i : item.pairs[0].first;
      const int axis = positions.axis_of(pair % kMaxMappedPairs);
      const Words<kMaxAxes>& rows = place.rows;
      const uint32_t odd = axis == 1 ? rows[1] : rows[3];
      const uint32_t even = axis == 0 ? rows[0] : rows[2];
      const uint32_t row = axis % 2 != 0 ? odd : even;
      const uint32_t column = pair - item.pairs[0].first + shift;
      return first + (row * (table.token * format.size())) +
             (column * (table.channel * format.size()));
    });
  }

  const char* cos_;
  const char* sin_;
};

// Rotates the same item of any head of one token.
template <typename T, Tables kTables>
class Rotor {
 public:
  Rotor() = default;
  template <bool kAligned>
  RK_DEVICE Rotor(const Rotation& rotation, const Settings& settings, const Place& place,
                  const Item& item, const TableRead<T, kAligned, kTables>& read)
      : rotated_(item.rotated), keep_(place.action == Action::kKeep) {
    if (!rotated_) return;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      cos_[side] = read.cos[side].values(read.format.dtype);
      sin_[side] = read.sin[side].values(read.format.dtype);
      if (kTables != Tables::kPlain && rotation.scale != 1) {
        cos_[side] = rounded<T>(cos_[side] * rotation.scale);
        sin_[side] = rounded<T>(sin_[side] * rotation.scale);
      }
      if (settings.has(Option::kInverse)) sin_[side] = sin_[side] * -1.0F;
      if (place.action == Action::kPoison) cos_[side] = filled<kChunk<T>>(NAN);
      if (is_packed(settings)) {
        keep_packed(cos_[side]);
        keep_packed(sin_[side]);
      }
    }
  }

  RK_DEVICE Two<Chunk> operator()(const Settings& settings, Two<Chunk> x) const {
    if (!rotated_) return x;
    if (settings.has(Option::kReadInterleaved)) x = unzip<T>(x);
    if (!keep_) x = is_packed(settings) ? stepwise(x) : in_fp32(settings, x);
    return settings.has(Option::kWriteInterleaved) ? zip<T>(x) : x;
  }

 private:
  static constexpr int kSides = kSidesOf<kTables>;
  static constexpr int kLast = kSides - 1;

  RK_DEVICE static bool is_packed(const Settings& settings) {
    return sizeof(T) == 2 && settings.has(Option::kStepwise);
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

  RK_DEVICE Two<Chunk> in_fp32(const Settings& settings, const Two<Chunk>& x) const {
    const Values<T> a = unpack<T>(x[0]);
    const Values<T> b = unpack<T>(x[1]);
    Two<Values<T>> out = {(a * cos_[0]) - (b * sin_[kLast]), (b * cos_[kLast]) + (a * sin_[0])};
    if (kTables == Tables::kFullWidth && sizeof(T) == 2 && settings.has(Option::kTiesAway)) {
      const auto nudge = [](float value) { return nudged_away(value); };
      out = {each(nudge, out[0]), each(nudge, out[1])};
    }
    return pack_both<T>(out);
  }

  Array<Values<T>, kSides> cos_;
  Array<Values<T>, kSides> sin_;
  bool rotated_ = false;
  bool keep_ = false;
};

}  // namespace rk::cuda
