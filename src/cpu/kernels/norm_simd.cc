#include "cpu/kernels/norm.h"

#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

constexpr int64_t kMostPreparedWeights = 64 * kKi;

// Turns the sums of squares in `rms.value` into the two results.
void take_roots(const Operand& operand, int64_t rows, Rms& rms) {
  rms.inverse.reset(rms.value.shared());
  const Vec count = hn::Set(kF32, term_count(operand));
  const Vec eps = hn::Set(kF32, operand.norm.eps);
  for (int64_t i = 0; i < (rms.value.shared() ? 1 : rows); i += kLanes) {
    const Vec root = hn::Sqrt((hn::LoadU(kF32, rms.value.data() + i) / count) + eps);
    hn::StoreU(root, kF32, rms.value.data() + i);
    hn::StoreU(hn::Set(kF32, 1) / root, kF32, rms.inverse.data() + i);
  }
}

// This stage only reads, so it fetches the rows that the next one writes.
template <typename T, bool kRegular, typename ValueOf>
HWY_NOINLINE void measure_values(const Operand& operand, const Tile& tile, bool dense,
                                 const ValueOf value_of, Rms& rms) {
  const bool fetch = worth_fetching(operand);
  const auto squares_of = [&](const Row& row) RK_INLINE_LAMBDA {
    return [value = value_of(row), to = fetch ? row.to : row.from](int64_t i, auto extent)
               RK_INLINE_LAMBDA {
                 prefetch<T>(to, i);
                 const Block x = value(i, extent);
                 return x * x;
               };
  };
  sum_rows<T, kRegular>(tile.rows, operand.width, dense, operand.norm.across_heads, squares_of,
                        rms.value);
  take_roots(operand, std::ssize(tile.rows), rms);
}

// ---- Where a row's values come from ----

template <typename T>
struct Plain {
  StridedPtr<T> from;

  template <typename Extent>
  HWY_INLINE Block operator()(int64_t i, Extent extent) const {
    return load(from, i, extent);
  }
};

template <typename T>
struct Added {
  StridedPtr<T> from;
  StridedPtr<T> residual;
  StridedPtr<T> bias;
  StridedPtr<T> sum;
  StridedPtr<float> wide_residual;  // these take the place of the three above
  StridedPtr<float> wide_sum;
  bool round;

  HWY_INLINE Added(const Row& row, int64_t stride, const Extras& extras, bool store_sum)
      : from{static_cast<T*>(row.from), stride}, round(extras.round_sum) {
    if (extras.residual.dtype == kDType<T>) {
      residual = row_ptr<T>(extras.residual, row);
      bias = row_ptr<T>(extras.bias, row);
      if (store_sum) sum = row_ptr<T>(extras.sum, row);
    } else {
      wide_residual = row_ptr<float>(extras.residual, row);
      if (store_sum) wide_sum = row_ptr<float>(extras.sum, row);
    }
  }

  template <typename Extent>
  HWY_INLINE Block operator()(int64_t i, Extent extent) const {
    Block z = load(from, i, extent);
    if (residual.data == nullptr) {
      if (kIsFloat<T> || wide_residual.data == nullptr) return z;
      prefetch_along(wide_residual, i);
      z = z + convert<float, T>(load(wide_residual, i, extent));
      if (wide_sum.data == nullptr) return z;
      prefetch_along(wide_sum, i);
      store(reorder<T, float>(z), wide_sum, i, extent);
      return z;
    }
    prefetch_along(residual, i);
    z = z + load(residual, i, extent);
    if (bias.data != nullptr) z = z + load(bias, i, extent);
    if (sum.data != nullptr) {
      prefetch_along(sum, i);
      store(z, sum, i, extent);
      if (!kIsFloat<T> && round) return load(sum, i, extent);
    }
    return round ? round_to<T>(z) : z;
  }
};

template <typename T>
struct Gated {
  StridedPtr<T> from;
  const float* silu;  // null if the gate comes after the norm

  HWY_INLINE Gated(const Gate& gate, const Tile& tile, const Row& row)
      : from{static_cast<T*>(row.from), tile.from_stride},
        silu(gate.first() ? gate.silu(tile, row) : nullptr) {}

  template <typename Extent>
  HWY_INLINE Block operator()(int64_t i, Extent extent) const {
    const Block x = load(from, i, extent);
    return silu == nullptr ? x : x * load(silu + i);
  }
};

// ---- Scaling ----

// Divides a row by its rms. Given the correctly rounded inverse, one correction by the exact
// remainder gives the correctly rounded quotient (Markstein), unless the remainder underflows or an
// operand is not finite. Zeros and all such cases take the division instruction.
class RmsDivider {
 public:
  HWY_INLINE RmsDivider(float rms, float inverse)
      : rms_(hn::Set(kF32, rms)),
        inverse_(hn::Set(kF32, inverse)),
        least_(hn::Set(kF32, rms >= 0x1p-30F && rms <= 0x1p30F ? 0x1p-60F : NAN)) {}

  HWY_INLINE Block operator()(Block x) const {
    if (kSlowDivision &&
        HWY_LIKELY(hn::AllTrue(kF32, hn::Min(hn::Abs(x.first), hn::Abs(x.second)) >= least_))) {
      return {corrected(x.first), corrected(x.second)};
    }
    return {x.first / rms_, x.second / rms_};
  }

 private:
  // Narrower vectors divide as fast as they correct.
  static constexpr bool kSlowDivision = HWY_TARGET <= HWY_AVX3;

  HWY_INLINE Vec corrected(Vec x) const {
    const Vec quotient = x * inverse_;
    return hn::MulAdd(hn::NegMulAdd(quotient, rms_, x), inverse_, quotient);
  }

  Vec rms_;
  Vec inverse_;
  Vec least_;
};

// Gives the function that scales one block of a row. The two flags are constants in the kernels
// that most calls use.
template <typename T, WeightKind kKind>
HWY_INLINE auto scaler(const Tile& tile, const Row& row, const Rms& rms, auto divide, auto round,
                       const auto value, const Weigh<T, kKind> weigh, const auto put) {
  const size_t r = &row - tile.rows.data();
  const Vec inverse = hn::Set(kF32, rms.inverse[r]);
  const RmsDivider divided(rms.value[r], rms.inverse[r]);
  const void* later = tile.later(row).from;
  return [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
    prefetch<T>(later, i);
    Block unit = value(i, extent);
    if (divide) {
      unit = divided(unit);
    } else {
      unit = unit * Block{inverse, inverse};
    }
    if (round) unit = round_to<T>(unit);
    put(weigh(unit, i, extent), i, extent);
  };
}

template <typename T, WeightKind kKind>
HWY_INLINE auto plain_scaler(const Tile& tile, const Row& row, const Rms& rms, auto divide,
                             auto round, const Weights& weights) {
  const StridedPtr<T> to{static_cast<T*>(row.to)};
  return scaler(tile, row, rms, divide, round, Plain<T>{{static_cast<T*>(row.from)}},
                weights.of<T, kKind>(row), [to](Block v, int64_t i, auto extent) RK_INLINE_LAMBDA {
                  store(v, to, i, extent);
                });
}

template <typename T, WeightKind kKind>
HWY_NOINLINE void scale_plain(int64_t width, auto divide, auto round, const Weights weights,
                              const Tile& shared_tile, const Rms& rms) {
  const Tile tile = shared_tile;  // which no store can then change
  for_blocks<true>(tile.rows, width, true, [&](const Row& row) RK_INLINE_LAMBDA {
    return plain_scaler<T, kKind>(tile, row, rms, divide, round, weights);
  });
}

// Scales a wide row while it sums the next one, which reads and writes memory as steadily as a copy
// does. `rms` moves on to that row.
template <typename T, WeightKind kKind>
HWY_NOINLINE void scale_and_measure(const Operand& operand, auto round, const Weights& weights,
                                    const Tile& tile, Rms& rms) {
  const Row& row = tile.rows[0];
  const StridedPtr<T> next{static_cast<T*>(tile.later(row).from)};
  const StridedPtr<T> to{static_cast<T*>(row.to)};
  const auto scale = plain_scaler<T, kKind>(tile, row, rms, std::false_type{}, round, weights);
  WideSum sum;
  sum.add_row<T, true>(operand.width, true, [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
    prefetch_along(next, i);
    prefetch_along(to, i);
    const Block x = load(next, i, extent);
    scale(i, extent);
    return x * x;
  });
  hn::Store(hn::Set(kF32, sum.total()), kF32, rms.value.data());
  take_roots(operand, 1, rms);
}

bool is_dense(const Extras& extras) {
  using RK_ISA::is_dense;
  return is_dense(extras.residual) && is_dense(extras.bias) && is_dense(extras.sum) &&
         is_dense(extras.widened);
}

// Adds the residual again if there is one, and writes the extra outputs.
template <typename T, WeightKind kKind>
HWY_NOINLINE void scale_with_extras(const Operand& operand, const Extras& extras, bool dense,
                                    const Weights& weights, const Tile& tile, const Rms& rms) {
  const DType dtype = operand.result_dtype();
  constexpr bool kRegular = Weigh<T, kKind>::kRegular;
  for_blocks<kRegular>(tile.rows, operand.width, dense, [&](const Row& row) RK_INLINE_LAMBDA {
    const AnyPtr to({.data = row.to, .channel = tile.to_stride, .dtype = dtype}, 0);
    const StridedPtr<float> widened = row_ptr<float>(extras.widened, row);
    const auto put = [to, widened](Block v, int64_t i, auto extent) RK_INLINE_LAMBDA {
      if constexpr (kKind == WeightKind::kAny) {
        v = store<T>(v, to, i, extent);
      } else {
        store(v, to.as<T>(), i, extent);
        v = round_to<T>(v);
      }
      if (widened.data == nullptr) return;
      prefetch_along(widened, i);
      store(reorder<T, float>(v), widened, i, extent);
    };
    return scaler(tile, row, rms, operand.norm.divide, operand.norm.round_before_weight,
                  Added<T>(row, tile.from_stride, extras, true), weights.of<T, kKind>(row), put);
  });
}

template <typename T, WeightKind kKind>
HWY_NOINLINE void scale_with_gate(const Operand& operand, const Gate& gate, bool dense,
                                  const Weights& weights, const Tile& tile, const Rms& rms) {
  constexpr bool kRegular = Weigh<T, kKind>::kRegular;
  for_blocks<kRegular>(tile.rows, operand.width, dense, [&](const Row& row) RK_INLINE_LAMBDA {
    const StridedPtr<T> to{static_cast<T*>(row.to), tile.to_stride};
    const float* silu = gate.first() ? nullptr : gate.silu(tile, row);
    const auto put = [to, silu](Block v, int64_t i, auto extent) RK_INLINE_LAMBDA {
      store(silu == nullptr ? v : round_to<T>(v) * load(silu + i), to, i, extent);
    };
    return scaler(tile, row, rms, operand.norm.divide, operand.norm.round_before_weight,
                  Gated<T>(gate, tile, row), weights.of<T, kKind>(row), put);
  });
}

// Returns whether `rms` has moved on to the next tile.
template <typename T>
bool finish(const Operand& operand, const Extras& extras, const Weights& weights, const Tile& tile,
            Rms& rms) {
  if (extras.inverse_rms) {
    for (size_t r = 0; r < (rms.inverse.shared() ? 1 : tile.rows.size()); ++r) {
      *row_ptr<float>(extras.inverse_rms, tile.rows[r]).data = rms.inverse[r];
    }
  }
  const Norm& norm = operand.norm;
  const bool converts = operand.result_dtype() != kDType<T>;
  const bool dense = tile.dense() && weights.dense() && is_dense(extras);
  bool moved_on = false;
  weights.with_kind(dense && !converts, [&](auto kind) HWY_ATTR {
    constexpr WeightKind kKind = decltype(kind)::value;
    if (kKind == WeightKind::kAny || extras.residual || extras.widened) {
      scale_with_extras<T, kKind>(operand, extras, dense, weights, tile, rms);
    } else if constexpr (kKind != WeightKind::kAny) {
      constexpr bool kRounds = !kIsFloat<T> && kKind != WeightKind::kNone;
      with_flag<kRounds>(norm.round_before_weight, [&](auto round) HWY_ATTR {
        moved_on =
            tile.continues && operand.width > kNarrowWidth && tile.rows.size() == 1 && !norm.divide;
        if (moved_on) return scale_and_measure<T, kKind>(operand, round, weights, tile, rms);
        with_flag(norm.divide, [&](auto divide) HWY_ATTR {
          scale_plain<T, kKind>(operand.width, divide, round, weights, tile, rms);
        });
      });
    }
  });
  return moved_on;
}

template <typename T>
void add_and_normalise(const Operand& operand, const Extras& extras, const Weights& weights,
                       Tile& tile) {
  // If the stored sum is what gets normalised, the second reading can be of that alone. If not, it
  // may only be stored then, since it may overwrite one of its own terms.
  const bool reread = extras.sum && (extras.round_sum || kIsFloat<T>);
  const int64_t stride = tile.from_stride;
  const bool dense = stride == 1 && is_dense(extras);
  Rms rms;
  with_form(dense, [&](auto regular) HWY_ATTR {
    measure_values<T, regular>(
        operand, tile, dense,
        [&](const Row& row) RK_INLINE_LAMBDA { return Added<T>(row, stride, extras, reread); },
        rms);
  });
  tile.continues = false;
  if (!reread) {
    finish<T>(operand, extras, weights, tile, rms);
    return;
  }
  for (Row& row : tile.rows) row.from = row_ptr<T>(extras.sum, row).data;
  tile.from_stride = extras.sum.channel;
  finish<T>(operand, {.widened = extras.widened, .inverse_rms = extras.inverse_rms}, weights, tile,
            rms);
}

template <typename T>
void gate_and_normalise(const Operand& operand, const Gate& gate, const Weights& weights,
                        const Tile& tile) {
  gate.prepare(tile);
  Rms rms;
  measure(operand, gate, tile, rms);
  const bool dense = tile.dense() && weights.dense();
  weights.with_kind(dense, [&](auto kind) HWY_ATTR {
    scale_with_gate<T, decltype(kind)::value>(operand, gate, dense, weights, tile, rms);
  });
}

}  // namespace

Weights::Weights(const Operand& operand, const TaskRange& range, Scratch& scratch)
    : norm_(&operand.norm) {
  const View& weight = operand.norm.weight;
  if (!operand.norm || !weight) return;
  const bool converts = weight.dtype != operand.in.dtype || !is_dense(weight) || norm_->unit_offset;
  kind_ = converts ? WeightKind::kAny : WeightKind::kOfT;
  if (weight.batch != 0 || weight.token != 0) return;
  const int64_t heads = weight.head == 0 ? 1 : operand.heads;
  const int64_t padded = whole_blocks(operand.width);
  const int64_t uses = (range.tokens.end - range.tokens.begin) * (operand.heads / heads);
  const int64_t limit = converts ? kMostPreparedWeights : kNarrowWidth;
  if (uses < (converts ? 2 : 64) || heads * padded > limit) return;

  auto* prepared = scratch.take<float>(heads * padded);
  with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t head = 0; head < heads; ++head) {
      const Weigh<T, WeightKind::kAny> weigh{
          nullptr, {weight, head * weight.head}, operand.norm.unit_offset};
      for_blocks<false>(operand.width, weight.channel == 1,
                        [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
                          store(weigh(splat(1), i, extent), prepared + (head * padded) + i);
                        });
    }
  });
  kind_ = WeightKind::kPrepared;
  prepared_ = prepared;
  head_stride_ = heads == 1 ? 0 : padded;
}

void measure(const Operand& operand, const Tile& tile, Rms& rms) {
  const int64_t stride = tile.from_stride;
  with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
    const auto value_of = [stride](const Row& row) RK_INLINE_LAMBDA {
      return Plain<T>{{static_cast<T*>(row.from), stride}};
    };
    with_form(stride == 1, [&](auto regular) HWY_ATTR {
      measure_values<T, regular>(operand, tile, stride == 1, value_of, rms);
    });
  });
}

void measure(const Operand& operand, const Gate& gate, const Tile& tile, Rms& rms) {
  if (!gate || !gate.first()) return measure(operand, tile, rms);
  const bool dense = tile.from_stride == 1;
  with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
    const auto value_of = [&](const Row& row)
                              RK_INLINE_LAMBDA { return Gated<T>(gate, tile, row); };
    with_form(dense, [&](auto regular) HWY_ATTR {
      measure_values<T, regular>(operand, tile, dense, value_of, rms);
    });
  });
}

void Normaliser::run(const Extras& extras, Tile& tile) {
  const Operand& operand = *operand_;
  with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
    if (extras.residual) return add_and_normalise<T>(operand, extras, weights_, tile);
    if (gate_) return gate_and_normalise<T>(operand, gate_, weights_, tile);
    if (!ahead_) measure(operand, tile, rms_);
    ahead_ = finish<T>(operand, extras, weights_, tile, rms_);
  });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
