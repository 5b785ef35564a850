// com.microsoft RotaryEmbedding-1.
#include "ops/named/rotary.h"

namespace rk::ops {
namespace {

void contrib_rotary_embedding(Call& call) {
  const Input& x = call.input(0);
  const Input& ids = call.input(1);
  const Input& cos = call.input(2);
  const Input& sin = call.input(3);
  cos.require_rank(2, 2, "[rows, R/2]");
  const bool whole_head = call.integer("rotary_embedding_dim") == 0;
  const Heads heads = read_heads(call, whole_head ? times(2, cos.size(1)) : kUnknown);
  const bool fp32 = call.flag("use_fp32_arithmetic");
  const bool keep_bad = call.flag("bad_position");
  const bool base = ids.may_be_scalar();
  check_contrib_rules(call, heads, cos.size(0), !base);
  check_tables(cos, sin, x->dtype(), heads.pairs);
  ids->require_index_type();
  if (!base) {
    ids.require_shape({heads.batch, heads.tokens},
                      "one base of shape [] or [1], or [batch, tokens]");
  }
  const Tensor* y = call.output(0, x->dtype(), OutputShape::like(x));
  if (call.asking()) return;

  Pass pass = rotate_heads(*x, *y, heads);
  set_tables(pass, *cos, *sin);
  if (base) {
    set_base(pass, *ids, 0, heads.tokens);
  } else {
    set_ids(pass, *ids);
  }
  pass.rotation.rounding = fp32 ? Rounding::kFp32 : Rounding::kStepwise;
  pass.positions.keep_bad = keep_bad;
  call.run(pass);
}

}  // namespace

// `scale` has no effect, as in ONNX Runtime.
extern constinit const Operator kContribRotaryEmbedding{
    .schema = {.name = "contrib_rotary_embedding",
               .onnx_domain = "com.microsoft",
               .onnx_name = "RotaryEmbedding",
               .inputs = {"x", "position_ids", "cos_cache", "sin_cache"},
               .outputs = {"y"},
               .attributes = {int_attribute("interleaved"), int_attribute("num_heads"),
                              int_attribute("rotary_embedding_dim"), float_attribute("scale", 1),
                              int_attribute("is_packed_batching"),
                              int_attribute("use_fp32_arithmetic", 1), kBadPosition}},
    .body = contrib_rotary_embedding};

}  // namespace rk::ops
