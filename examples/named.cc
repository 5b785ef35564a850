// Builds a model's table, and runs ONNX's RotaryEmbedding with it, through the C++ wrapper.
#include <iostream>
#include <ropekit/ropekit.hpp>
#include <vector>

static_assert(RK_VERSION_NUMBER >= 100, "needs ropekit 0.1");

int main() try {
  using ropekit::Tensor;

  rk_rope_parameters parameters{};  // as in config.json
  parameters.head_dim = 4;
  parameters.rope_theta = 10000;
  std::vector<float> cosines(16);
  std::vector<float> sines(16);
  const Tensor cos(cosines.data(), {8, 2});
  const Tensor sin(sines.data(), {8, 2});
  ropekit::fill_table(ropekit::frequencies(parameters), cos, sin);

  std::vector<float> head{1, 0, 1, 0};
  const int64_t position = 2;
  const Tensor x(head.data(), {1, 1, 1, 4});
  const Tensor ids(&position, {1, 1});
  const ropekit::Operator rotary("RotaryEmbedding", {{"interleaved", 1}});
  rotary.run({x, cos, sin, ids}, {x});

  std::cout.precision(3);
  for (const float value : head) std::cout << value << ' ';
  std::cout << '\n';
} catch (const ropekit::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
