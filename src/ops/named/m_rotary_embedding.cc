// com.microsoft MRotaryEmbedding-1.
#include <algorithm>

#include "core/axes.h"
#include "ops/named/rotary.h"

namespace rk::ops {
namespace {

constexpr int kAxes = 3;  // time, height, width

// Returns the number of pairs that the sections cover.
int64_t check_sections(std::span<const int64_t> sections, int64_t pairs) {
  require(sections.size() == kAxes &&
              std::ranges::all_of(sections, [](int64_t n) { return n >= 0 && n <= INT32_MAX; }),
          "mrope_section must be three non-negative integers, got ", Shape{sections});
  const int64_t total = sections[0] + sections[1] + sections[2];
  require(agree(total, pairs), "mrope_section must sum to R/2 = ", pairs, ", got ",
          Shape{sections});
  if (total > kMaxMappedPairs) {
    fail(RK_UNSUPPORTED, "the rotated width must be at most ", 2 * kMaxMappedPairs, ", got ",
         2 * total);
  }
  return total;
}

void m_rotary_embedding(Call& call) {
  const Input& x = call.input(0);
  const Input& ids = call.input(1);
  const Input& cos = call.input(2);
  const Input& sin = call.input(3);
  const Heads heads = read_heads(call);
  const std::span<const int64_t> sections = call.integers("mrope_section");
  const bool take_turns = call.flag("mrope_layout");
  const float scale = call.finite("scale");
  const bool keep_bad = call.flag("bad_position");
  check_tables(cos, sin, x->dtype(), check_sections(sections, heads.pairs));
  check_contrib_rules(call, heads, cos.size(0), true);
  ids->require_index_type();
  ids.require_shape({kAxes, heads.batch, heads.tokens}, "[3, batch, tokens]");
  const Tensor* y = call.output(0, x->dtype(), OutputShape::like(x));
  if (call.asking()) return;

  Pass pass = rotate_heads(*x, *y, heads);
  set_tables(pass, *cos, *sin);
  set_ids(pass, *ids);
  pass.positions.axes = kAxes;
  for (int pair = 0; pair < pass.rotation.pairs; ++pair) {
    pass.positions.set_axis(pair, axis_of_column(pair, sections.first(kAxes), take_turns));
  }
  pass.rotation.scale = scale;
  pass.positions.keep_bad = keep_bad;
  call.run(pass);
}

}  // namespace

extern constinit const Operator kMRotaryEmbedding{
    .schema = {.name = "m_rotary_embedding",
               .onnx_domain = "com.microsoft",
               .onnx_name = "MRotaryEmbedding",
               .inputs = {"x", "position_ids", "cos_cache", "sin_cache"},
               .outputs = {"y"},
               .attributes = {{.name = "mrope_section", .type = RK_ATTRIBUTE_INTS},
                              int_attribute("mrope_layout"),
                              int_attribute("interleaved"),
                              int_attribute("num_heads"),
                              int_attribute("rotary_embedding_dim"),
                              float_attribute("scale", 1),
                              int_attribute("is_packed_batching"),
                              kBadPosition},
               .required_attributes = mask(0)},
    .body = m_rotary_embedding};

}  // namespace rk::ops
