#include "cpu/rotate.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// ---- Tables ----

// Reads one token's row of cos or sin, in the lane order of type Order.
template <typename T, typename Order>
class TableRow {
 public:
  HWY_INLINE TableRow(const Pass& pass, const View& table, const Token& token, float* axes)
      : table_(table),
        token_(token),
        first_(table, table.offset(token.table_batch, token.rows[0])),
        axes_(axes),
        axis_count_(pass.positions.axes),
        scale_(pass.rotation.scale),
        round_(scale_ != 1 ||
               (pass.rotation.rounding == Rounding::kStepwise && table.dtype != kDType<T>)) {}

  template <typename Extent>
  HWY_INLINE Block read(int64_t pair, int64_t shift, Extent extent) const {
    Block v = load<Order>(first_, shift + pair, extent);
    if (axes_ != nullptr) v = mix_axes(v.first, v.second, pair, shift, extent);
    if (kIsBF16<T> && !kIsBF16<Order> && first_.dtype != kDType<T>) v = plain_nans(v);
    return round_ ? round_to<T>(v * splat(scale_)) : v;
  }

 private:
  template <typename Extent>
  HWY_NOINLINE Block mix_axes(Vec first, Vec second, int64_t pair, int64_t shift,
                              Extent extent) const {
    const Block axes = reorder<float, Order>(load(axes_ + pair));
    for (int axis = 1; axis < axis_count_; ++axis) {
      const AnyLine line(table_, table_.offset(token_.table_batch, token_.rows[axis]));
      const Block other = load<Order>(line, shift + pair, extent);
      const Vec wanted = hn::Set(kF32, static_cast<float>(axis));
      first = hn::IfThenElse(axes.first == wanted, other.first, first);
      second = hn::IfThenElse(axes.second == wanted, other.second, second);
    }
    return {first, second};
  }

  const View& table_;
  const Token& token_;
  AnyLine first_;
  float* axes_;
  int axis_count_;
  float scale_;
  bool round_;
};

// Pair j becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b).
template <typename T, bool kInterleaved>
HWY_NOINLINE void prepare_tables(const Pass& pass, std::span<const Place> places, float* axes) {
  using Row = TableRow<T, std::conditional_t<kInterleaved, float, T>>;
  const Rotation& rotation = pass.rotation;
  const int64_t pairs = rotation.pairs;
  const bool full_width = rotation.full_width;
  const bool inverse = rotation.inverse;
  const bool dense = is_dense(rotation.cos) && is_dense(rotation.sin);
  for (const Place& place : places) {
    if (place.token.action != Action::kRotate) continue;
    const Row cos(pass, rotation.cos, place.token, axes);
    const Row sin(pass, rotation.sin, place.token, axes);
    float* table = place.table;
    const auto put = [&](Block c, Block s) RK_INLINE_LAMBDA {
      store(c, table);
      store(inverse ? -s : s, table + kBlock);
      table += 2 * kBlock;
    };
    for_blocks(pairs, dense, [&](int64_t j, auto extent) RK_INLINE_LAMBDA {
      const Block cos_a = cos.read(j, 0, extent);
      const Block sin_b = sin.read(j, 0, extent);
      const Block cos_b = full_width ? cos.read(j, pairs, extent) : cos_a;
      const Block sin_a = full_width ? sin.read(j, pairs, extent) : sin_b;
      if constexpr (kInterleaved) {
        const Block minus = -sin_a;
        put(zip<T>(cos_a.first, cos_b.first), zip<T>(minus.first, sin_b.first));
        put(zip<T>(cos_a.second, cos_b.second), zip<T>(minus.second, sin_b.second));
      } else {
        put(cos_a, sin_a);
        if (full_width) put(cos_b, sin_b);
      }
    });
  }
}

// ---- Rows ----

template <typename T, Rounding kRounding>
struct Arithmetic {
  static HWY_INLINE Block product(Block x, const float* factors) {
    if constexpr (kRounding == Rounding::kStepwise) return round_to<T>(x * load(factors));
    return x * load(factors);
  }

  static HWY_INLINE Block result(Block v) {
    if constexpr (kRounding != Rounding::kFp32TiesAway) return v;
    return {break_ties_away(v.first), break_ties_away(v.second)};
  }

  static HWY_INLINE void halves(Line<T> from, Line<T> to, const float* table, int64_t pairs,
                                bool full_width) {
    const Line<T> from_b = from + pairs;
    const Line<T> to_b = to + pairs;
    const int64_t second = full_width ? 2 * kBlock : 0;
    const bool dense = from.stride == 1 && to.stride == 1;
    for_blocks(pairs, dense, [&](int64_t j, auto extent) RK_INLINE_LAMBDA {
      const Block a = load(from, j, extent);
      const Block b = load(from_b, j, extent);
      const Block new_a = product(a, table) - product(b, table + kBlock);
      const Block new_b = product(b, table + second) + product(a, table + second + kBlock);
      store(result(new_a), to, j, extent);
      store(result(new_b), to_b, j, extent);
      table += second + (2 * kBlock);
    });
  }

  static HWY_INLINE void neighbours(Line<T> from, Line<T> to, const float* table, int64_t pairs) {
    const bool dense = from.stride == 1 && to.stride == 1;
    for_blocks(2 * pairs, dense, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
      const Block x = load(from, i, extent);
      const Block y =
          product(x, table + (2 * i)) + product(swap_neighbours<T>(x), table + (2 * i) + kBlock);
      store(result(y), to, i, extent);
    });
  }
};

// Moves each pair to where the other pairing has it.
template <typename T>
HWY_NOINLINE void regroup(Line<T> from, T* HWY_RESTRICT to, int64_t pairs, bool to_interleaved) {
  using Word = hwy::MakeUnsigned<T>;
  const auto* source = reinterpret_cast<const Word*>(from.data);
  auto* target = reinterpret_cast<Word*>(to);
  const hn::ScalableTag<Word> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  int64_t j = 0;
  for (; from.stride == 1 && j + lanes <= pairs; j += lanes) {
    if (to_interleaved) {
      const auto a = hn::LoadU(tag, source + j);
      hn::StoreInterleaved2(a, hn::LoadU(tag, source + pairs + j), tag, target + (2 * j));
    } else {
      hn::Vec<decltype(tag)> a;
      hn::Vec<decltype(tag)> b;
      hn::LoadInterleaved2(tag, source + (2 * j), a, b);
      hn::StoreU(a, tag, target + j);
      hn::StoreU(b, tag, target + pairs + j);
    }
  }
  for (; j < pairs; ++j) {
    for (int64_t side = 0; side < 2; ++side) {
      const int64_t near = (2 * j) + side;
      const int64_t far = j + (side * pairs);
      target[to_interleaved ? near : far] = source[(to_interleaved ? far : near) * from.stride];
    }
  }
}

template <typename T, Rounding kRounding>
HWY_NOINLINE void rotate_rows(const Rotation& rotation, const Stream& stream, const Tile tile,
                              T* regrouped) {
  const int64_t pairs = rotation.pairs;
  const int64_t offset = stream.offset;
  const int64_t rest = stream.width - offset - (2 * pairs);
  const bool interleaved = rotation.write_interleaved;
  const bool full_width = rotation.full_width;
  for (const Row& row : tile.rows) {
    Line<T> from{static_cast<T*>(row.from), tile.from_stride};
    Line<T> to{static_cast<T*>(row.to), tile.to_stride};
    copy(from, to, offset);
    from = from + offset;
    to = to + offset;
    copy(from + (2 * pairs), to + (2 * pairs), rest);
    if (regrouped != nullptr) {
      regroup(from, regrouped, pairs, interleaved);
      from = {regrouped};
    }
    if (HWY_UNLIKELY(row.place->token.action != Action::kRotate)) {
      copy(from, to, 2 * pairs);
    } else if (interleaved) {
      Arithmetic<T, kRounding>::neighbours(from, to, row.place->table, pairs);
    } else {
      Arithmetic<T, kRounding>::halves(from, to, row.place->table, pairs, full_width);
    }
  }
}

}  // namespace

Rotator::Rotator(const Pass& pass, Scratch& scratch) : pass_(pass) {
  const int pairs = pass.rotation.pairs;
  if (pass.rotation.read_interleaved != pass.rotation.write_interleaved) {
    regrouped_ = scratch.take<float>(int64_t{2} * pairs);
  }
  if (pass.positions.axes > 1) {
    axes_ = scratch.take<float>(whole_blocks(pairs));
    for (int j = 0; j < whole_blocks(pairs); ++j) {
      axes_[j] = static_cast<float>(pass.positions.axis_of(j));
    }
  }
}

int64_t Rotator::table_floats() const {
  const Rotation& rotation = pass_.rotation;
  return whole_blocks(rotation.pairs) * (rotation.write_interleaved || rotation.full_width ? 4 : 2);
}

void Rotator::prepare(std::span<const Place> places) const {
  if (pass_.rotation.pairs == 0) return;
  with_type(pass_.dtype(), [&]<typename T>(T) HWY_ATTR {
    if (pass_.rotation.write_interleaved) return prepare_tables<T, true>(pass_, places, axes_);
    prepare_tables<T, false>(pass_, places, axes_);
  });
}

void Rotator::rotate(const Stream& stream, const Tile& tile) const {
  const Rotation& rotation = pass_.rotation;
  with_type(pass_.dtype(), [&]<typename T>(T) HWY_ATTR {
    auto* kernel = rotate_rows<T, Rounding::kFp32>;
    if constexpr (!kIsFloat<T>) {
      if (rotation.rounding == Rounding::kStepwise) kernel = rotate_rows<T, Rounding::kStepwise>;
      if (rotation.rounding == Rounding::kFp32TiesAway) {
        kernel = rotate_rows<T, Rounding::kFp32TiesAway>;
      }
    }
    kernel(rotation, stream, tile, static_cast<T*>(regrouped_));
  });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
