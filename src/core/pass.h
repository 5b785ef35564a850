// The description of one pass over memory, which every rotary and norm operator maps onto:
//
//   read head -> [add residual] -> [norm] -> [rotate] -> [norm] -> [quantise] -> write
//   read head -> [gate] -> norm -> [gate] -> write
//
// It holds only pointers, strides and options. Each stage ends by rounding to T, the operands'
// common input dtype.
#pragma once

#include <cstdint>
#include <utility>

#include "core/dtype.h"

namespace rk {

inline constexpr int kMaxOperands = 3;
inline constexpr int kMaxAxes = 4;
inline constexpr int kMaxMappedPairs = 512;
inline constexpr int kMaxTokenElements = 1 << 30;  // heads x width of one operand
// Pairings that move channels hold a whole head at once, so that they also work in place.
inline constexpr int kMaxRegroupedWidth = 1024;

// Up to kNarrowWidth, a row is summed in kPartials partials: partial j adds columns j, j + 64, ...
// in order; partials 0..31 and 32..63 are each folded at distances 16, 8, 4, 2, 1; the two results
// are added. A wider row is cut into segments of kSegment columns (the last may be short), each
// summed by that rule, and the segments' sums are then summed by that rule too, however many.
inline constexpr int kPartials = 64;
inline constexpr int kNarrowWidth = 1024;
inline constexpr int kSegment = 128;

// A tensor indexed as [batch, token, head, channel]. Strides are in elements and may be negative,
// or zero where the view is only read. A null `data` means "absent".
struct View {
  void* data = nullptr;
  int64_t batch = 0;
  int64_t token = 0;
  int64_t head = 0;
  int64_t channel = 0;
  DType dtype = DType::kFloat32;

  RK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  RK_HOST_DEVICE int64_t offset(int64_t b, int64_t s, int64_t h = 0) const {
    return (b * batch) + (s * token) + (h * head);
  }
};

enum class NormStage : uint8_t { kNone, kBeforeRotation, kAfterRotation };

// rms = sqrt(sum / count + eps); n = x * (1 / rms) or x / rms; result = n * w or n * (1 + w).
struct Norm {
  View weight;  // optional; any compute type; may vary along all four axes
  float eps = 0;
  NormStage stage = NormStage::kNone;
  bool divide = false;
  bool round_before_weight = false;
  bool unit_offset = false;
  bool across_heads = false;  // the row is all heads of a token, in order

  RK_HOST_DEVICE explicit operator bool() const { return stage != NormStage::kNone; }
};

struct Operand {
  View in;
  // Either the same elements as `in` or none of them. For a cache, `batch` strides over blocks and
  // `token` within one. Its dtype is T, unless the operand quantises(), or only normalises: then it
  // may be another compute type, to which the result is rounded in place of T.
  View out;
  View scale;  // fp32, along `head`. An fp8 output is saturate(rounded result / scale)
  Norm norm;
  float fixed_scale = 1;  // where `scale` is absent
  int32_t heads = 0;
  int32_t width = 0;
  int32_t offset = 0;  // first rotated channel
  bool rotate = false;
  bool to_cache = false;

  // Whether the result, rounded to T, is then narrowed: to fp8, or from fp32 to a 16-bit cache.
  bool quantises() const { return is_fp8(out.dtype) || (to_cache && out.dtype != in.dtype); }
  // What the last stage before that rounds to.
  DType result_dtype() const { return quantises() ? in.dtype : out.dtype; }
};

// Optional tensors of a pass that has one operand with a norm. Only `widened` goes with a rotation.
struct Extras {
  // The operand's value is z = (in + residual) + bias, in fp32. The residual is T, or else fp32
  // with no bias and no `round_sum`.
  View residual;
  View bias;              // T; needs `residual`
  View sum;               // of the residual's dtype; receives z rounded; needs `residual`
  View widened;           // fp32; receives the norm's rounded result
  View inverse_rms;       // fp32; receives 1 / rms at [batch, token, head or 0]
  bool round_sum = true;  // normalise the rounded z, as a separate add would give, or z itself
  // T, indexed as `in` is. It goes with no other extra, no rotation, no cache and no norm across
  // heads, and `out` is T. With s = silu(gate) in fp32 (core/activation.h), the result is the
  // norm's rounded result times s, or with `gate_first` the norm of the fp32 product in * s.
  View gate;
  bool gate_first = false;
};

enum class Rounding : uint8_t { kFp32, kStepwise, kFp32TiesAway };

struct Rotation {
  // One compute type for both. `token` strides over rows, `channel` over columns.
  View cos;
  View sin;
  int64_t rows = 0;
  int32_t pairs = 0;  // R / 2; 0 when no operand rotates
  float scale = 1;    // unless 1, c and s are first multiplied by it and rounded to T
  Rounding rounding = Rounding::kFp32;
  bool read_interleaved = false;
  bool write_interleaved = false;
  bool inverse = false;  // negate s
  // The tables have R columns: pair j is (a*cos[j] - b*sin[pairs + j], b*cos[pairs + j] +
  // a*sin[j]).
  bool full_width = false;
};

// The rotation that undoes `rotation`, which is also its gradient.
inline Rotation reversed(Rotation rotation) {
  std::swap(rotation.read_interleaved, rotation.write_interleaved);
  rotation.inverse = !rotation.inverse;
  return rotation;
}

enum class PositionSource : uint8_t {
  kTableRows,  // no positions: token (b, s) reads the table at offset(b, s)
  kIds,        // ids[b, s], with `head` striding over axes
  kStarts,     // starts[b] + b * batch_step + s
  kPacked,     // starts[i] + s - bounds[i], where bounds[i] <= s < bounds[i + 1]
};

// Index views are int32 or int64.
struct Positions {
  View ids;                 // the ids, or the starts along `batch`
  View bounds;              // kPacked: sequences + 1 cumulative lengths along `batch`
  int64_t fixed_start = 0;  // where starts are absent
  int64_t batch_step = 0;
  int64_t run = 0;  // kStarts: if not 0, every token is bad unless [start, start + run) fits
  int32_t sequences = 0;
  PositionSource source = PositionSource::kTableRows;
  uint8_t axes = 1;
  bool keep_bad = false;       // a bad token stays unrotated, with no error
  bool skip_negative = false;  // a token at a negative position is not written at all
  uint32_t axis_map[kMaxMappedPairs / 16] = {};  // two bits for each pair

  RK_HOST_DEVICE int axis_of(uint32_t pair) const {
    return static_cast<int>(axis_map[pair / 16] >> (pair % 16 * 2)) & 3;
  }
  void set_axis(int pair, int axis) {
    axis_map[pair / 16] |= static_cast<uint32_t>(axis) << (pair % 16 * 2);
  }
};

struct Slots {
  View ids;                    // [batch, token]; absent means that slot = position
  int64_t capacity = 0;        // valid slots are [0, capacity); below 2^31
  int64_t tokens = INT64_MAX;  // of a batch row that have an id; the rest are padding
  int64_t padding = -1;        // an id that marks padding, as -1 does
  int32_t block_size = 0;
  bool used = false;   // some operand goes to a cache
  bool dense = false;  // the block is the batch row, and the slot counts within it
};

struct Pass {
  int64_t batch = 0;
  int64_t tokens = 0;
  int32_t operand_count = 0;
  Operand operands[kMaxOperands];
  Rotation rotation;
  Slots slots;
  Positions positions;
  Extras extras;

  DType dtype() const { return operands[0].in.dtype; }
};

// Whether the operand's pairing moves channels.
RK_HOST_DEVICE bool regroups(const Pass& pass, const Operand& operand) {
  return operand.rotate && pass.rotation.read_interleaved != pass.rotation.write_interleaved;
}

// The gradient of a pass whose operands all have a norm, with no cache, and no extra but a gate.
// With x the row, g the upstream gradient after the reverse rotation (rounded to T), r = 1 / rms,
// and t = g * w (or g * (1 + w), or g), each operation rounding to fp32:
//
//   k  = ((sum(t * x) * r) * r) / count       summed in the same order as the squares
//   dx = [(t - x * k) * r + upstream_sum]     the addition only where upstream_sum is present
//   dw = the sum over rows of g * (x * r)     in an order that shapes, strides and device fix
//
// With a gate z, s and ds are silu(z) and its derivative, and w' is w, 1 + w or 1:
//
//   gate after:  g * s stands for g above, and dz = [(g * ((x * r) * w')) * ds]
//   gate first:  u = x * s stands for x above, du = (t - u * k) * r, dx = [du * s] and
//                dz = [(du * x) * ds]
//
// An operand that rotates has its norm before the rotation. On the CPU that is per head and at most
// kMaxFusedBackwardWidth wide, and on a GPU what cuda::fuses_gradient() allows. core/backward.cc
// composes the other cases from several passes.
inline constexpr int kMaxFusedBackwardWidth = 256;

struct Backward {
  // `in` is x, `out` receives dx, and the rotation is already the reverse one. `out` may be the
  // same elements as `in` or as `upstream` in an operand that does not rotate.
  Pass pass;
  View upstream[kMaxOperands];
  // Optional; any compute type. Heads are summed too where its own `head` stride is 0.
  // Weights never vary along batch or token here.
  View weight_gradient[kMaxOperands];
  View upstream_sum;  // optional; T; only with one operand that does not rotate
  // T; receives dz. Present just where pass.extras.gate is, and then `upstream_sum` is absent.
  View gate_gradient;
};

}  // namespace rk
