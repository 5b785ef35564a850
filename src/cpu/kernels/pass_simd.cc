// One task's share of a pass. Every stage rounds to T, so the stages can hand a tile on in the
// output's own memory, or in scratch where the output is quantised.
#include <memory>
#include <utility>

#include "cpu/kernels/norm.h"
#include "cpu/kernels/rotate.h"
#include "cpu/kernels/tasks.h"
#include "cpu/runtime/tiles.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

template <uint32_t kMantissaBits, uint32_t kBias, uint32_t kLargest>
struct Fp8 {
  // The saturated code of each lane.
  static HWY_INLINE Bits codes(Vec v) {
    constexpr uint32_t kLeastExponent = (128 - kBias) << 23U;
    constexpr uint32_t kDropped = 23 - kMantissaBits;
    const hn::RebindToSigned<decltype(kU32)> signed_tag;
    const auto as_signed = [&](Bits bits)
                               RK_INLINE_LAMBDA { return hn::BitCast(signed_tag, bits); };
    const auto size =
        hn::Min(as_signed(bits_of(hn::Abs(v))), as_signed(bits_of(hn::Set(kF32, kLargest))));
    const Bits exponent = hn::BitCast(kU32, hn::Max(size, as_signed(constant(kLeastExponent)))) &
                          constant(0x7F800000);
    // Adding 2^kDropped times that power of two rounds to the format's steps, and leaves their
    // count in the sum's lowest bits.
    const Vec sum = hn::BitCast(kF32, size) + from_bits(exponent + constant(kDropped << 23U));
    const Bits code = bits_of(sum) + hn::ShiftRight<kDropped>(exponent - constant(kLeastExponent));
    const Bits sign = hn::ShiftRight<24>(bits_of(v)) & constant(0x80);
    return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(v)), constant(0x7F), code) | sign;
  }
};

using E4M3 = Fp8<3, 7, 448>;
using E5M2 = Fp8<2, 15, 57'344>;

template <typename T, typename Format>
HWY_INLINE void store_fp8(Block v, uint8_t* to) {
  const hn::Rebind<uint8_t, decltype(kU16)> bytes;
  const auto first = hn::BitCast(kU16, Format::codes(v.first));
  const auto second = hn::BitCast(kU16, Format::codes(v.second));
  const auto words =
      kIsBF16<T> ? hn::InterleaveEven(kU16, first, second) : hn::ConcatEven(kU16, second, first);
  hn::StoreU(hn::TruncateTo(bytes, words), bytes, to);
}

// `Format` is an Fp8 or a 16-bit type.
template <typename T, typename Format, bool kRegular>
HWY_NOINLINE void quantise_rows(const Operand& operand, const Tile& tile, bool dense) {
  using Stored = std::conditional_t<std::is_empty_v<Format>, uint8_t, Format>;
  const View& out = operand.out;
  const auto* scales = static_cast<const float*>(operand.scale.data);
  for (const Row& row : tile.rows) {
    const Token& token = row.place->token;
    const int64_t offset =
        operand.to_cache ? out.offset(token.block, token.slot, row.head) : row.offset_in(out);
    const StridedPtr<T> from{static_cast<T*>(row.from), tile.from_stride};
    const StridedPtr<Stored> to{static_cast<Stored*>(out.data) + offset, out.channel};
    const Block scale =
        splat(scales == nullptr ? operand.fixed_scale : scales[row.head * operand.scale.head]);
    const Row later = tile.later(row);
    for_blocks<kRegular>(operand.width, dense,
                         [&]<typename Extent>(int64_t i, Extent extent) RK_INLINE_LAMBDA {
                           prefetch<T>(later.from, i);
                           prefetch<Stored>(later.to, i);
                           const Block v = load(from, i, extent);
                           if constexpr (sizeof(Stored) == 2) {
                             store(convert<T, Stored>(v), to, i, extent);
                           } else if constexpr (std::is_same_v<Extent, Whole>) {
                             store_fp8<T, Format>(v / scale, to.data + i);
                           } else {
                             uint8_t codes[kBlock];
                             store_fp8<T, Format>(v / scale, codes);
                             copy_strided({codes}, to + i, extent.count);
                           }
                         });
  }
}

template <typename T>
void quantise(const Operand& operand, const Tile& tile) {
  const DType dtype = operand.out.dtype;
  const bool dense = tile.from_stride == 1 && is_dense(operand.out);
  with_form(dense, [&](auto regular) HWY_ATTR {
    if constexpr (kIsFloat<T>) {
      if (dtype == DType::kFloat16) return quantise_rows<T, F16, regular>(operand, tile, dense);
      if (dtype == DType::kBFloat16) return quantise_rows<T, BF16, regular>(operand, tile, dense);
    }
    if (dtype == DType::kFloat8E5M2) return quantise_rows<T, E5M2, regular>(operand, tile, dense);
    quantise_rows<T, E4M3, regular>(operand, tile, dense);
  });
}

// A rotation from one unbroken fp32 array to another waits only for memory. On Zen 3 the hardware
// prefetches that faster alone; the Xeons that run AVX-512 need the help.
bool is_left_to_hardware(const Operand& operand) {
  return HWY_TARGET == HWY_AVX2 && operand.in.dtype == DType::kFloat32 && !operand.norm &&
         !operand.to_cache && operand.in.data != operand.out.data &&
         operand.in.head == operand.width && operand.out.head == operand.width;
}

class OperandStages {
 public:
  OperandStages() = default;
  OperandStages(const Operand& operand, const Extras& extras, const TaskRange& range,
                Scratch& scratch)
      : operand_(&operand), norm_(operand, extras, range, scratch) {
    if (operand.quantises() && (operand.norm || operand.rotate)) {
      between_ = scratch.take<std::byte>(tile_bytes(operand));
    }
  }

  void run(const Extras& extras, const Rotator& rotator, Tile& tile) {
    const Operand& operand = *operand_;
    if (is_left_to_hardware(operand)) tile.distance = 0;
    if (between_ != nullptr) {
      const int64_t row_bytes = whole_blocks(operand.width) * element_size(operand.in);
      std::byte* next = between_;
      for (Row& row : tile.rows) row.to = std::exchange(next, next + row_bytes);
      tile.to_stride = 1;
    }
    bool started = false;
    const auto next_stage = [&]() -> Tile& {
      if (std::exchange(started, true)) tile.advance();
      return tile;
    };
    const NormStage stage = operand.norm.stage;
    if (rotator.can_normalise(operand, norm_.weights())) {
      rotator.normalise_and_rotate(operand, norm_.weights(), next_stage());
    } else {
      if (stage == NormStage::kBeforeRotation) norm_.run(extras, next_stage());
      if (operand.rotate) rotator.rotate(operand, next_stage());
    }
    if (stage == NormStage::kAfterRotation) norm_.run(extras, next_stage());
    with_type(operand.in.dtype, [&]<typename T>(T) HWY_ATTR {
      if (operand.quantises()) {
        quantise<T>(operand, next_stage());
      } else if (!started) {
        copy_channels<T>(tile, 0, operand.width);
      }
    });
  }

 private:
  const Operand* operand_ = nullptr;
  Normaliser norm_;
  std::byte* between_ = nullptr;
};

}  // namespace

void run_task(const Pass& pass, const TaskRange& range) {
  Scratch scratch;
  Rotator rotator(pass, scratch);
  TileIterator tiles(pass, range, rotator.table_floats(), scratch);
  OperandStages stages[kMaxOperands];
  for (int i = 0; i < pass.operand_count; ++i)
    std::construct_at(stages + i, pass.operands[i], pass.extras, range, scratch);
  for (auto places = tiles.next_tokens(); !places.empty(); places = tiles.next_tokens()) {
    rotator.prepare(places);
    for (int i = 0; i < pass.operand_count; ++i) {
      tiles.begin(pass.operands[i]);
      for (Tile tile; tiles.next_tile(tile);) stages[i].run(pass.extras, rotator, tile);
    }
  }
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
