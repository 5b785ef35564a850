// One task's share of a backward pass. core/pass.h has the formulas.
#include <type_traits>
#include <utility>

#include "cpu/kernels/norm.h"
#include "cpu/kernels/rotate.h"
#include "cpu/kernels/tasks.h"
#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"
#include "cpu/simd/sums.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

static_assert(WeightTotals::kPadding % kBlock == 0);

struct Gradient {
  const Operand& operand;
  const Weights& weights;
  const View& upstream;
  const View& upstream_sum;
  const Gate& gate;
  const View& gate_gradient;
  const WeightTotals& totals;
  int64_t task;
};

// One row's gate, as the gradient of its norm sees it.
template <typename T>
struct RowGate {
  HWY_INLINE RowGate(const Gradient& gradient, const Tile& tile, const Row& row)
      : silu(gradient.gate.silu(tile, row)),
        derivative(gradient.gate.derivative(tile, row)),
        out(row_ptr<T>(gradient.gate_gradient, row)),
        first(gradient.gate.first()) {}

  // What the norm takes for its input, and for its upstream gradient.
  HWY_INLINE Block input(Block x, int64_t i) const { return first ? x * load(silu + i) : x; }
  HWY_INLINE Block upstream(Block g, int64_t i) const { return first ? g : g * load(silu + i); }

  const float* silu;
  const float* derivative;
  StridedPtr<T> out;
  bool first;
};

struct NoGate {
  HWY_INLINE NoGate(const Gradient& /*gradient*/, const Tile& /*tile*/, const Row& /*row*/) {}
  static HWY_INLINE Block input(Block x, int64_t /*i*/) { return x; }
  static HWY_INLINE Block upstream(Block g, int64_t /*i*/) { return g; }
};

// The tile's `from` rows are g.
template <typename T, WeightKind kKind, bool kGated>
HWY_NOINLINE void differentiate(const Gradient& gradient, const Tile& tile, bool dense,
                                const Rms& rms) {
  constexpr bool kRegular = Weigh<T, kKind>::kRegular;
  const Operand& operand = gradient.operand;
  using GateOfRow = std::conditional_t<kGated, RowGate<T>, NoGate>;
  const auto products_of = [&](const Row& row) RK_INLINE_LAMBDA {
    const StridedPtr<T> upstream{static_cast<T*>(row.from), tile.from_stride};
    const StridedPtr<T> in = row_ptr<T>(operand.in, row);
    const auto weigh = gradient.weights.of<T, kKind>(row);
    const GateOfRow gate(gradient, tile, row);
    return [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
      const Block g = gate.upstream(load(upstream, i, extent), i);
      return weigh(g, i, extent) * gate.input(load(in, i, extent), i);
    };
  };
  PerRow sums;
  sum_rows<T, kRegular>(tile.rows, operand.width, dense, operand.norm.across_heads, products_of,
                        sums);

  const float count = term_count(operand);
  for_blocks<kRegular>(tile.rows, operand.width, dense, [&](const Row& row) RK_INLINE_LAMBDA {
    const size_t index = &row - tile.rows.data();
    const StridedPtr<T> upstream{static_cast<T*>(row.from), tile.from_stride};
    const StridedPtr<T> in = row_ptr<T>(operand.in, row);
    const StridedPtr<T> out = row_ptr<T>(operand.out, row);
    const StridedPtr<T> added = row_ptr<T>(gradient.upstream_sum, row);
    const auto weigh = gradient.weights.of<T, kKind>(row);
    const GateOfRow gate(gradient, tile, row);
    const WeightTotals& totals = gradient.totals;
    float* total = totals.data == nullptr ? nullptr : totals.at(gradient.task, row.head);
    const float inverse = rms.inverse[index];
    const Vec inverses = hn::Set(kF32, inverse);
    const Vec ks = hn::Set(kF32, ((sums[index] * inverse) * inverse) / count);
    const void* later = tile.later(row).from;
    const void* later_upstream = row_ptr<T>(gradient.upstream, tile.later(row)).data;
    return [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
      prefetch<T>(later, i);
      prefetch<T>(later_upstream, i);
      const Block r{inverses, inverses};
      const Block k{ks, ks};
      const Block dy = load(upstream, i, extent);
      const Block x = load(in, i, extent);
      const Block g = gate.upstream(dy, i);
      const Block u = gate.input(x, i);
      Block dx = (weigh(g, i, extent) - (u * k)) * r;
      if constexpr (kGated) {
        const Block of_silu = gate.first ? dx * x : dy * weigh(x * r, i, extent);
        store(of_silu * load(gate.derivative + i), gate.out, i, extent);
        if (gate.first) dx = dx * load(gate.silu + i);
      } else if (added.data != nullptr) {
        dx = dx + load(added, i, extent);
      }
      store(dx, out, i, extent);
      if (total != nullptr) store(load(total + i) + (g * (u * r)), total + i);
    };
  });
}

// Makes the tile's `from` rows g: the upstream gradient, rotated back into `room` if need be.
template <typename T>
void take_upstream(const Operand& operand, const View& upstream, const Rotator& rotator, void* room,
                   Tile& tile) {
  for (Row& row : tile.rows) row.from = row_ptr<T>(upstream, row).data;
  tile.from_stride = upstream.channel;
  if (!operand.rotate) return;
  T* next = static_cast<T*>(room);
  for (Row& row : tile.rows) row.to = std::exchange(next, next + whole_blocks(operand.width));
  tile.to_stride = 1;
  rotator.rotate(operand, tile);
  tile.advance();
}

}  // namespace

void run_backward_task(const Backward& backward, const TaskRange& range, const WeightTotals* totals,
                       int64_t index) {
  const Pass& pass = backward.pass;
  Scratch scratch;
  Rotator rotator(pass, scratch);
  TileIterator tiles(pass, range, rotator.table_floats(), scratch);
  auto* room =
      scratch.take<float>(pass.rotation.pairs == 0 ? 0 : kTileRows * kMaxFusedBackwardWidth);
  const Gate gate(pass.operands[0], pass.extras, true, scratch);
  Weights weights[kMaxOperands];
  for (int i = 0; i < pass.operand_count; ++i) {
    weights[i] = {pass.operands[i], range, scratch};
    if (totals[i].data != nullptr) std::fill(totals[i].at(index, 0), totals[i].at(index + 1, 0), 0);
  }
  for (auto places = tiles.next_tokens(); !places.empty(); places = tiles.next_tokens()) {
    rotator.prepare(places);
    for (int i = 0; i < pass.operand_count; ++i) {
      const Operand& operand = pass.operands[i];
      const View& upstream = backward.upstream[i];
      tiles.begin(operand);
      const Gradient gradient{
          operand,   weights[i], upstream, backward.upstream_sum, gate, backward.gate_gradient,
          totals[i], index};
      const bool dense = (operand.rotate || is_dense(upstream)) && is_dense(operand.in) &&
                         is_dense(operand.out) && is_dense(backward.upstream_sum) &&
                         is_dense(backward.gate_gradient) && weights[i].dense();
      for (Tile tile; tiles.next_tile(tile);) {
        if (gate) gate.prepare(tile);
        Rms rms;
        measure(operand, gate, tile, rms);
        with_type(pass.dtype(), [&]<typename T>(T) HWY_ATTR {
          take_upstream<T>(operand, upstream, rotator, room, tile);
          weights[i].with_kind(dense, [&](auto kind) HWY_ATTR {
            with_flag(static_cast<bool>(gate), [&](auto gated) HWY_ATTR {
              differentiate<T, decltype(kind)::value, gated>(gradient, tile, dense, rms);
            });
          });
        });
      }
    }
  }
}

void store_weight_gradient(const Operand& operand, const View& gradient, const WeightTotals& totals,
                           int64_t tasks) {
  with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t head = 0; head < totals.heads; ++head) {
      float* sum = totals.at(0, head);
      for (int64_t task = 1; task < tasks; ++task) {
        const float* total = totals.at(task, head);
        for (int64_t i = 0; i < operand.width; i += kBlock) {
          store(load(sum + i) + load(total + i), sum + i);
        }
      }
      const AnyPtr out(gradient, head * gradient.head);
      for_blocks<false>(operand.width, out.stride == 1,
                        [&](int64_t i, auto extent)
                            RK_INLINE_LAMBDA { store<T>(load(sum + i), out, i, extent); });
    }
  });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
