#include "cpu/kernels/gate.h"

#include <iterator>

#include "core/activation.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// In the steps that core/activation.h lists. They are one long chain, so two vectors take each
// step together.
HWY_INLINE Block sigmoid(Block z) {
  const Block one = splat(1);
  const Block exponent = z * splat(kMinusLog2E);
  const Vec least = hn::Set(kF32, kLeastExponent);
  const Block t = {hn::Max(exponent.first, least), hn::Max(exponent.second, least)};
  // Adding 1.5 x 2^23 rounds to an integer, and leaves that in the sum's lowest bits.
  const Block shift = splat(0x1.8p23F);
  const Block shifted = t + shift;
  const Block fraction = t - (shifted - shift);

  constexpr int kDegree = std::size(kExp2Coefficients) - 1;
  Block polynomial = splat(kExp2Coefficients[kDegree]);
  for (int i = kDegree - 1; i >= 0; --i) {
    polynomial = in_registers<float>((polynomial * fraction) + splat(kExp2Coefficients[i]));
  }
  // Within the limits the product with 2^n is exact, and is a sum of the exponents.
  const auto times_power = [](Vec v, Vec n) RK_INLINE_LAMBDA {
    return from_bits(bits_of(v) + hn::ShiftLeft<23>(bits_of(n)));
  };
  const Block sigma = one / (one + Block{times_power(polynomial.first, shifted.first),
                                         times_power(polynomial.second, shifted.second)});
  const Vec limit = hn::Set(kF32, kExponentLimit);
  return {hn::IfThenElseZero(exponent.first < limit, sigma.first),
          hn::IfThenElseZero(exponent.second < limit, sigma.second)};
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
        const Block sigma = sigmoid(z);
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
