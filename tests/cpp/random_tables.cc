#include <ropekit/table.h>

#include <algorithm>
#include <cmath>

#include "random_calls.h"

namespace ropekit::testing {
namespace {

Outcome call_frequencies(Scene& scene) {
  const int64_t pairs = scene.pick({2, 8, 64});
  const auto count = [&] { return scene.fault() ? scene.between(0, pairs) : pairs; };
  std::vector<double> short_factor(count(), scene.real(1));
  std::vector<double> long_factor(count(), scene.real(4));
  const rk_rope_parameters parameters{.scaling = scene.option(7),
                                      .head_dim = scene.integer(2 * pairs),
                                      .partial_rotary_factor = scene.real(1),
                                      .rope_theta = scene.real(1e4),
                                      .factor = scene.real(8),
                                      .max_position_embeddings = scene.integer(4096),
                                      .original_max_position_embeddings = scene.integer(512),
                                      .seq_len = scene.integer(scene.pick({0, 3, 9000})),
                                      .alpha = scene.real(0),
                                      .attention_factor = scene.real(0),
                                      .beta_fast = scene.real(32),
                                      .beta_slow = scene.real(1),
                                      .mscale = scene.real(1),
                                      .mscale_all_dim = scene.real(1),
                                      .no_truncate = scene.option(2),
                                      .low_freq_factor = scene.real(1),
                                      .high_freq_factor = scene.real(4),
                                      .short_factor = scene.fault() ? nullptr : short_factor.data(),
                                      .short_factor_count = std::ssize(short_factor),
                                      .long_factor = long_factor.data(),
                                      .long_factor_count = std::ssize(long_factor)};
  std::vector<float> frequencies(count());
  rk_frequency_info info{};
  const rk_status status = rk_frequencies(scene.fault() ? nullptr : &parameters, frequencies.data(),
                                          std::ssize(frequencies), scene.fault() ? nullptr : &info);
  const auto finite = [](double value) { return std::isfinite(value); };
  if (status == RK_OK &&
      !(std::ranges::all_of(frequencies, finite) && finite(info.attention_factor))) {
    return {status, "the frequencies are not finite"};
  }
  return {status, scene.verdict(status)};
}

Outcome call_fill_table(Scene& scene) {
  const Sizes shape{scene.pick({1, 0, 37}), scene.pick({1, 5, 64})};
  const DLDataType dtype = scene.float_type();
  const std::vector<float> frequencies(shape[1], scene.real(0.3F));
  const auto table = [&] {
    return scene.fault() ? scene.output(dtype, shape) : scene.allocate(dtype, shape);
  };
  const DLTensor* cos = table();
  const DLTensor* sin = scene.fault() ? cos : table();
  const rk_context context = scene.context();
  scene.freeze();
  const rk_status status =
      rk_fill_table(scene.fault() ? nullptr : frequencies.data(), scene.fault() ? -1 : shape[1],
                    scene.real(1), cos, sin, &context);
  return {status, scene.verdict(status)};
}

Outcome call_axis_map(Scene& scene) {
  const int64_t share = scene.between(1, 20);
  Sizes sections(scene.fault() ? scene.pick({0, 5, 300}) : scene.between(1, 4));
  for (int64_t& section : sections) section = scene.integer(share);
  std::vector<uint8_t> map(share * sections.size());
  const rk_status status =
      rk_axis_map(sections.data(), static_cast<int32_t>(sections.size()), scene.option(2),
                  scene.fault() ? nullptr : map.data(), std::ssize(map));
  return {status, scene.verdict(status)};
}

}  // namespace

Outcome call_table(Scene& scene) {
  return scene.pick({call_frequencies, call_frequencies, call_fill_table, call_axis_map})(scene);
}

}  // namespace ropekit::testing
