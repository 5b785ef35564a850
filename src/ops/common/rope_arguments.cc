#include "ops/common/rope_arguments.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace rk {
namespace {

Tensor index_tensor(const char* name, const DLTensor* tensor, const Tensor& q) {
  return Tensor(name, tensor).require_index_type().require_device_of(q);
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
    const Tensor starts = index_tensor("starts", given.starts, q);
    require(starts.rank() <= 1 && (starts.count() == 1 || starts.count() == sequences),
            "starts must be one value or have shape [", sequences, "], got ", starts.shape());
    if (given.cu_seqlens == nullptr) positions.source = PositionSource::kStarts;
    positions.ids = starts.view(-1, 0, 0, 0);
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

struct CacheSide {
  const char* name;
  const char* scale_name;
  const DLTensor* tensor;
  const DLTensor* scale;
};

void describe_scale(const CacheSide& side, const Tensor& q, Operand& operand) {
  const bool quantised = operand.out.dtype == DType::kFloat8E4M3FN;
  if (!quantised) {
    require(side.scale == nullptr, side.scale_name, " is only for a float8_e4m3fn cache, but ",
            side.name, " is ", operand.out.dtype);
    return;
  }
  require(side.scale != nullptr, side.name, " is float8_e4m3fn, so ", side.scale_name,
          " is required");
  const Tensor scale(side.scale_name, side.scale);
  scale.require_dtype(DType::kFloat32).require_device_of(q);
  require(scale.rank() <= 1 && (scale.count() == 1 || scale.count() == operand.heads),
          side.scale_name, " must be one value or have shape [", operand.heads, "], got ",
          scale.shape());
  operand.scale = scale.view(0, 0, -1, 0);
}

// Returns the number of blocks and the block size.
std::array<int64_t, 2> describe_side(const CacheSide& side, int32_t layout, const Tensor& q,
                                     Operand& operand) {
  const Tensor tensor(side.name, side.tensor);
  tensor.require_device_of(q);
  if (tensor.dtype() != q.dtype() && tensor.dtype() != DType::kFloat8E4M3FN) {
    fail(RK_INVALID_TYPE, side.name, " must be ", q.dtype(), " or float8_e4m3fn, got ",
         side.tensor->dtype);
  }
  const bool paged = layout == RK_CACHE_PAGED;
  const bool dense = layout == RK_CACHE_DENSE;
  const int slot_axis = paged ? -3 : -2;
  const int head_axis = paged ? -2 : -3;
  require(tensor.rank() == 4 && tensor.size(head_axis) == operand.heads &&
              tensor.size(-1) == operand.width,
          side.name, " must have shape [", dense ? "batch, " : "blocks, ",
          paged ? "block_size, " : "", operand.heads, dense ? ", capacity" : "",
          paged || dense ? "" : ", block_size", ", ", operand.width, "], got ", tensor.shape());
  operand.out = tensor.view(-4, slot_axis, head_axis, -1);
  operand.to_cache = true;
  describe_scale(side, q, operand);
  return {tensor.size(0), tensor.size(slot_axis)};
}

}  // namespace

void describe_rotation(const rk_rotation& rotation, const Tensor& q, Pass& pass) {
  describe_options(rotation, pass);
  if (rotation.pairing == RK_PAIRING_NONE) {
    const rk_positions& positions = rotation.positions;
    require(!rotation.cos && !rotation.sin && !positions.ids && !positions.starts &&
                !positions.cu_seqlens && !positions.axis_map,
            "RK_PAIRING_NONE takes no table or positions");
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

void describe_cache(const rk_cache& cache, const Tensor& q, Pass& pass) {
  require(cache.layout >= RK_CACHE_PAGED && cache.layout <= RK_CACHE_DENSE,
          "the cache's layout must be an rk_cache_layout, got ", cache.layout);
  const auto k = describe_side({"the k cache", "k_scale", cache.k, cache.k_scale}, cache.layout, q,
                               pass.operands[1]);
  const auto v = describe_side({"the v cache", "v_scale", cache.v, cache.v_scale}, cache.layout, q,
                               pass.operands[2]);
  require(k == v, "the v cache must have the k cache's ", k[0], " x ", k[1], " slots, got ", v[0],
          " x ", v[1]);

  Slots& slots = pass.slots;
  slots.used = true;
  slots.dense = cache.layout == RK_CACHE_DENSE;
  require(!slots.dense || k[0] == pass.batch, "a dense cache must have q's batch of ", pass.batch,
          ", got ", k[0]);
  slots.capacity = narrow_extent(slots.dense ? k[1] : k[0] * k[1], "the number of cache slots");
  slots.block_size = narrow_extent(std::max<int64_t>(k[1], 1), "the cache's block size");
  if (cache.slots == nullptr) {
    require(slots.dense, "slots is required for a paged cache");
    require(pass.positions.source != PositionSource::kTableRows && pass.positions.axes == 1,
            "slots is required, unless each token has one position to serve as its slot");
    require(pass.positions.sequences <= 1, "slots is required with cu_seqlens of ",
            pass.positions.sequences,
            " sequences, whose positions would collide in the one batch "
            "row of a dense cache");
    return;
  }
  const Tensor ids = index_tensor("slots", cache.slots, q);
  // Batch rows that shared slots would overwrite each other in a paged cache.
  require(covers_tokens(ids, 0, ids.rank(), pass) &&
              (slots.dense || ids.count() == pass.batch * pass.tokens),
          "slots must have one entry for each token of [", pass.batch, ", ", pass.tokens, "], got ",
          ids.shape());
  slots.ids = ids.view(-2, -1, 0, 0);
}

}  // namespace rk
