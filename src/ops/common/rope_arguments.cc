#include "ops/common/rope_arguments.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/fault.h"

namespace rk {
namespace {

Tensor index_tensor(const char* name, const DLTensor* tensor, const Tensor& q) {
  return Tensor(name, tensor).require_index_type().require_device_of(q);
}

// A value in host memory that a GPU call takes along with its launch.
bool is_number(const Tensor& tensor, const Tensor& q) {
  return tensor.rank() == 0 && tensor.device().device_type == kDLCPU &&
         q.device().device_type != kDLCPU;
}

// Whether axes [first, end) of `tensor` are [tokens] or [batch or 1, tokens].
bool covers_tokens(const Tensor& tensor, int first, int end, const Pass& pass) {
  if (end - first != 1 && end - first != 2) return false;
  return tensor.size(end - 1) == pass.tokens &&
         (end - first == 1 || tensor.size(first) == 1 || tensor.size(first) == pass.batch);
}

void describe_mapped_ids(const rk_positions& given, const Tensor& ids, Pass& pass) {
  require(covers_tokens(ids, 1, ids.rank(), pass) && ids.size(0) >= 1 && ids.size(0) <= kMaxAxes,
          "with an axis_map, positions must have shape [axes, ", pass.tokens, "] or [axes, ",
          pass.batch, ", ", pass.tokens, "] with 1 to ", kMaxAxes, " axes, got ", ids.shape());
  const int pairs = pass.rotation.pairs;
  require(given.axis_map_size == pairs, "axis_map must have one entry for each of the table's ",
          pairs, " columns, got ", given.axis_map_size);
  require(pairs <= kMaxMappedPairs, "axis_map must have at most ", kMaxMappedPairs,
          " entries, got ", pairs);
  Positions& positions = pass.positions;
  positions.axes = static_cast<uint8_t>(ids.size(0));
  positions.ids = ids.rank() == 2 ? ids.view(0, -1, -2, 0) : ids.view(-2, -1, -3, 0);
  for (int pair = 0; pair < pairs; ++pair) {
    const int axis = given.axis_map[pair];
    require(axis < positions.axes, "axis_map[", pair, "] must be below the ", ids.size(0),
            " axes of positions, got ", axis);
    positions.set_axis(pair, axis);
  }
}

void describe_positions(const rk_positions& given, const Tensor& q, Pass& pass) {
  require(given.axis_map != nullptr || given.axis_map_size == 0,
          "axis_map is null, but its size is ", given.axis_map_size);
  Positions& positions = pass.positions;
  if (given.ids != nullptr) {
    require(given.starts == nullptr && given.cu_seqlens == nullptr,
            "positions must be ids, or else starts and cu_seqlens, not both");
    const Tensor ids = index_tensor("positions", given.ids, q);
    positions.source = PositionSource::kIds;
    if (given.axis_map != nullptr) return describe_mapped_ids(given, ids, pass);
    require(covers_tokens(ids, 0, ids.rank(), pass), "positions must have shape [", pass.tokens,
            "] or [", pass.batch, ", ", pass.tokens, "], got ", ids.shape());
    positions.ids = ids.view(-2, -1, 0, 0);
    return;
  }
  require(given.axis_map == nullptr, "axis_map needs position ids");

  int64_t sequences = pass.batch;
  if (given.cu_seqlens != nullptr) {
    const Tensor bounds = index_tensor("cu_seqlens", given.cu_seqlens, q);
    require(pass.batch == 1, "cu_seqlens needs a batch of 1, got ", pass.batch);
    require(bounds.rank() == 1 && bounds.size(0) >= (pass.tokens > 0 ? 2 : 1),
            "cu_seqlens must have shape [sequences + 1], got ", bounds.shape());
    sequences = bounds.size(0) - 1;
    positions.source = PositionSource::kPacked;
    positions.bounds = bounds.view(-1, 0, 0, 0);
    positions.sequences = narrow_extent(sequences, "the number of sequences");
  }
  if (given.starts != nullptr) {
    const Tensor starts = Tensor("starts", given.starts).require_index_type();
    require(starts.rank() <= 1 && (starts.count() == 1 || starts.count() == sequences),
            "starts must be one value or have shape [", sequences, "], got ", starts.shape());
    if (given.cu_seqlens == nullptr) positions.source = PositionSource::kStarts;
    if (is_number(starts, q)) {
      positions.fixed_start = read_index(starts.view(0, 0, 0, 0), 0);
    } else {
      positions.ids = starts.require_device_of(q).view(-1, 0, 0, 0);
    }
  }
}

void describe_options(const rk_rotation& given, Pass& pass) {
  const int32_t pairing = given.pairing;
  require(pairing >= RK_PAIRING_HALF && pairing <= RK_PAIRING_NONE,
          "pairing must be an rk_pairing, got ", pairing);
  require(given.rounding == RK_ROUNDING_FP32 || given.rounding == RK_ROUNDING_STEPWISE,
          "rounding must be an rk_rounding, got ", given.rounding);
  require(given.bad_position == RK_BAD_POSITION_ERROR || given.bad_position == RK_BAD_POSITION_KEEP,
          "bad_position must be an rk_bad_position, got ", given.bad_position);
  Rotation& rotation = pass.rotation;
  rotation.read_interleaved =
      pairing == RK_PAIRING_INTERLEAVED || pairing == RK_PAIRING_INTERLEAVED_TO_HALF;
  rotation.write_interleaved =
      pairing == RK_PAIRING_INTERLEAVED || pairing == RK_PAIRING_HALF_TO_INTERLEAVED;
  rotation.rounding = given.rounding == RK_ROUNDING_FP32 ? Rounding::kFp32 : Rounding::kStepwise;
  rotation.inverse = given.inverse != 0;
  pass.positions.keep_bad = given.bad_position == RK_BAD_POSITION_KEEP;
}

// An output, and its scale if it is fp8.
struct Destination {
  const char* name;
  const char* scale_name;
  const DLTensor* tensor;
  const DLTensor* scale;
};

void describe_scale(const Destination& to, const Tensor& q, Operand& operand) {
  if (!is_fp8(operand.out.dtype)) {
    require(to.scale == nullptr, to.scale_name, " is only for float8, but ", to.name, " is ",
            operand.out.dtype);
    return;
  }
  require(to.scale != nullptr, to.name, " is ", operand.out.dtype, ", so ", to.scale_name,
          " is required");
  const Tensor scale = Tensor(to.scale_name, to.scale).require_dtype(DType::kFloat32);
  if (is_number(scale, q)) {
    operand.fixed_scale = *static_cast<const float*>(scale.data());
    return require_usable_scale(to.scale_name, operand.fixed_scale, 0);
  }
  scale.require_device_of(q);
  require(scale.rank() <= 1 && (scale.count() == 1 || scale.count() == operand.heads),
          to.scale_name, " must be one value or have shape [", operand.heads, "], got ",
          scale.shape());
  operand.scale = scale.view(0, 0, -1, 0);
}

// Returns the number of blocks and the block size. A flat cache is one block.
std::array<int64_t, 2> describe_side(const Destination& side, int32_t layout, const Tensor& q,
                                     Operand& operand) {
  const Tensor tensor(side.name, side.tensor);
  tensor.require_device_of(q);
  const bool wide = q.dtype() == DType::kFloat32;
  const DType dtype = tensor.dtype();
  if (dtype != q.dtype() && !is_fp8(dtype) && !(wide && is_compute_type(dtype))) {
    fail(RK_INVALID_TYPE, side.name, " must be ", q.dtype(), wide ? ", float16, bfloat16" : "",
         ", float8_e4m3fn or float8_e5m2, got ", side.tensor->dtype);
  }
  const bool paged = layout == RK_CACHE_PAGED;
  const bool dense = layout == RK_CACHE_DENSE;
  const bool flat = paged && tensor.rank() == 3;
  const int slot_axis = paged ? -3 : -2;
  const int head_axis = paged ? -2 : -3;
  require((flat || tensor.rank() == 4) && tensor.size(head_axis) == operand.heads &&
              tensor.size(-1) == operand.width,
          side.name, " must have shape [",
          dense  ? "batch, "
          : flat ? "slots, "
                 : "blocks, ",
          paged && !flat ? "block_size, " : "", operand.heads, dense ? ", capacity" : "",
          paged || dense ? "" : ", block_size", ", ", operand.width, "], got ", tensor.shape());
  operand.out = tensor.view(-4, slot_axis, head_axis, -1);
  operand.to_cache = true;
  describe_scale(side, q, operand);
  return {flat ? 1 : tensor.size(0), tensor.size(slot_axis)};
}

void describe_slot_ids(const Tensor& ids, const rk_serving& serving, Pass& pass) {
  Slots& slots = pass.slots;
  const bool ranked = ids.rank() == 1 || ids.rank() == 2;
  const int64_t rows = ids.rank() == 2 ? ids.size(0) : 1;
  const bool ends_early = ranked && ids.size(-1) < pass.tokens;
  // Batch rows that shared slots would overwrite each other in a paged cache.
  const bool may_share = slots.dense || pass.tokens == 0;
  require(ranked && (ends_early ? serving.padded != 0 : ids.size(-1) == pass.tokens) &&
              (rows == pass.batch || (rows == 1 && may_share)),
          "slots must have one entry for each token of [", pass.batch, ", ", pass.tokens, "], got ",
          ids.shape(),
          ends_early && serving.padded == 0 ? ": set padded if the rest are padding" : "");
  slots.ids = ids.view(-2, -1, 0, 0);
  slots.tokens = ids.size(-1);
  if (slots.tokens == 0) slots.ids.data = &slots;  // present, but never read
  if (serving.padding_slot != nullptr) slots.padding = *serving.padding_slot;
}

}  // namespace

void describe_rotation(const rk_rotation& rotation, const Tensor& q, Pass& pass) {
  describe_options(rotation, pass);
  if (rotation.pairing == RK_PAIRING_NONE) {
    require(!rotation.cos && !rotation.sin, "RK_PAIRING_NONE takes no table");
    return;
  }
  const Tensor cos("cos", rotation.cos);
  cos.require_compute_type().require_device_of(q);
  const Tensor sin = Tensor("sin", rotation.sin).require_like(cos);
  require(cos.rank() >= 2 && cos.size(-1) >= 1,
          "the table must have shape [rows, R/2] with at least one column, got ", cos.shape());
  pass.rotation.cos = cos.view(-3, -2, 0, -1);
  pass.rotation.sin = sin.view(-3, -2, 0, -1);
  pass.rotation.rows = cos.size(-2);
  pass.rotation.pairs = narrow_extent(cos.size(-1), "the table's width");

  describe_positions(rotation.positions, q, pass);
  if (pass.positions.source == PositionSource::kTableRows) {
    require(covers_tokens(cos, 0, cos.rank() - 1, pass),
            "without positions the table must have one row for each token, [", pass.tokens,
            ", R/2] or [", pass.batch, ", ", pass.tokens, ", R/2], got ", cos.shape());
  } else {
    require(cos.rank() == 2, "with positions the table must have shape [rows, R/2], got ",
            cos.shape());
  }
}

void describe_q_scale(const DLTensor* scale, const Tensor& q, Pass& pass) {
  describe_scale({"q's output", "q_scale", nullptr, scale}, q, pass.operands[0]);
}

void describe_cache(const rk_rope_args& args, const rk_serving& serving, const Tensor& q,
                    Pass& pass) {
  const rk_cache& cache = *args.cache;
  require(cache.layout >= RK_CACHE_PAGED && cache.layout <= RK_CACHE_DENSE,
          "the cache's layout must be an rk_cache_layout, got ", cache.layout);
  const auto k = describe_side({"the k cache", "k_scale", cache.k, cache.k_scale}, cache.layout, q,
                               pass.operands[1]);
  if (pass.operand_count == 3) {
    const auto v = describe_side({"the v cache", "v_scale", cache.v, cache.v_scale}, cache.layout,
                                 q, pass.operands[2]);
    require(k == v, "the v cache must have the k cache's ", k[0], " x ", k[1], " slots, got ", v[0],
            " x ", v[1]);
  } else {
    require(cache.v_scale == nullptr, "v_scale needs a v cache");
  }

  Slots& slots = pass.slots;
  slots.used = true;
  slots.dense = cache.layout == RK_CACHE_DENSE;
  // Without a batch axis, the tokens of several sequences would all land in row 0.
  const bool batched = q.rank() == 4;
  require(!slots.dense || (batched ? k[0] >= pass.batch : k[0] == 1), "a dense cache must have ",
          batched ? "at least " : "", "q's batch of ", pass.batch, ", got ", k[0]);
  slots.capacity = narrow_extent(slots.dense ? k[1] : k[0] * k[1], "the number of cache slots");
  slots.block_size = narrow_extent(std::max<int64_t>(k[1], 1), "the cache's block size");
  if (cache.slots != nullptr)
    return describe_slot_ids(index_tensor("slots", cache.slots, q), serving, pass);

  require(slots.dense, "slots is required for a paged cache");
  require(serving.padding_slot == nullptr, "padding_slot needs slots");
  const rk_positions& positions = args.rotation.positions;
  if (pass.rotation.pairs == 0 && positions.axis_map == nullptr) {
    pass.rotation.rows = slots.capacity;
    describe_positions(positions, q, pass);
  }
  require(pass.positions.source != PositionSource::kTableRows && pass.positions.axes == 1,
          "slots is required, unless each token has one position to serve as its slot");
  require(pass.positions.sequences <= 1, "slots is required with cu_seqlens of ",
          pass.positions.sequences,
          " sequences, whose positions would collide in the one batch row of a dense cache");
}

}  // namespace rk
