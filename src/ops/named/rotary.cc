#include "ops/named/rotary.h"

namespace rk::ops {
namespace {

View head_view(const Tensor& tensor, int64_t width) {
  if (tensor.rank() == 4) return tensor.view(-4, -2, -3, -1);
  View view = tensor.view(-3, -2, 0, -1);
  view.head = view.channel * width;
  return view;
}

}  // namespace

Heads read_heads(const Call& call, int64_t implied_width) {
  const Input& x = call.input(0);
  x->require_compute_type();
  x.require_rank(3, 4, "[batch, heads, tokens, width] or [batch, tokens, heads * width]");
  const int64_t num_heads = call.non_negative("num_heads");
  const int64_t rotated = call.non_negative("rotary_embedding_dim");

  Heads heads{.batch = x.size(0), .tokens = x.size(-2), .interleaved = call.flag("interleaved")};
  if (x.rank() == 4) {
    heads.count = x.size(1);
    heads.width = x.size(3);
  } else if (x.ranked()) {
    const int64_t hidden = x.size(2);
    const int64_t divisor = num_heads != 0 ? num_heads : implied_width;
    require(divisor != 0, "num_heads is needed for x of rank 3, got shape ", x.shape());
    int64_t quotient = kUnknown;
    if (known(hidden) && known(divisor)) {
      require(hidden % divisor == 0, "the last axis of x must be a multiple of ",
              num_heads != 0 ? "num_heads" : "twice the tables' width", " = ", divisor, ", got ",
              hidden);
      quotient = hidden / divisor;
    }
    heads.count = num_heads != 0 ? num_heads : quotient;
    heads.width = num_heads != 0 ? quotient : implied_width;
  }
  check_token_size(heads.count, heads.width);

  const int64_t width = rotated != 0 ? rotated : heads.width;
  if (known(width)) {
    check_rotated_width(
        rotated != 0 ? "rotary_embedding_dim" : "the rotated width (the whole head)", width,
        heads.width);
    heads.pairs = width / 2;
  }
  return heads;
}

void check_contrib_rules(const Call& call, const Heads& heads, int64_t rows, bool has_ids) {
  require(call.integer("rotary_embedding_dim") == 0 || call.integer("num_heads") > 0,
          "rotary_embedding_dim needs num_heads to be positive, got 0");
  const bool packed = call.flag("is_packed_batching");
  require(packed || !has_ids || !known(rows) || heads.tokens <= rows || heads.batch == 0,
          "the tables must have a row for each of the ", heads.tokens,
          " tokens unless is_packed_batching is 1, got ", rows, " rows");
}

void check_rotated_width(const char* name, int64_t rotated, int64_t width) {
  require(rotated % 2 == 0, name, " must be even, got ", rotated);
  require(!known(width) || rotated <= width, name, " must be at most the head width ", width,
          ", got ", rotated);
}

void check_tables(const Input& cos, const Input& sin, DType dtype, int64_t columns,
                  const char* layout) {
  for (const Input* table : {&cos, &sin}) {
    (*table)->require_dtype(dtype);
    table->require_rank(2, 2, layout);
    table->require_shape({table->size(0), columns}, layout);
  }
  sin.require_shape_of(cos);
}

Pass rotate_heads(const Tensor& x, const Tensor& y, const Heads& heads) {
  Pass pass{.batch = heads.batch, .tokens = heads.tokens, .operand_count = 1};
  Operand& operand = pass.operands[0];
  operand.in = head_view(x, heads.width);
  operand.out = head_view(y, heads.width);
  operand.heads = static_cast<int32_t>(heads.count);
  operand.width = static_cast<int32_t>(heads.width);
  operand.rotate = true;
  pass.rotation.pairs = static_cast<int32_t>(heads.pairs);
  pass.rotation.read_interleaved = heads.interleaved;
  pass.rotation.write_interleaved = heads.interleaved;
  return pass;
}

void set_tables(Pass& pass, const Tensor& cos, const Tensor& sin) {
  pass.rotation.cos = cos.view(-3, -2, 0, -1);
  pass.rotation.sin = sin.view(-3, -2, 0, -1);
  pass.rotation.rows = cos.size(-2);
}

void set_ids(Pass& pass, const Tensor& ids) {
  pass.positions.source = PositionSource::kIds;
  pass.positions.ids = ids.view(-2, -1, -3, 0);
}

void set_base(Pass& pass, const Tensor& base, int64_t batch_step, int64_t run) {
  pass.positions.source = PositionSource::kStarts;
  pass.positions.ids = base.view(0, 0, 0, 0);
  pass.positions.batch_step = batch_step;
  pass.positions.run = run;
}

}  // namespace rk::ops
