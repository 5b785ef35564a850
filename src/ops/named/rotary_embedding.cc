// ai.onnx RotaryEmbedding-23.
#include "ops/named/rotary.h"

namespace rk::ops {
namespace {

void rotary_embedding(Call& call) {
  const Input& x = call.input(0);
  const Input& cos = call.input(1);
  const Input& sin = call.input(2);
  const Input& ids = call.input(3);
  const Heads heads = read_heads(call);
  const bool keep_bad = call.flag("bad_position");
  // Batch and tokens may also come as one axis.
  const bool flat = ids ? ids.rank() == 1 : cos.rank() == 2;
  const int64_t all_tokens = flat ? times(heads.batch, heads.tokens) : kUnknown;
  if (ids) {
    check_tables(cos, sin, x->dtype(), heads.pairs);
    ids->require_index_type();
    if (flat) {
      ids.require_shape({all_tokens}, "[batch, tokens] or [batch * tokens]");
    } else {
      ids.require_shape({heads.batch, heads.tokens}, "[batch, tokens]");
    }
  } else if (flat) {
    check_tables(cos, sin, x->dtype(), heads.pairs);
    cos.require_shape({all_tokens, heads.pairs},
                      "(without position_ids) [batch, tokens, R/2] or [batch * tokens, R/2]");
  } else {
    for (const Input* table : {&cos, &sin}) {
      (*table)->require_dtype(x->dtype());
      table->require_shape({heads.batch, heads.tokens, heads.pairs},
                           "(without position_ids) [batch, tokens, R/2]");
    }
    sin.require_shape_of(cos);
  }
  const Tensor* y = call.output(0, x->dtype(), OutputShape::like(x));
  if (call.asking()) return;

  Pass pass = rotate_heads(*x, *y, heads);
  set_tables(pass, *cos, *sin);
  if (ids) set_ids(pass, *ids);
  if (flat && ids) {
    unflatten(pass.positions.ids, heads.tokens);
  } else if (flat) {
    unflatten(pass.rotation.cos, heads.tokens);
    unflatten(pass.rotation.sin, heads.tokens);
    pass.rotation.rows = heads.tokens;
  }
  pass.positions.keep_bad = keep_bad;
  call.run(pass);
}

}  // namespace

extern constinit const Operator kRotaryEmbedding{
    .schema = {.name = "rotary_embedding",
               .onnx_domain = "",
               .onnx_name = "RotaryEmbedding",
               .inputs = {"x", "cos_cache", "sin_cache", "position_ids"},
               .outputs = {"y"},
               .attributes = {int_attribute("interleaved"), int_attribute("num_heads"),
                              int_attribute("rotary_embedding_dim"), kBadPosition},
               .optional_inputs = mask(3)},
    .body = rotary_embedding};

}  // namespace rk::ops
