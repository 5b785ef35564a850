#include "cpu/kernels/gate.h"

#include <iterator>

#include "core/activation.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// In the steps that core/activation.h lists.
HWY_INLINE Vec sigmoid(Vec z) {
  const Vec one = hn::Set(kF32, 1);
  const Vec exponent = z * hn::Set(kF32, kMinusLog2E);
  const Vec t = hn::Max(exponent, hn::Set(kF32, kLeastExponent));
  // Adding 1.5 x 2^23 rounds to an integer, and leaves that in the sum's lowest bits.
  const Vec shift = hn::Set(kF32, 0x1.8p23F);
  const Vec shifted = t + shift;
  const Vec fraction = t - (shifted - shift);
  const Vec power = from_bits(hn::ShiftLeft<23>(bits_of(shifted)) + bits_of(one));

  constexpr int kDegree = std::size(kExp2Coefficients) - 1;
  Vec polynomial = hn::Set(kF32, kExp2Coefficients[kDegree]);
  for (int i = kDegree - 1; i >= 0; --i) {
    polynomial = (polynomial * fraction) + hn::Set(kF32, kExp2Coefficients[i]);
  }
  return hn::IfThenElseZero(exponent < hn::Set(kF32, kExponentLimit),
                            one / (one + (polynomial * power)));
}

}  // namespace

Gate::Gate(const Operand& operand, const Extras& extras, bool with_derivative, Scratch& scratch)
    : extras_(&extras), width_(operand.width) {
  if (!extras.gate) return;
  const int64_t floats = tile_capacity(operand) * whole_blocks(width_);
  silu_ = scratch.take<float>(floats);
  if (with_derivative) derivative_ = scratch.take<float>(floats);
}

void Gate::prepare(const Tile& tile) const {
  const View& gate = extras_->gate;
  const bool dense = is_dense(gate);
  with_type(gate.dtype, [&]<typename T>(T) HWY_ATTR {
    const auto body_of = [&](const Row& row) RK_INLINE_LAMBDA {
      const StridedPtr<T> from = row_ptr<T>(gate, row);
      const void* later = row_ptr<T>(gate, tile.later(row)).data;
      float* silu = silu_ + offset(tile, row);
      float* derivative = derivative_ == nullptr ? nullptr : derivative_ + offset(tile, row);
      return [=](int64_t i, auto extent) RK_INLINE_LAMBDA {
        prefetch<T>(later, i);
        const Block z = load(from, i, extent);
        const Block sigma = {sigmoid(z.first), sigmoid(z.second)};
        store(z * sigma, silu + i);
        if (derivative == nullptr) return;
        store(sigma * (splat(1) + (z * (splat(1) - sigma))), derivative + i);
      };
    };
    with_form(dense, [&](auto regular)
                         HWY_ATTR { for_blocks<regular>(tile.rows, width_, dense, body_of); });
  });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
