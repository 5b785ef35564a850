// Reads the table entries that an item needs.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/rotate.cuh"
#include "cuda/token.cuh"

namespace rk::cuda {

RK_DEVICE Format table_format(const Plan& plan) {
  return {plan.pass.rotation.cos.dtype, plan.vector_table};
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
      if (format_.halves) {
        read_halves(cos_read_[side], cos_, (place.rows[0] * rotation.cos.token) + shift, item);
        read_halves(sin_read_[side], sin_, (place.rows[0] * rotation.sin.token) + shift, item);
      } else {
        gather(cos_read_[side], cos_, rotation.cos, shift, plan.pass.positions, place, item);
        gather(sin_read_[side], sin_, rotation.sin, shift, plan.pass.positions, place, item);
      }
    }
  }

  RK_DEVICE Rotor<T, kTables> rotor(const Rotation& rotation, const Settings& settings,
                                    Action action, const Item& item) const {
    if (!item.rotated) return {};
    Array<Values<T>, kSidesOf<kTables>> cos;
    Array<Values<T>, kSidesOf<kTables>> sin;
#pragma unroll
    for (int side = 0; side < kSidesOf<kTables>; ++side) {
      cos[side] = scaled<T>(rotation, cos_read_[side].values(format_.dtype));
      sin[side] = scaled<T>(rotation, sin_read_[side].values(format_.dtype));
    }
    return {settings, action, cos, sin};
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
      const uint32_t row = place.row_of(positions, pair);
      const uint32_t column = pair - item.pairs[0].first + shift;
      return first + (row * (table.token * format_.size())) +
             (column * (table.channel * format_.size()));
    });
  }

  Format format_;
  const char* cos_;
  const char* sin_;
  Array<Factors<kChunk<T>>, kSidesOf<kTables>> cos_read_;
  Array<Factors<kChunk<T>>, kSidesOf<kTables>> sin_read_;
};

}  // namespace rk::cuda
