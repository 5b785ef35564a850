// Reads the table entries that an item needs.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/rotate.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

RK_DEVICE Format table_format(const Plan& plan) {
  return {plan.pass.rotation.cos.dtype, plan.vector_table};
}

// The cosines and the sines of an item, as loaded.
template <typename T>
using Angles = Two<Factors<kChunk<T>>>;

// `angles` come from the first axis's row. Reads each further axis's, and keeps the entries that it
// maps. `pairs` are the first of each half.
template <typename T, typename ReadRow>
RK_DEVICE void merge_axes(Angles<T>& angles, const Positions& positions, const Place& place,
                          const Two<int>& pairs, DType dtype, const ReadRow& read_row) {
  constexpr int kHalfBits = kChunk<T>;
  const auto axes_of = [&](int pair) {
    return positions.axes_from(pair % kMaxMappedPairs) % (1U << kHalfBits);
  };
  const uint32_t axes = axes_of(pairs[0]) | axes_of(pairs[1]) << kHalfBits;
#pragma unroll
  for (int axis = 1; axis < kMaxAxes; ++axis) {
    if (axis >= positions.axes) break;
    const Angles<T> other = read_row(place.rows[axis]);
    angles[0].merge(other[0], axes, axis, dtype);
    angles[1].merge(other[1], axes, axis, dtype);
  }
}

template <typename T>
RK_DEVICE Values<T> table_values(const Factors<kChunk<T>>& entries, DType dtype, float scale) {
  const Values<T> values = entries.values(dtype);
  return scale == 1 ? values : rounded<T>(values * scale);
}

// The table entries of one item: their addresses but for the row, and then the entries as loaded.
template <typename T, bool kAligned, Tables kTables>
class TableRead {
 public:
  RK_DEVICE TableRead(const Rotation& rotation, const Task& task, const Item& item, Format format)
      : format_(format),
        cos_(address(rotation.cos, task, item)),
        sin_(address(rotation.sin, task, item)) {}

  RK_DEVICE uint32_t digest() const { return digest_of(cos_, sin_); }

  RK_DEVICE void read(const Plan& plan, const Place& place, const Item& item) {
    if (!item.rotated || place.action != Action::kRotate) return;
    const Rotation& rotation = plan.pass.rotation;
#pragma unroll
    for (int side = 0; side < kSidesOf<kTables>; ++side) {
      const uint32_t shift = rotation.full_width ? side * rotation.pairs : 0;
      Angles<T>& angles = angles_[side];
      if (!format_.halves) {
        gather(angles[0], cos_, rotation.cos, shift, plan.pass.positions, place, item);
        gather(angles[1], sin_, rotation.sin, shift, plan.pass.positions, place, item);
        continue;
      }
      const auto read_row = [&](uint32_t row) {
        Angles<T> read;
        read_halves(read[0], cos_, (row * rotation.cos.token) + shift, item);
        read_halves(read[1], sin_, (row * rotation.sin.token) + shift, item);
        return read;
      };
      angles = read_row(place.rows[0]);
      if (kTables == Tables::kAny && plan.pass.positions.axes > 1) {
        merge_axes<T>(angles, plan.pass.positions, place,
                      {item.pairs[0].first, item.pairs[1].first}, format_.dtype, read_row);
      }
    }
  }

  RK_DEVICE Rotor<T, kTables> rotor(const Rotation& rotation, const Settings& settings,
                                    const Place& place, const Item& item) const {
    if (!item.rotated) return {};
    Array<Values<T>, kSidesOf<kTables>> cos;
    Array<Values<T>, kSidesOf<kTables>> sin;
#pragma unroll
    for (int side = 0; side < kSidesOf<kTables>; ++side) {
      const float scale = kTables == Tables::kPlain ? 1 : rotation.scale;
      cos[side] = table_values<T>(angles_[side][0], format_.dtype, scale);
      sin[side] = table_values<T>(angles_[side][1], format_.dtype, scale);
    }
    return {settings, place.action, cos, sin};
  }

 private:
  RK_DEVICE const char* address(const View& table, const Task& task, const Item& item) const {
    const int64_t stride = format_.halves ? 1 : table.channel;
    return pinned(static_cast<const char*>(table.data) +
                  (((task.b * table.batch) + (item.pairs[0].first * stride)) * format_.size()));
  }

  RK_DEVICE void read_halves(Factors<kChunk<T>>& factors, const char* first, int64_t row,
                             const Item& item) const {
    const char* low = first + (row * format_.size());
    const char* high = low + ((item.pairs[1].first - item.pairs[0].first) * format_.size());
    factors.read_halves({low, high}, {true, kAligned || item.pairs[1].count > 0}, format_.dtype);
  }

  // Has no branches, so that the loads overlap.
  RK_DEVICE void gather(Factors<kChunk<T>>& factors, const char* first, const View& table,
                        uint32_t shift, const Positions& positions, const Place& place,
                        const Item& item) const {
    factors.gather(format_.dtype, [&](int half, int i) {
      const Span span = item.pairs[half];
      const uint32_t pair = kAligned || i < span.count ? span.first + i : item.pairs[0].first;
      const int axis = positions.axis_of(pair % kMaxMappedPairs);
      const Words<kMaxAxes>& rows = place.rows;
      const uint32_t odd = axis == 1 ? rows[1] : rows[3];
      const uint32_t even = axis == 0 ? rows[0] : rows[2];
      const uint32_t row = axis % 2 != 0 ? odd : even;
      const uint32_t column = pair - item.pairs[0].first + shift;
      return first + (row * (table.token * format_.size())) +
             (column * (table.channel * format_.size()));
    });
  }

  Format format_;
  const char* cos_;
  const char* sin_;
  Array<Angles<T>, kSidesOf<kTables>> angles_;
};

}  // namespace rk::cuda
