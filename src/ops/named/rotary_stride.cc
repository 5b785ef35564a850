// The trailing-slice rotation of latent attention, as Ascend's operator defines it.
#include <array>

#include "core/overlap.h"
#include "dispatch/run.h"
#include "ops/named/elementwise.h"
#include "ops/named/rotary.h"
#include "ops/named/slice.h"

namespace rk::ops {
namespace {

void rotary_stride(Call& call) {
  const Input& x = call.input(0);
  const Input& sin = call.input(1);
  const Input& cos = call.input(2);
  const Input& out = call.input(3);
  const Input& past = call.input(4);
  const int64_t rotated = call.integer("rotary_dim");
  const bool keep_bad = call.flag("bad_position");
  if (x->dtype() != DType::kFloat16 && x->dtype() != DType::kBFloat16) {
    fail(RK_INVALID_TYPE, "x must be float16 or bfloat16, got ", x->dtype());
  }
  x.require_rank(4, 4, "[batch, tokens, heads, stride]");
  require(rotated > 0, "rotary_dim must be positive, got ", rotated);
  check_rotated_width("rotary_dim", rotated, x.size(3));
  check_token_size(x.size(2), rotated);
  check_tables(cos, sin, cos->require_compute_type().dtype(), rotated, "[rows, rotary_dim]");
  if (out) {
    out->require_dtype(x->dtype());
    out.require_shape_of(x);
  }
  if (past) {
    past->require_index_type();
    past.require_shape({x.size(0)}, "[batch]");
  }
  const Tensor* y =
      out && !call.asking() ? &*out : call.output(0, x->dtype(), OutputShape::like(x));
  if (call.asking()) return;

  Pass pass{.batch = x.size(0), .tokens = x.size(1), .operand_count = 1};
  Operand& operand = pass.operands[0];
  operand.in = from_channel(x->view(-4, -3, -2, -1), x.size(3) - rotated);
  operand.out = from_channel(y->view(-4, -3, -2, -1), x.size(3) - rotated);
  operand.heads = static_cast<int32_t>(x.size(2));
  operand.width = static_cast<int32_t>(rotated);
  operand.rotate = true;
  set_tables(pass, *cos, *sin);
  pass.rotation.pairs = operand.width / 2;
  pass.rotation.rounding = Rounding::kFp32TiesAway;
  pass.rotation.full_width = true;
  pass.positions.source = PositionSource::kStarts;
  if (past) {
    pass.positions.ids = past->view(-1, 0, 0, 0);
  } else {
    pass.positions.batch_step = pass.tokens;
  }
  pass.positions.skip_negative = true;
  pass.positions.keep_bad = keep_bad;
  // A y that starts at x but has other strides is not x: copy() then refuses it.
  const auto strides = [](const Tensor& t) {
    return std::array{t.stride(0), t.stride(1), t.stride(2), t.stride(3)};
  };
  if (!out && (y->data() != x->data() || strides(*y) != strides(*x))) {
    // The pass's own checks come first, so that a refused call has written nothing.
    reject_overlap(pass);
    require_runnable(pass, call.device());
    copy(*x, *y, call);
  }
  call.run(pass);
}

}  // namespace

extern constinit const Operator kRotaryStride{
    .schema = {.name = "rotary_stride",
               .inputs = {"x", "sin", "cos", "out", "past_lengths"},
               .outputs = {"y"},
               .attributes = {int_attribute("rotary_dim"), kBadPosition},
               .optional_inputs = mask(3, 4),
               .written_inputs = mask(3),
               .required_attributes = mask(0)},
    .body = rotary_stride};

}  // namespace rk::ops
