// A model's rotary frequencies. A last bit of a frequency is a visible angle at position 100,000,
// so each step rounds to float32 where training did.
#include <ropekit/table.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>
#include <vector>

#include "core/error.h"
#include "cpu/runtime/parallel.h"

namespace rk {
namespace {

using Parameters = rk_rope_parameters;

constexpr double kTurn = 2 * std::numbers::pi;

struct Frequencies {
  std::vector<float> values;
  double attention_factor = 1;
  int64_t max_seq_len = 0;
};

float single(double value) { return static_cast<float>(value); }

template <typename Number>
double optional(const char* name, Number value, double fallback) {
  const auto real = static_cast<double>(value);
  require(real >= 0 && std::isfinite(single(real)), name, " must be positive and finite, got ",
          value);
  return value == 0 ? fallback : real;
}

template <typename Number>
double required(const char* name, Number value) {
  require(value != 0, name, " is required, and must be positive");
  return optional(name, value, 0);
}

double max_positions(const Parameters& p) {
  return required("max_position_embeddings", p.max_position_embeddings);
}

double original_positions(const Parameters& p) {
  if (p.original_max_position_embeddings == 0) return max_positions(p);
  return required("original_max_position_embeddings", p.original_max_position_embeddings);
}

// Without an explicit factor, the two context lengths give it.
double context_ratio(const Parameters& p) {
  return p.factor != 0 ? required("factor", p.factor) : max_positions(p) / original_positions(p);
}

double fraction(const Parameters& p) {
  const double value = optional("partial_rotary_factor", p.partial_rotary_factor, 1);
  require(value <= 1, "partial_rotary_factor must be at most 1, got ", value);
  return value;
}

int64_t rotated_width(const Parameters& p, double share) {
  const auto width = static_cast<int64_t>(static_cast<double>(p.head_dim) * share);
  require(width > 0 && width % 2 == 0, "the rotated width must be even and positive, got ", width,
          " (head_dim ", p.head_dim, " x partial_rotary_factor ", share, ")");
  return width;
}

// base^(2j / width) for each pair j.
std::vector<float> powers(double base, int64_t width) {
  std::vector<float> values(width / 2);
  for (size_t j = 0; j < values.size(); ++j) {
    const float exponent = static_cast<float>(2 * j) / static_cast<float>(width);
    values[j] = single(std::pow(double{single(base)}, double{exponent}));
  }
  return values;
}

std::vector<float> plain(double base, int64_t width, double divisor = 1) {
  std::vector<float> values = powers(base, width);
  for (float& value : values) value = 1 / value / single(divisor);
  return values;
}

Frequencies dynamic(const Parameters& p, int64_t width) {
  require(width > 2, "dynamic scaling needs a rotated width above 2, got ", width);
  const double exponent = static_cast<double>(width) / static_cast<double>(width - 2);
  if (p.alpha != 0) {
    return {plain(p.rope_theta * std::pow(required("alpha", p.alpha), exponent), width)};
  }
  const double factor = required("factor", p.factor);
  const double trained = max_positions(p);
  float base = single(p.rope_theta);
  if (p.seq_len > p.max_position_embeddings) {
    const float stretch =
        (single(factor) * static_cast<float>(p.seq_len) / single(trained)) - single(factor - 1);
    base *= single(std::pow(double{stretch}, exponent));
  }
  return {.values = plain(base, width),
          .max_seq_len = std::max(p.seq_len, p.max_position_embeddings)};
}

double yarn_attention_factor(const Parameters& p, double factor) {
  const auto magnitude = [&](double weight) {
    return factor <= 1 ? 1 : (0.1 * weight * std::log(factor)) + 1;
  };
  const double mscale = optional("mscale", p.mscale, 0);
  const double all_dim = optional("mscale_all_dim", p.mscale_all_dim, 0);
  const bool pair = mscale != 0 && all_dim != 0;
  return optional("attention_factor", p.attention_factor,
                  pair ? magnitude(mscale) / magnitude(all_dim) : magnitude(1));
}

Frequencies yarn(const Parameters& p, int64_t width) {
  require(p.rope_theta != 1, "yarn scaling needs a rope_theta other than 1");
  const double factor = context_ratio(p);
  // The pair whose wave fits that many times into the original context.
  const auto pair_with = [&](double turns) {
    return static_cast<double>(width) * std::log(original_positions(p) / (turns * kTurn)) /
           (2 * std::log(p.rope_theta));
  };
  double low = pair_with(optional("beta_fast", p.beta_fast, 32));
  double high = pair_with(optional("beta_slow", p.beta_slow, 1));
  low = std::max(p.no_truncate != 0 ? low : std::floor(low), 0.0);
  high = std::min(p.no_truncate != 0 ? high : std::ceil(high), static_cast<double>(width - 1));
  if (low == high) high += 0.001;

  std::vector<float> values = powers(p.rope_theta, width);
  for (size_t j = 0; j < values.size(); ++j) {
    const float ramp = (static_cast<float>(j) - single(low)) / single(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    values[j] = (1 / (single(factor) * values[j]) * (1 - kept)) + (1 / values[j] * kept);
  }
  return {values, yarn_attention_factor(p, factor)};
}

Frequencies llama3(const Parameters& p, int64_t width) {
  const float factor = single(required("factor", p.factor));
  const double low = required("low_freq_factor", p.low_freq_factor);
  const double high = required("high_freq_factor", p.high_freq_factor);
  require(high >= low, "high_freq_factor must be at least low_freq_factor = ", low, ", got ", high);
  const double context = original_positions(p);
  std::vector<float> values = plain(p.rope_theta, width);
  for (float& value : values) {
    const float wavelength = 1 / value * single(kTurn);
    if (wavelength > single(context / low)) {
      value /= factor;
    } else if (wavelength >= single(context / high)) {
      const float kept = ((1 / wavelength * single(context)) - single(low)) / single(high - low);
      value = ((1 - kept) * value / factor) + (kept * value);
    }
  }
  return {values};
}

std::span<const double> factor_list(const char* name, const double* data, int64_t count,
                                    int64_t pairs) {
  require(data != nullptr && count == pairs, name, " must have one value for each of the ", pairs,
          " pairs, got ", data != nullptr ? count : 0);
  const std::span<const double> list(data, count);
  for (const double value : list) required(name, value);
  return list;
}

Frequencies longrope(const Parameters& p, int64_t width) {
  const auto short_list =
      factor_list("short_factor", p.short_factor, p.short_factor_count, width / 2);
  const auto long_list = factor_list("long_factor", p.long_factor, p.long_factor_count, width / 2);
  const double context = original_positions(p);
  const bool is_long = static_cast<double>(p.seq_len) > context;
  std::vector<float> values = powers(p.rope_theta, width);
  for (size_t j = 0; j < values.size(); ++j) {
    values[j] = 1 / (single((is_long ? long_list : short_list)[j]) * values[j]);
  }

  double attention = optional("attention_factor", p.attention_factor, 0);
  attention = is_long ? optional("long_mscale", p.long_mscale, attention)
                      : optional("short_mscale", p.short_mscale, attention);
  if (attention == 0) {
    const double factor = context_ratio(p);
    attention = factor <= 1 ? 1 : std::sqrt(1 + (std::log(factor) / std::log(context)));
  }
  return {values, attention, is_long ? 0 : static_cast<int64_t>(std::min(context, 0x1p62))};
}

// The whole head is paired, and the pairs past the fraction stand still.
Frequencies proportional(const Parameters& p) {
  std::vector<float> values =
      plain(p.rope_theta, rotated_width(p, 1), optional("factor", p.factor, 1));
  const auto moving = static_cast<int64_t>(fraction(p) * static_cast<double>(p.head_dim) / 2);
  std::fill(values.begin() + moving, values.end(), 0.0F);
  return {values};
}

Frequencies compute(const Parameters& p) {
  constexpr int64_t kMaxWidth = int64_t{2} * RK_TABLE_MAX_PAIRS;
  require(p.head_dim > 0 && p.head_dim <= kMaxWidth, "head_dim must be in [1, ", kMaxWidth,
          "], got ", p.head_dim);
  require(p.seq_len >= 0, "seq_len must be positive, got ", p.seq_len);
  required("rope_theta", p.rope_theta);
  if (p.scaling == RK_SCALING_PROPORTIONAL) return proportional(p);
  const int64_t width = rotated_width(p, fraction(p));
  switch (p.scaling) {
    case RK_SCALING_DEFAULT:
      return {plain(p.rope_theta, width)};
    case RK_SCALING_LINEAR:
      return {plain(p.rope_theta, width, required("factor", p.factor))};
    case RK_SCALING_DYNAMIC:
      return dynamic(p, width);
    case RK_SCALING_YARN:
      return yarn(p, width);
    case RK_SCALING_LLAMA3:
      return llama3(p, width);
    case RK_SCALING_LONGROPE:
      return longrope(p, width);
    default:
      fail(RK_INVALID_VALUE, "scaling must be an rk_scaling, got ", p.scaling);
  }
}

}  // namespace
}  // namespace rk

rk_status rk_frequencies(const rk_rope_parameters* parameters, float* frequencies, int64_t capacity,
                         rk_frequency_info* info) {
  return rk::guarded("table", [&] {
    rk::require(parameters != nullptr && info != nullptr, "parameters or info is null");
    rk::Frequencies result;
    // In the default floating-point environment, whatever the host has set.
    rk::cpu::parallel_for({}, 1, [&](int64_t) { result = rk::compute(*parameters); });
    rk::require(std::isfinite(result.attention_factor) &&
                    std::ranges::all_of(result.values, [](float f) { return std::isfinite(f); }),
                "these parameters give a frequency or an attention factor that is not finite");
    const int64_t pairs = std::ssize(result.values);
    if (frequencies != nullptr) {
      rk::require(capacity >= pairs, "capacity must be at least ", pairs, ", got ", capacity);
      std::ranges::copy(result.values, frequencies);
    }
    *info = {pairs, result.attention_factor, result.max_seq_len};
  });
}
