// The rotation of one item.
#pragma once

#include "core/token.h"
#include "cuda/chunk.cuh"

namespace rk::cuda {

// Where an item keeps the k-th of its eight words in the order of memory. Each chunk has a piece of
// each of kPieces heads, and a head's two pieces follow one another.
template <int kPieces, typename Chunks>
RK_DEVICE auto& word_at(Chunks& chunks, int k) {
  constexpr int kWords = kPieces < 4 ? 4 / kPieces : 1;  // of a piece
  return chunks[k / kWords % 2][(k / kWords / 2 * kWords) + (k % kWords)];
}

// From (a0 b0 a1 b1 ...) to (a0 a1 ...) and (b0 b1 ...).
template <typename T, int kPieces>
RK_DEVICE Two<Chunk> unzip(const Two<Chunk>& in) {
  Two<Chunk> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = word_at<kPieces>(in, 2 * i);
    const uint32_t high = word_at<kPieces>(in, (2 * i) + 1);
    out[0][i] = sizeof(T) == 4 ? low : __byte_perm(low, high, 0x5410);
    out[1][i] = sizeof(T) == 4 ? high : __byte_perm(low, high, 0x7632);
  }
  return out;
}

template <typename T, int kPieces>
RK_DEVICE Two<Chunk> zip(const Two<Chunk>& in) {
  Two<Chunk> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t a = in[0][i];
    const uint32_t b = in[1][i];
    word_at<kPieces>(out, 2 * i) = sizeof(T) == 4 ? a : __byte_perm(a, b, 0x5410);
    word_at<kPieces>(out, (2 * i) + 1) = sizeof(T) == 4 ? b : __byte_perm(a, b, 0x7632);
  }
  return out;
}

template <typename T>
RK_DEVICE Values<T> scaled(const Rotation& rotation, const Values<T>& entries) {
  return rotation.scale == 1 ? entries : rounded<T>(entries * rotation.scale);
}

// A tie has a zero lowest bit in fp32, so setting it moves ties, and nothing else, past the middle.
RK_DEVICE float nudged_away(float value) {
  return fabsf(value) < INFINITY ? bits_as<float>(bits_as<uint32_t>(value) | 1) : value;
}

enum class Tables : uint8_t {
  kAny,
  kFullWidth,  // also full-width ones, and ties away from zero
};

// Side 1 is the second half of a full-width table.
template <Tables kTables>
inline constexpr int kSidesOf = kTables == Tables::kFullWidth ? 2 : 1;

// Rotates the same item of any head of one token, or of kPieces heads at once.
template <typename T, Tables kTables, int kPieces = 1>
class Rotor {
 public:
  using Sides = Array<Values<T>, kSidesOf<kTables>>;

  // For a plain item.
  RK_DEVICE Rotor() {}

  RK_DEVICE Rotor(const Settings& settings, Action action, const Sides& cos, const Sides& sin)
      : cos_(cos), sin_(sin), rotated_(true), keep_(action == Action::kKeep) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (settings.has(Option::kInverse) || action == Action::kPoison) {
        sin_[side] = sin_[side] * (action == Action::kPoison ? NAN : -1.0F);
      }
      if (is_packed(settings)) {
        keep_packed(cos_[side]);
        keep_packed(sin_[side]);
      }
    }
  }

  RK_DEVICE Two<Chunk> operator()(const Settings& settings, Two<Chunk> x) const {
    if (!rotated_) return x;
    // Pieces of one channel are read and written where they belong.
    constexpr bool kZips = kPieces < kChunk<T>;
    if (kZips && settings.has(Option::kReadInterleaved)) x = unzip<T, kPieces>(x);
    if (!keep_) x = is_packed(settings) ? stepwise(x) : in_fp32(settings, x);
    return kZips && settings.has(Option::kWriteInterleaved) ? zip<T, kPieces>(x) : x;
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
