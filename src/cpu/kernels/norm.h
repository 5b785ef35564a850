// The norm stage, and what its gradient shares with it. For *_simd.cc files only.
#pragma once

#include "cpu/kernels/gate.h"
#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"
#include "cpu/simd/sums.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {

// How a kernel reads weights. kAny goes with the kernel's general form, the others with the
// regular.
enum class WeightKind : uint8_t { kNone, kPrepared, kOfT, kAny };

// Multiplies blocks of one row by their weights.
template <typename T, WeightKind kKind>
struct Weigh {
  static constexpr bool kRegular = kKind != WeightKind::kAny;

  const float* prepared = nullptr;
  AnyPtr ptr;
  bool unit_offset = false;

  template <typename Extent>
  HWY_INLINE Block operator()(Block v, int64_t i, Extent extent) const {
    if constexpr (kKind == WeightKind::kNone) return v;
    if constexpr (kKind == WeightKind::kPrepared) return v * load(prepared + i);
    if constexpr (kKind == WeightKind::kOfT) return v * load(ptr.as<T>(), i, extent);
    if constexpr (kKind == WeightKind::kAny) {
      if (prepared != nullptr) return v * load(prepared + i);
      if (ptr.data == nullptr) return v;
      const Block weight = load<T>(ptr, i, extent);
      return v * (unit_offset ? splat(1) + weight : weight);
    }
  }
};

// An operand's weights. Those that would need converting for every row are converted once.
class Weights {
 public:
  Weights() = default;
  Weights(const Operand& operand, const TaskRange& range, Scratch& scratch);

  bool dense() const { return prepared_ != nullptr || is_dense(norm_->weight); }

  // Whether floats() may be used, in an fp32 operand.
  bool plain() const { return kind_ == WeightKind::kPrepared || kind_ == WeightKind::kOfT; }
  HWY_INLINE StridedPtr<float> floats(const Row& row) const {
    if (prepared_ != nullptr) return {prepared_ + (row.head * head_stride_)};
    return row_ptr<float>(norm_->weight, row);
  }

  // Calls body with a std::integral_constant of the kind.
  template <typename Body>
  HWY_INLINE void with_kind(bool regular, const Body& body) const {
    using enum WeightKind;
    if constexpr (kHasRegular) {
      if (regular && kind_ == kNone) return body(std::integral_constant<WeightKind, kNone>{});
      if (regular && kind_ == kOfT) return body(std::integral_constant<WeightKind, kOfT>{});
      if (regular && kind_ == kPrepared) {
        return body(std::integral_constant<WeightKind, kPrepared>{});
      }
    }
    body(std::integral_constant<WeightKind, kAny>{});
  }

  template <typename T, WeightKind kKind>
  HWY_INLINE Weigh<T, kKind> of(const Row& row) const {
    if (kKind == WeightKind::kPrepared || (kKind == WeightKind::kAny && prepared_ != nullptr)) {
      return {.prepared = prepared_ + (row.head * head_stride_)};
    }
    return {nullptr, {norm_->weight, row.offset_in(norm_->weight)}, norm_->unit_offset};
  }

 private:
  const Norm* norm_ = nullptr;
  float* prepared_ = nullptr;
  int64_t head_stride_ = 0;
  WeightKind kind_ = WeightKind::kNone;
};

// How many terms each of an operand's sums has.
inline float term_count(const Operand& operand) {
  return static_cast<float>(int64_t{operand.width} *
                            (operand.norm.across_heads ? operand.heads : 1));
}

struct Rms {
  PerRow value;
  PerRow inverse;
};

// Of the tile's `from` rows.
void measure(const Operand& operand, const Tile& tile, Rms& rms);
// The same, after a gate that comes first. `gate` is prepared for the tile.
void measure(const Operand& operand, const Gate& gate, const Tile& tile, Rms& rms);

// The norm of one operand, whose tiles it is given in order.
class Normaliser {
 public:
  Normaliser() = default;
  Normaliser(const Operand& operand, const Extras& extras, const TaskRange& range, Scratch& scratch)
      : operand_(&operand),
        weights_(operand, range, scratch),
        gate_(operand, extras, false, scratch) {}

  const Weights& weights() const { return weights_; }
  void run(const Extras& extras, Tile& tile);

 private:
  const Operand* operand_ = nullptr;
  Weights weights_;
  Gate gate_;
  Rms rms_;
  bool ahead_ = false;  // rms_ is already the next tile's
};

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
