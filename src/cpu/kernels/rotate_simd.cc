#include "cpu/kernels/rotate.h"

#include <utility>

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// ---- Tables ----

// Reads one token's row of cos or sin, in the lane order of type Order, with every option.
template <typename T, typename Order>
class AnyTableRow {
 public:
  static constexpr bool kRegular = false;

  HWY_INLINE AnyTableRow(const Pass& pass, const View& table, const Token& token, float* axes)
      : axes_(axes),
        axis_count_(pass.positions.axes),
        scale_(pass.rotation.scale),
        round_(scale_ != 1 || pass.rotation.rounding == Rounding::kStepwise) {
    for (int axis = 0; axis < axis_count_; ++axis) {
      ptrs_[axis] = {table, table.offset(token.table_batch, token.rows[axis])};
    }
  }

  template <typename Extent>
  HWY_INLINE Block read(int64_t pair, int64_t shift, Extent extent) const {
    HWY_ALIGN float lanes[kBlock];
    read(pair, shift, extent, lanes);
    return load(lanes);
  }

 private:
  template <typename Extent>
  HWY_NOINLINE void read(int64_t pair, int64_t shift, Extent extent, float* result) const {
    Block v = load<Order>(ptrs_[0], shift + pair, extent);
    for (int axis = 1; axis < axis_count_; ++axis) {
      const Block axes = reorder<float, Order>(load(axes_ + pair));
      const Block other = load<Order>(ptrs_[axis], shift + pair, extent);
      const Vec wanted = hn::Set(kF32, static_cast<float>(axis));
      v.first = hn::IfThenElse(axes.first == wanted, other.first, v.first);
      v.second = hn::IfThenElse(axes.second == wanted, other.second, v.second);
    }
    if constexpr (kIsBF16<T>) v = plain_nans(v);
    if (round_) v = round_to<T>(v * splat(scale_));
    store(v, result);
  }

  AnyPtr ptrs_[kMaxAxes];
  float* axes_;
  int axis_count_;
  float scale_;
  bool round_;
};

// The same for a regular table of type Stored, with one axis and no scale.
template <typename T, typename Order, typename Stored>
class TableRow {
 public:
  static constexpr bool kRegular = true;

  HWY_INLINE TableRow(const Pass& pass, const View& table, const Token& token, float* /*axes*/)
      : ptr_{static_cast<Stored*>(table.data) + table.offset(token.table_batch, token.rows[0])},
        round_(pass.rotation.rounding == Rounding::kStepwise) {}

  template <typename Extent>
  HWY_INLINE Block read(int64_t pair, int64_t shift, Extent extent) const {
    Block v = reorder<Stored, Order>(load(ptr_, shift + pair, extent));
    if constexpr (!std::is_same_v<Stored, T>) {
      if constexpr (kIsBF16<T>) v = plain_nans(v);
      if (round_) v = round_to<T>(v);
    }
    return v;
  }

 private:
  StridedPtr<Stored> ptr_;
  bool round_;
};

// Pair j becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b).
template <typename T, bool kInterleaved, typename Row>
HWY_NOINLINE void prepare_tables(const Pass& pass, std::span<const Place> places, float* axes) {
  const Rotation& rotation = pass.rotation;
  const int64_t pairs = rotation.pairs;
  const bool full_width = rotation.full_width;
  const Vec sign = hn::Set(kF32, rotation.inverse ? -0.0F : 0.0F);
  const bool dense = is_dense(rotation.cos) && is_dense(rotation.sin);
  for (const Place& place : places) {
    if (place.token.action != Action::kRotate) continue;
    const Row cos(pass, rotation.cos, place.token, axes);
    const Row sin(pass, rotation.sin, place.token, axes);
    float* table = place.table;
    const auto put = [&](Block c, Block s) RK_INLINE_LAMBDA {
      store(c, table);
      store({hn::Xor(s.first, sign), hn::Xor(s.second, sign)}, table + kBlock);
      table += 2 * kBlock;
    };
    for_blocks<Row::kRegular>(pairs, dense, [&](int64_t j, auto extent) RK_INLINE_LAMBDA {
      const Block cos_a = cos.read(j, 0, extent);
      const Block sin_b = sin.read(j, 0, extent);
      Block cos_b = cos_a;
      Block sin_a = sin_b;
      if (full_width) {
        cos_b = cos.read(j, pairs, extent);
        sin_a = sin.read(j, pairs, extent);
      }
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

template <typename T, bool kInterleaved>
void choose_and_prepare_tables(const Pass& pass, std::span<const Place> places, float* axes) {
  using Order = std::conditional_t<kInterleaved, float, T>;
  const Rotation& rotation = pass.rotation;
  auto* kernel = prepare_tables<T, kInterleaved, AnyTableRow<T, Order>>;
  if constexpr (kHasRegular) {
    if (is_dense(rotation.cos) && is_dense(rotation.sin) && axes == nullptr &&
        rotation.scale == 1) {
      if (rotation.cos.dtype == kDType<T>) {
        kernel = prepare_tables<T, kInterleaved, TableRow<T, Order, T>>;
      } else if (rotation.cos.dtype == DType::kFloat32) {
        kernel = prepare_tables<T, kInterleaved, TableRow<T, Order, float>>;
      }
    }
  }
  kernel(pass, places, axes);
}

// ---- Rows ----

template <typename T, Rounding kRounding>
struct Arithmetic {
  static HWY_INLINE Block product(Block x, Block factors) {
    if constexpr (kRounding == Rounding::kStepwise) return round_to<T>(x * factors);
    return x * factors;
  }

  static HWY_INLINE Block result(Block v) {
    if constexpr (kRounding != Rounding::kFp32TiesAway) return v;
    return {break_ties_away(v.first), break_ties_away(v.second)};
  }
};

struct Channels {
  int64_t offset;
  int64_t pairs;
  int64_t width;  // 0 if those that do not rotate need no copying
};

// Rotates channels [offset, offset + 2 * pairs) of each row, and copies the others in the same
// sweep, since memory is faster when read in order. scale_of(row) gives a function of
// (block, channel, extent) that each block goes through first.
template <typename T, Rounding kRounding, bool kInterleaved, bool kFullWidth, bool kRegular>
HWY_NOINLINE void rotate_rows(const Tile& shared_tile, const Channels& channels,
                              const auto& scale_of) {
  const Tile tile = shared_tile;  // which no store can then change
  const int64_t offset = channels.offset;
  const int64_t pairs = channels.pairs;
  const int64_t width = channels.width;
  using Math = Arithmetic<T, kRounding>;
  const int64_t from_stride = kRegular ? 1 : tile.from_stride;
  const int64_t to_stride = kRegular ? 1 : tile.to_stride;
  const bool dense = tile.dense();
  const auto rotation_of = [&](const Row& row) RK_INLINE_LAMBDA {
    const StridedPtr<T> from = StridedPtr<T>{static_cast<T*>(row.from), from_stride} + offset;
    const StridedPtr<T> to = StridedPtr<T>{static_cast<T*>(row.to), to_stride} + offset;
    const void* later_from = tile.later(row).from;
    const void* later_to = tile.later(row).to;
    const float* table = row.place->table;
    const auto scale = scale_of(row);
    return [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
      constexpr int kBlocks = kInterleaved ? 1 : 2;
      prefetch<T, kBlocks * kBlock>(later_from, offset + (kBlocks * i));
      prefetch<T, kBlocks * kBlock>(later_to, offset + (kBlocks * i));
      const Block a = in_registers<T>(scale(load(from, i, extent), i, extent));
      const float* factors = table + (i * (kFullWidth ? 4 : 2));
      if constexpr (kInterleaved) {
        const Block y = Math::product(a, load(factors)) +
                        Math::product(swap_neighbours<T>(a), load(factors + kBlock));
        store(Math::result(y), to, i, extent);
      } else {
        const Block b = in_registers<T>(scale(load(from + pairs, i, extent), pairs + i, extent));
        const Block cos_a = in_registers<T>(load(factors));
        const Block sin_a = in_registers<T>(load(factors + kBlock));
        const Block cos_b = kFullWidth ? load(factors + (2 * kBlock)) : cos_a;
        const Block sin_b = kFullWidth ? load(factors + (3 * kBlock)) : sin_a;
        const Block new_a = Math::product(a, cos_a) - Math::product(b, sin_a);
        const Block new_b = Math::product(b, cos_b) + Math::product(a, sin_b);
        store(Math::result(new_a), to, i, extent);
        store(Math::result(new_b), to + pairs, i, extent);
      }
    };
  };
  const auto copy_others = [&](const Row& row) RK_INLINE_LAMBDA {
    if (HWY_LIKELY(width == 0)) return;
    if (offset > 0) copy_channels<T>(tile, row, 0, offset);
    if (offset + (2 * pairs) < width) copy_channels<T>(tile, row, offset + (2 * pairs), width);
  };
  for_blocks<kRegular>(tile.rows, kInterleaved ? 2 * pairs : pairs, dense, rotation_of,
                       copy_others);
}

template <typename T, Rounding kRounding, bool kRegular>
HWY_INLINE void choose_pairing(const Rotation& rotation, const Tile& tile, const Channels& channels,
                               const auto& scale_of) {
  if (rotation.write_interleaved) {
    return rotate_rows<T, kRounding, true, false, kRegular>(tile, channels, scale_of);
  }
  with_flag(rotation.full_width, [&](auto full_width) HWY_ATTR {
    rotate_rows<T, kRounding, false, full_width, kRegular>(tile, channels, scale_of);
  });
}

template <typename T, Rounding kRounding>
void choose_and_rotate_rows(const Rotation& rotation, const Tile& tile, const Channels& channels) {
  const auto unscaled = [](const Row&) RK_INLINE_LAMBDA {
    return [](Block v, int64_t, auto) RK_INLINE_LAMBDA { return v; };
  };
  with_form(tile.dense(), [&](auto regular) HWY_ATTR {
    choose_pairing<T, kRounding, regular>(rotation, tile, channels, unscaled);
  });
}

// Moves each pair to where the other pairing has it.
template <typename T>
HWY_INLINE void regroup(StridedPtr<T> from, T* HWY_RESTRICT to, int64_t pairs,
                        bool to_interleaved) {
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

template <typename T>
void rotate_all(const Rotation& rotation, const Tile& tile, const Channels& channels) {
  if constexpr (!kIsFloat<T>) {
    if (rotation.rounding == Rounding::kStepwise) {
      return choose_and_rotate_rows<T, Rounding::kStepwise>(rotation, tile, channels);
    }
    if (rotation.rounding == Rounding::kFp32TiesAway) {
      return choose_and_rotate_rows<T, Rounding::kFp32TiesAway>(rotation, tile, channels);
    }
  }
  choose_and_rotate_rows<T, Rounding::kFp32>(rotation, tile, channels);
}

template <typename T>
void rotate_tile(const Rotation& rotation, const Operand& operand, Tile& tile, T* room,
                 bool any_kept) {
  const int64_t begin = operand.offset;
  const int64_t end = begin + (int64_t{2} * rotation.pairs);
  Channels channels{begin, rotation.pairs, 0};
  if (room != nullptr || any_kept) {
    if (begin > 0) copy_channels<T>(tile, 0, begin);
    if (end < operand.width) copy_channels<T>(tile, end, operand.width);
  } else if (end - begin < operand.width && tile.rows[0].from != tile.rows[0].to) {
    channels.width = operand.width;
  }
  if (room != nullptr) {
    for (Row& row : tile.rows) {
      const StridedPtr<T> from{static_cast<T*>(row.from), tile.from_stride};
      regroup(from + begin, room + begin, rotation.pairs, rotation.write_interleaved);
      row.from = std::exchange(room, room + whole_blocks(operand.width));
    }
    tile.from_stride = 1;
  }
  if (!any_kept) return rotate_all<T>(rotation, tile, channels);
  for (Row& row : tile.rows) {
    const Tile single{{&row, 1}, tile.from_stride, tile.to_stride, tile.distance};
    if (row.place->token.action == Action::kRotate) {
      rotate_all<T>(rotation, single, channels);
    } else {
      copy_channels<T>(single, begin, end);
    }
  }
}

}  // namespace

Rotator::Rotator(const Pass& pass, Scratch& scratch) : pass_(pass) {
  const int pairs = pass.rotation.pairs;
  int64_t bytes = 0;
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    if (regroups(pass, operand)) bytes = std::max(bytes, tile_bytes(operand));
  }
  if (bytes != 0) regrouped_ = scratch.take<std::byte>(bytes);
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

void Rotator::prepare(std::span<const Place> places) {
  if (pass_.rotation.pairs == 0) return;
  any_kept_ = std::ranges::any_of(
      places, [](const Place& place) { return place.token.action == Action::kKeep; });
  with_type(pass_.dtype(), [&]<typename T>(T) HWY_ATTR {
    if (pass_.rotation.write_interleaved)
      return choose_and_prepare_tables<T, true>(pass_, places, axes_);
    choose_and_prepare_tables<T, false>(pass_, places, axes_);
  });
}

void Rotator::rotate(const Operand& operand, Tile& tile) const {
  with_type(pass_.dtype(), [&]<typename T>(T) HWY_ATTR {
    rotate_tile(pass_.rotation, operand, tile, static_cast<T*>(regrouped_), any_kept_);
  });
}

bool Rotator::can_normalise(const Operand& operand, const Weights& weights) const {
  const Extras& extras = pass_.extras;
  return kHasRegular && operand.in.dtype == DType::kFloat32 &&
         operand.norm.stage == NormStage::kBeforeRotation && operand.rotate &&
         operand.width == 2 * pass_.rotation.pairs && !operand.norm.divide && weights.plain() &&
         is_dense(operand.in) && is_dense(operand.out) && !extras.widened &&
         !regroups(pass_, operand) && !any_kept_;
}

void Rotator::normalise_and_rotate(const Operand& operand, const Weights& weights,
                                   const Tile& tile) const {
  Rms rms;
  measure(operand, tile, rms);
  const auto scale_of = [&](const Row& row) RK_INLINE_LAMBDA {
    return [inverse = splat(rms.inverse[&row - tile.rows.data()]), weight = weights.floats(row)](
               Block v, int64_t i, auto extent)
               RK_INLINE_LAMBDA { return (v * inverse) * load(weight, i, extent); };
  };
  if constexpr (kHasRegular) {
    choose_pairing<float, Rounding::kFp32, true>(pass_.rotation, tile, {0, pass_.rotation.pairs, 0},
                                                 scale_of);
  }
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
