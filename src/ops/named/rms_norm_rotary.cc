// com.microsoft RMSNormRotary-1.
#include "ops/named/rotary.h"
#include "ops/named/slice.h"

namespace rk::ops {
namespace {

void rms_norm_rotary(Call& call) {
  const Input& x = call.input(0);
  const Input& scale = call.input(1);
  const Input& ids = call.input(2);
  const Input& cos = call.input(3);
  const Input& sin = call.input(4);
  const float epsilon = call.epsilon();
  const bool fp32 = call.flag("use_fp32_arithmetic");
  const bool flatten = call.flag("flatten_batch");
  const bool prefill = call.prefill_numerics(5);
  const bool keep_bad = call.flag("bad_position");

  x->require_compute_type();
  x.require_rank(4, 4, "[batch, tokens, heads, stride]");
  const int64_t batch = x.size(0);
  const int64_t tokens = x.size(1);
  const Slice slice = Slice::read(call, 3);
  check_token_size(x.size(2), slice.width);
  const int64_t rotated = call.integer("rotary_embedding_dim");
  require(rotated > 0, "rotary_embedding_dim must be positive, got ", rotated);
  check_rotated_width("rotary_embedding_dim", rotated, slice.width);
  scale->require_dtype(DType::kFloat32);
  scale.require_shape({slice.width}, "[width]");
  check_tables(cos, sin, x->dtype(), rotated / 2);
  ids->require_index_type();
  const int64_t row_tokens = flatten ? times(batch, tokens) : tokens;
  const bool base = ids.may_be_scalar() || ids.may_be({1, 1});
  if (!base) {
    ids.require_shape({flatten ? 1 : batch, row_tokens},
                      "one base, or the output's [batch, tokens]");
  }

  const Extent b = Extent::of(0);
  const Extent s = Extent::of(1);
  const Extent n = Extent::of(2);
  const Tensor* y = call.output(
      0, x->dtype(), {flatten ? Extent::fixed(1) : b, flatten ? b * s : s, n * slice.extent});
  const Tensor* normalized = call.output(1, DType::kFloat32, {b, s, n, slice.extent});
  if (call.asking()) return;

  Pass pass{.batch = batch, .tokens = tokens, .operand_count = 1};
  Operand& operand = pass.operands[0];
  operand.in = from_channel(x->view(-4, -3, -2, -1), slice.start);
  operand.out = y->view(-3, -2, 0, -1);
  operand.out.head = operand.out.channel * slice.width;
  operand.norm = {.weight = scale->view(0, 0, 0, -1),
                  .eps = epsilon,
                  .stage = NormStage::kBeforeRotation,
                  .divide = !prefill};
  operand.heads = static_cast<int32_t>(x.size(2));
  operand.width = static_cast<int32_t>(slice.width);
  operand.rotate = true;
  if (normalized != nullptr) pass.extras.widened = normalized->view(-4, -3, -2, -1);
  set_tables(pass, *cos, *sin);
  pass.rotation.pairs = static_cast<int32_t>(rotated / 2);
  pass.rotation.rounding = fp32 && !prefill ? Rounding::kFp32 : Rounding::kStepwise;
  if (base) {
    set_base(pass, *ids, flatten ? tokens : 0, row_tokens);
  } else {
    set_ids(pass, *ids);
  }
  if (flatten) {
    unflatten(operand.out, tokens);
    unflatten(pass.positions.ids, tokens);
  }
  pass.positions.keep_bad = keep_bad;
  call.run(pass);
}

}  // namespace

extern constinit const Operator kRmsNormRotary{
    .schema = {.name = "rms_norm_rotary",
               .onnx_domain = "com.microsoft",
               .onnx_name = "RMSNormRotary",
               .inputs = {"x", "scale", "position_ids", "cosine", "sine", "prefill_numerics"},
               .outputs = {"y", "normalized"},
               .attributes = {int_attribute("rotary_embedding_dim"),
                              float_attribute("epsilon", 1e-6), int_attribute("input_start"),
                              int_attribute("input_width"), int_attribute("use_fp32_arithmetic", 1),
                              int_attribute("flatten_batch"), int_attribute("prefill_numerics"),
                              kBadPosition},
               .optional_inputs = mask(5),
               .host_inputs = mask(5),
               .required_attributes = mask(0)},
    .body = rms_norm_rotary};

}  // namespace rk::ops
