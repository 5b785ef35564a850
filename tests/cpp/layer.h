// A small fp32 attention layer for tests that need a real call and its result.
#pragma once

#include <ropekit/ropekit.hpp>

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

namespace ropekit::testing {

inline std::vector<float> normal(int64_t count, float scale = 1) {
  std::mt19937 random(count);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(random) * scale;
  return values;
}

inline bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

struct Layer {
  static constexpr int64_t kHeads = 8;
  static constexpr int64_t kWidth = 128;

  explicit Layer(int64_t tokens, float scale = 1)
      : tokens(tokens), q(normal(tokens * kHeads * kWidth, scale)), positions(tokens) {
    std::iota(positions.begin(), positions.end(), 0);
  }

  // Normalises and rotates q.
  std::vector<float> run(const rk_context& context = {}) const {
    std::vector<float> result(q.size());
    const Tensor in(q.data(), {tokens, kHeads, kWidth});
    const Tensor out(result.data(), {tokens, kHeads, kWidth});
    const Tensor cosines(table.data(), {tokens, kWidth / 2}, {kWidth, 1});
    const Tensor sines(table.data() + (kWidth / 2), {tokens, kWidth / 2}, {kWidth, 1});
    const Tensor ids(positions.data(), {tokens});
    const rk_norm norm{.eps = 1};
    rope({.q = {in, out, &norm},
          .rotation = {.cos = cosines, .sin = sines, .positions = {.ids = ids}}},
         context);
    return result;
  }

  int64_t tokens;
  std::vector<float> q;
  std::vector<int64_t> positions;
  std::vector<float> table = normal(tokens * kWidth);
};

}  // namespace ropekit::testing
