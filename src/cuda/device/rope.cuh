// The rotation of a fragment.
#pragma once

#include "core/token.h"
#include "cuda/device/vec.cuh"

namespace rk::cuda {

// Rotates the same fragment of any head of one token, or of as many heads as share it when a vector
// has only kVec channels. With two sides, the second is the other half of a full-width table.
template <typename T, int kVec, int kSides>
class Rope {
 public:
  using Sides = Array<Values<T>, kSides>;

  RK_DEVICE Rope(const Settings& settings, const Rotation& rotation, Action action,
                 const Sides& cos, const Sides& sin)
      : settings_(settings), cos_(cos), sin_(sin), keep_(action == Action::kKeep) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (settings.has(kScaledTable)) {
        cos_[side] = rounded<T>(cos_[side] * rotation.scale);
        sin_[side] = rounded<T>(sin_[side] * rotation.scale);
      }
      if (settings.has(kInverse) || action == Action::kPoison)
        sin_[side] = sin_[side] * (action == Action::kPoison ? NAN : -1.0F);
      if (is_stepwise()) {
        pack_in_place(cos_[side]);
        pack_in_place(sin_[side]);
      }
    }
  }

  RK_DEVICE Fragment operator()(Fragment x) const {
    // Single channels are read and written where their pairs lie.
    if (kVec > 1 && settings_.has(kReadInterleaved)) x = unzip(x);
    if (!keep_) x = is_stepwise() ? stepwise(x) : in_fp32(x);
    return kVec > 1 && settings_.has(kWriteInterleaved) ? zip(x) : x;
  }

 private:
  static constexpr int kLast = kSides - 1;

  // The k-th of a fragment's eight words, head by head and in the order of memory within a head.
  template <typename AnyFragment>
  RK_DEVICE static auto& word(AnyFragment& x, int k) {
    constexpr int kWords = kVec > 1 ? kVec * sizeof(T) / 4 : 1;  // of one access
    return x[k / kWords % 2][(k / kWords / 2 * kWords) + (k % kWords)];
  }

  // From (a0 b0 a1 b1 ...) to (a0 a1 ...) and (b0 b1 ...).
  RK_DEVICE static Fragment unzip(const Fragment& in) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = word(in, 2 * i);
      const uint32_t high = word(in, (2 * i) + 1);
      out[0][i] = sizeof(T) == 4 ? low : __byte_perm(low, high, 0x5410);
      out[1][i] = sizeof(T) == 4 ? high : __byte_perm(low, high, 0x7632);
    }
    return out;
  }

  RK_DEVICE static Fragment zip(const Fragment& in) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t a = in[0][i];
      const uint32_t b = in[1][i];
      word(out, 2 * i) = sizeof(T) == 4 ? a : __byte_perm(a, b, 0x5410);
      word(out, (2 * i) + 1) = sizeof(T) == 4 ? b : __byte_perm(a, b, 0x7632);
    }
    return out;
  }

  RK_DEVICE bool is_stepwise() const { return sizeof(T) == 2 && settings_.has(kStepwise); }

  // Stepwise rounding computes on pairs of T, which take the registers of the first four floats.
  RK_DEVICE static void pack_in_place(Values<T>& values) {
    const Vec packed = pack<T>(values);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = bits_as<float>(packed[i]);
  }

  // One rounding of a product or sum of T equals rounding it to fp32 first. The _rn forms are never
  // contracted.
  RK_DEVICE Fragment stepwise(const Fragment& x) const {
    Fragment out = x;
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

  // A tie has a zero lowest bit in fp32, so setting it moves ties, and nothing else, past the
  // middle.
  RK_DEVICE static float nudged_away(float value) {
    return fabsf(value) < INFINITY ? bits_as<float>(bits_as<uint32_t>(value) | 1) : value;
  }

  RK_DEVICE Fragment in_fp32(const Fragment& x) const {
    const Values<T> a = unpack<T>(x[0]);
    const Values<T> b = unpack<T>(x[1]);
    FragmentValues<T> out = {(a * cos_[0]) - (b * sin_[kLast]), (b * cos_[kLast]) + (a * sin_[0])};
    if (sizeof(T) == 2 && settings_.has(kTiesAway))
      out = each([](float value) { return nudged_away(value); }, out);
    return pack<T>(out);
  }

  Settings settings_;
  Sides cos_;
  Sides sin_;
  bool keep_;
};

}  // namespace rk::cuda
