#include "cuda/digest.h"

#include <bit>
#include <cstdlib>

#include "cuda/layout.h"

namespace rk::cuda {

bool has_direct_tables(const Pass& pass) {
  const View& cos = pass.rotation.cos;
  const View& sin = pass.rotation.sin;
  const int half = chunk_size(pass) / 2;
  return is_aligned(cos, half) && is_aligned(sin, half) && tables_match(pass.rotation) &&
         (cos.dtype == pass.dtype() || cos.dtype == DType::kFloat32);
}

Digester::Digester(const Plan& plan, int piece)
    : plan_(plan), pass_(plan.pass), shift_(std::countr_zero(static_cast<unsigned>(piece))) {}

Steps Digester::narrow(const View& view, int64_t batch, int64_t tokens, int64_t heads, int shift) {
  const auto scaled = [&](int64_t stride) { return shift < 0 ? stride * 2 : stride >> shift; };
  const int64_t reach = (std::abs(view.batch) * (batch - 1)) +
                        (std::abs(view.token) * (tokens - 1)) + (std::abs(view.head) * (heads - 1));
  fits_ = fits_ && scaled(reach) < (int64_t{1} << 30);
  return {static_cast<int32_t>(scaled(view.batch)), static_cast<int32_t>(scaled(view.token)),
          static_cast<int32_t>(scaled(view.head))};
}

Steps Digester::steps(const View& view, int operand_index) {
  return narrow(view, pass_.batch, pass_.tokens, pass_.operands[operand_index].heads, shift_);
}

DirectTokens Digester::tokens() {
  const Rotation& rotation = pass_.rotation;
  const auto index_steps = [&](const View& ids) {
    return narrow(ids, pass_.batch, pass_.tokens, 1, ids.dtype == DType::kInt64 ? -1 : 0);
  };
  const bool own_rows = pass_.positions.source == PositionSource::kTableRows;
  const bool apart = rotation.read_interleaved;
  const bool chunks = 1 << shift_ == chunk_size(pass_);
  Steps table = narrow(rotation.cos, pass_.batch, own_rows ? pass_.tokens : rotation.rows, 1,
                       chunks ? shift_ - 1 : 0);
  table.head = apart ? 1 : 2;
  return {
      .position_steps = index_steps(pass_.positions.ids),
      .slot_steps = index_steps(pass_.slots.ids),
      .table_steps = table,
      .table_gap = apart ? rotation.pairs >> shift_ : 1,
      .positions = static_cast<const int32_t*>(pass_.positions.ids.data),
      .slots = static_cast<const int32_t*>(pass_.slots.ids.data),
      .cos = static_cast<const char*>(rotation.cos.data),
      .sin = static_cast<const char*>(rotation.sin.data),
  };
}

DirectOperand Digester::operand(int index, bool shifted) {
  const Operand& operand = pass_.operands[index];
  const Layout& layout = plan_.layouts[index];
  const Slots& slots = pass_.slots;
  const bool paged = operand.to_cache && !slots.dense;
  const int64_t out_batch = paged ? slots.capacity / slots.block_size : pass_.batch;
  const int64_t out_tokens = paged              ? slots.block_size
                             : operand.to_cache ? slots.capacity
                                                : pass_.tokens;
  return {
      .first_block = layout.first_block,
      .threads = static_cast<uint32_t>(layout.threads),
      .items = layout.items,
      .groups = layout.groups,
      .heads = operand.heads,
      .rotated_items = layout.rotated_items,
      .plain_items = layout.plain_items,
      .leading_chunks = layout.leading_chunks,
      .chunks = operand.width >> shift_,
      .in_steps =
          narrow(operand.in, pass_.batch, pass_.tokens, operand.heads, shifted ? 0 : shift_),
      .out_steps = narrow(operand.out, out_batch, out_tokens, operand.heads, shift_),
      .settings = layout.settings,
      .weight_step = narrow(operand.norm.weight, 1, 1, operand.heads, shift_).head,
      .scale_step = narrow(operand.scale, 1, 1, operand.heads, 0).head,
      .in = static_cast<const char*>(operand.in.data),
      .out = static_cast<char*>(operand.out.data),
      .weight = static_cast<const char*>(operand.norm.weight.data),
      .scale = static_cast<const float*>(operand.scale.data),
  };
}

}  // namespace rk::cuda
