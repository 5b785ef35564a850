// The one list of compiled kernel variants. device/instantiate.cuh compiles exactly these, and
// select() takes the first that can run a pass and is worthwhile for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <span>

#include "cuda/dispatch/params.h"

namespace rk::cuda {

enum class Kernel : uint8_t {
  kRowNorm,
  kQkv,
  kGeneric,
  kProject,
  kProjectAppend,  // its options and weights are those of x's norm and of the pass
  kRowNormBackward,
  kQkvBackward,
  kGenericBackward,
  kCount,
};

// How the threads that hold a row sum it.
enum class Reduce : uint8_t {
  kShuffle,  // lanes of one warp. In the qkv kernels, only heads of 128 channels
  kSmem,     // qkv: any rows that a block can hold, through shared memory
  kBlock,    // row norm: a block to each row wider than kNarrowWidth
};

// The dtypes that a variant takes for a table or a weight.
enum class Storage : uint8_t { kSame, kFloat32, kAny };

struct Variant {
  Kernel kernel = Kernel::kGeneric;
  int vec = 1;        // channels of one access
  int fragments = 1;  // of a thread, each of 32 bytes
  Reduce reduce = Reduce::kShuffle;
  Storage table = Storage::kAny;
  Storage weight = Storage::kAny;
  Options options = kAllOptions;
  // The threads that one SM must be able to hold. This bounds both a block and a thread's
  // registers: to 64 at 1,024 threads, 80 at 768, 96 at 640 and 128 at 512.
  int max_threads = 1024;
  Options required = 0;  // among `options`, those that it cannot run without

  bool operator==(const Variant&) const = default;
};

constexpr bool is_projection(const Variant& variant) {
  return variant.kernel == Kernel::kProject || variant.kernel == Kernel::kProjectAppend;
}

std::ostream& operator<<(std::ostream& out, const Variant& variant);

namespace variant_list {

// Sets of options that variants are compiled for.
constexpr Options kLeanRope = kStepwise | kToCache;
constexpr Options kServing = kLeanRope | kQuantise | kFixedIndices;
constexpr Options kRope = kServing | kReadInterleaved | kWriteInterleaved | kInverse;
constexpr Options kAnyRope = kRope | kMovesChannels | kScaledTable | kMultiAxis;
constexpr Options kFullWidthRope = kRope | kFullWidthTable | kTiesAway;
constexpr Options kLeanNorm = kNorm | kWeighted | kDivide | kRoundBeforeWeight;
constexpr Options kNorm128 = kLeanNorm | kUnitOffset;
constexpr Options kAnyWidthNorm = kNorm128 | kInexactMean;
constexpr Options kAnyQkv = kAnyRope | kAnyWidthNorm | kNormAfterRotation | kWidened;
constexpr Options kRows = kAnyWidthNorm | kWeightPerHead | kWeightPerToken;
constexpr Options kResidualRows = kRows | kResidual | kSum;
constexpr Options kGatedRows = kRows | kGate;
constexpr Options kAnyRows =
    kResidualRows | kGatedRows | kBias | kUnroundedSum | kWidened | kInverseRms | kConvertedOutput;
constexpr Options kWideSum = kResidual | kUnroundedSum | kWideResidual;
constexpr Options kQkvGradient = (kRope & ~(kToCache | kQuantise)) | kAnyWidthNorm;

class Builder {
 public:
  // `full` is the channels of the widest access.
  constexpr explicit Builder(int full) : full_(full) {
    add_row_norms();
    for (int vec = full; vec >= 1; vec /= 2) add_rotations(vec);
    if (full == 8) add({kQkv, full, 4, kShuffle, kSame, kSame, kServing | kLeanNorm, 640});
    add_wide_qkv(2);
    add_wide_qkv(1);
    for (int vec = full / 2; vec >= 1; vec /= 2) add_narrow_qkv(vec);
    add({.kernel = Kernel::kGeneric, .max_threads = 512});
    add_projections();
    add_gradients();
    add({.kernel = Kernel::kGenericBackward, .max_threads = 512});
  }

  constexpr std::span<const Variant> variants() const { return {list_.data(), size_}; }

 private:
  using enum Kernel;
  using enum Reduce;
  using enum Storage;

  // Where T is float32, that storage is the same as T's.
  constexpr void add(const Variant& variant) {
    if (full_ == 4 && (variant.table == kFloat32 || variant.weight == kFloat32)) return;
    list_[size_++] = variant;
  }

  // A row of up to 128, 256 and kNarrowWidth columns, as {vec, fragments}.
  constexpr std::array<std::array<int, 2>, 3> narrow_rows() const {
    return {{{full_, 1}, {full_, 2}, {2, kNarrowWidth / kWarp / (2 * full_)}}};
  }

  constexpr void add_row_norms() {
    for (const auto [vec, fragments] : narrow_rows()) {
      add({kRowNorm, vec, fragments, kShuffle, kAny, kSame, kResidualRows, 1024});
      add({kRowNorm, vec, fragments, kShuffle, kAny, kSame, kGatedRows, fragments > 1 ? 640 : 768});
      add({kRowNorm, vec, fragments, kShuffle, kAny, kAny, kAnyRows, fragments > 1 ? 512 : 768});
    }
    for (const Options input : {Options{0}, Options{kUnalignedInput}}) {
      for (const int fragments : {4, 2, 1})
        add({kRowNorm, full_, fragments, kBlock, kAny, kSame, kResidualRows | input, 1024});
    }
    add({kRowNorm, full_, 1, kBlock, kAny, kSame, kGatedRows, 1024});
    add({kRowNorm, full_, 1, kBlock, kAny, kAny, kAnyRows, 1024});
    add({kRowNorm, full_, 2, kBlock, kAny, kAny, kAnyRows | kUnalignedInput, 1024});
    if (full_ == 4) return;
    const Options wide = kAnyWidthNorm | kWeightPerHead | kSum | kWideSum;
    for (const auto [vec, fragments] : narrow_rows())
      add({kRowNorm, vec, fragments, kShuffle, kAny, kAny, wide, fragments > 1 ? 512 : 1024,
           kWideSum});
    add({kRowNorm, full_, 1, kBlock, kAny, kAny, wide, 1024, kWideSum});
  }

  // Passes with no norm.
  constexpr void add_rotations(int vec) {
    for (const int fragments : {2, 1}) {
      if (vec == 1 && fragments == 2) continue;
      if (vec == full_) {
        for (const Storage table : {kSame, kFloat32})
          add({kQkv, vec, fragments, kShuffle, table, kSame, fragments == 1 ? kLeanRope : kRope});
        for (const Storage table : {kSame, kFloat32})
          if (fragments == 1) add({kQkv, vec, fragments, kShuffle, table, kSame, kServing});
        add({kQkv, vec, fragments, kShuffle, kSame, kSame, kAnyRope});
        if (full_ == 8) add({kQkv, vec, fragments, kShuffle, kAny, kSame, kFullWidthRope, 768});
      } else {
        add({kQkv, vec, fragments, kShuffle, kSame, kSame, kRope});
      }
      add({kQkv, vec, fragments, kShuffle, kAny, kSame, kAnyRope, 1024});
    }
  }

  // Passes with a norm, in the widest accesses.
  constexpr void add_wide_qkv(int fragments) {
    const int lean = fragments == 1 ? 1024 : 768;
    const int other = fragments == 1 ? 768 : 640;
    const Options usual = fragments == 1 ? kLeanRope | kLeanNorm : kRope | kNorm128;
    const Options one_head = fragments == 1 ? Options{kWeightPerHead} : 0;
    const auto add_qkv = [&](Reduce reduce, Storage table, Storage weight, Options options,
                             int threads) {
      add({kQkv, full_, fragments, reduce, table, weight, options, threads});
    };
    add_qkv(kShuffle, kSame, kSame, usual, lean);
    add_qkv(kShuffle, kFloat32, kSame, usual, other);
    for (const Storage table : {kSame, kFloat32}) {
      const Options widened = fragments == 2 && table == kSame ? Options{kWidened} : 0;
      add_qkv(kShuffle, table, kFloat32, usual | widened, other);
      if (fragments == 1) add_qkv(kShuffle, table, kSame, kServing | kLeanNorm, other);
      add_qkv(kShuffle, table, kSame, kAnyRope | kNorm128 | kNormAfterRotation | widened, other);
      add_qkv(kSmem, table, kSame, kRope | kAnyWidthNorm | one_head, other);
    }
    if (fragments == 2) add_qkv(kSmem, kSame, kSame, kRope | kMovesChannels | kAnyWidthNorm, other);
    add_qkv(kSmem, kSame, kSame, kAnyQkv | one_head, other);
    if (fragments == 2) {
      for (const Storage table : {kSame, kFloat32}) {
        add_qkv(kSmem, table, kSame, kRope | kAnyWidthNorm | kWeightPerHead, other);
        add_qkv(kSmem, table, kFloat32, kRope | kAnyWidthNorm, other);
      }
      add_qkv(kSmem, kAny, kAny, kAnyQkv, 512);
      add_qkv(kSmem, kSame, kSame, kRope | kAnyWidthNorm | kUnalignedInput, other);
      add_qkv(kSmem, kAny, kAny, kRope | kAnyWidthNorm | kUnalignedInput, other);
    } else {
      add_qkv(kSmem, kAny, kAny, kAnyQkv | kWeightPerHead, other);
    }
  }

  // Passes with a norm, where widths or addresses allow only narrower accesses.
  constexpr void add_narrow_qkv(int vec) {
    const int fragments = vec > 1 ? 2 : 1;
    add({kQkv, vec, fragments, kSmem, kSame, kSame, kRope | kAnyWidthNorm, 768});
    add({kQkv, vec, fragments, kSmem, kAny, kAny, kRope | kAnyWidthNorm, 768});
    add({kQkv, vec, 1, kSmem, kAny, kAny, kAnyQkv | kWeightPerHead, 640});
  }

  // Two blocks of the usual ones fit an SM, so that one can start while the previous projection's
  // still runs.
  constexpr void add_projections() {
    constexpr Options kUsualNorm = kAnyWidthNorm & ~kDivide;
    add({kProject, full_, 1, kShuffle, kAny, kSame, kUsualNorm, 512});
    for (const int vec : {full_, 1})
      add({kProject, vec, 1, kShuffle, kAny, kAny, kAnyWidthNorm, 512});
    if (full_ == 4) return;
    for (const Storage table : {kSame, kFloat32}) {
      add({kProjectAppend, full_, 1, kShuffle, table, kSame, kLeanRope | (kNorm128 & ~kDivide),
           512});
      add({kProjectAppend, full_, 1, kSmem, table, kSame, kRope | kUsualNorm | kWeightPerHead,
           512});
    }
    add({kProjectAppend, full_, 1, kSmem, kAny, kAny, (kAnyQkv & ~kWidened) | kWeightPerHead, 256});
  }

  constexpr void add_gradients() {
    for (const Options side : {kResidual, kGateAfter, kGateFirst}) {
      const Options gate = side & kGate;
      for (const auto [vec, fragments] : narrow_rows())
        add({kRowNormBackward, vec, fragments, kShuffle, kAny, kAny, kRows | side,
             gate != 0 && fragments * full_ > 8 ? 384 : 512, gate});
      for (int fragments = 1; fragments * full_ <= 16; fragments *= 2)
        add({kRowNormBackward, full_, fragments, kBlock, kAny, kAny, kRows | side, 512, gate});
    }
    for (const Storage table : {kSame, kFloat32}) {
      add({kQkvBackward, full_, 1, kShuffle, table, kAny, kQkvGradient | kWeightPerHead, 512});
      add({kQkvBackward, full_, 1, kSmem, table, kAny, kQkvGradient, 512});
      add({kQkvBackward, full_, 1, kSmem, table, kAny, kQkvGradient | kWeightPerHead, 512});
    }
    const Options any = kQkvGradient | kMultiAxis;
    add({kQkvBackward, full_, 1, kShuffle, kSame, kAny, any, 512});
    add({kQkvBackward, full_, 1, kSmem, kAny, kAny, any | kWeightPerHead, 512});
    add({kQkvBackward, full_ / 2, 1, kSmem, kSame, kAny, kQkvGradient, 512});
    add({kQkvBackward, full_ / 2, 1, kSmem, kAny, kAny, any, 512});
  }

  int full_;
  std::array<Variant, 128> list_ = {};
  size_t size_ = 0;
};

template <int kElementBytes>
inline constexpr Builder kBuilt(kVecBytes / kElementBytes);

}  // namespace variant_list

constexpr std::span<const Variant> variants_of(DType dtype) {
  return dtype == DType::kFloat32 ? variant_list::kBuilt<4>.variants()
                                  : variant_list::kBuilt<2>.variants();
}

// The code of variants_of(kType)[index], for cudaLaunchKernel.
template <Kernel kKernel, DType kType>
const void* kernel_code(size_t index);

// Takes WeightGradParams, with kWideColumns or kColumns to a block.
const void* weight_grad_kernel(bool wide);

}  // namespace rk::cuda
