// Frequencies, tables and axis maps.
#include <nanobind/stl/vector.h>
#include <ropekit/table.h>

#include <algorithm>
#include <vector>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/call.h"

namespace rk::python {
namespace {

using nb::handle;

// `fields` holds checked values under rk_rope_parameters' names. Returns (frequencies,
// attention_factor, max_seq_len).
nb::object frequencies(handle scaling, handle fields) {
  static const Choice choose(
      "rope_type", {"default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"});
  const auto get = fields.attr("get");
  const auto real = [&](const char* name) { return nb::cast<double>(get(name, 0)); };
  const auto integer = [&](const char* name) { return to_integer(name, get(name, 0)); };
  const auto short_factor = nb::cast<std::vector<double>>(get("short_factor", nb::tuple()));
  const auto long_factor = nb::cast<std::vector<double>>(get("long_factor", nb::tuple()));
  const rk_rope_parameters parameters{
      .scaling = choose(scaling),
      .head_dim = integer("head_dim"),
      .partial_rotary_factor = real("partial_rotary_factor"),
      .rope_theta = real("rope_theta"),
      .factor = real("factor"),
      .max_position_embeddings = integer("max_position_embeddings"),
      .original_max_position_embeddings = integer("original_max_position_embeddings"),
      .seq_len = integer("seq_len"),
      .alpha = real("alpha"),
      .attention_factor = real("attention_factor"),
      .beta_fast = real("beta_fast"),
      .beta_slow = real("beta_slow"),
      .mscale = real("mscale"),
      .mscale_all_dim = real("mscale_all_dim"),
      .no_truncate = integer("no_truncate") != 0 ? 1 : 0,
      .low_freq_factor = real("low_freq_factor"),
      .high_freq_factor = real("high_freq_factor"),
      .short_factor = short_factor.data(),
      .short_factor_count = std::ssize(short_factor),
      .long_factor = long_factor.data(),
      .long_factor_count = std::ssize(long_factor),
      .short_mscale = real("short_mscale"),
      .long_mscale = real("long_mscale")};
  std::vector<float> values(RK_TABLE_MAX_PAIRS);
  rk_frequency_info info;
  raise_on_failure(rk_frequencies(&parameters, values.data(), std::ssize(values), &info));
  values.resize(info.pairs);
  return nb::make_tuple(values, info.attention_factor, info.max_seq_len);
}

void fill_table(const std::vector<float>& values, double attention_factor, handle cos, handle sin) {
  Call call(false);
  const DLTensor* cos_tensor = call.write_required("cos", cos);
  const DLTensor* sin_tensor = call.write_required("sin", sin);
  call.run([&](const rk_context* context) {
    return rk_fill_table(values.data(), std::ssize(values), attention_factor, cos_tensor,
                         sin_tensor, context);
  });
}

nb::object axis_map(handle sections, handle interleaved) {
  std::vector<int64_t> list;
  int64_t size = 0;
  for (const handle section : sections) {
    list.push_back(to_integer("a section", section));
    size += std::clamp<int64_t>(list.back(), 0, RK_TABLE_MAX_PAIRS);
  }
  std::vector<uint8_t> map(size);
  raise_on_failure(rk_axis_map(list.data(), static_cast<int32_t>(list.size()),
                               to_bool("interleaved", interleaved) ? 1 : 0, map.data(), size));
  return nb::cast(map);
}

}  // namespace

void bind_table(nb::module_& module) {
  module.attr("MAX_TABLE_ROWS") = int{RK_TABLE_MAX_ROWS};
  define(module, "frequencies", frequencies);
  module.def("fill_table", fill_table);
  define(module, "axis_map", axis_map);
}

}  // namespace rk::python
