// Random passes and gradients, drawn to suit a variant, with no memory behind them yet.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "cuda/dispatch/problem.h"
#include "cuda/dispatch/variants.h"

namespace rk::cuda {

inline constexpr DType kComputeTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

struct Buffer {
  DType dtype;
  int64_t elements;
  bool is_weight_gradient = false;
  std::vector<int64_t> indices;  // if not empty, its contents; otherwise they are these
  std::function<float(size_t index, std::mt19937&)> value = [](size_t, std::mt19937& random) {
    return std::uniform_real_distribution<float>(-3, 3)(random);
  };
};

class RandomProblem {
 public:
  // It sets only options that `variant` is compiled for, but may not suit it in other ways.
  RandomProblem(const Variant& variant, DType dtype, int64_t most_tokens, std::mt19937& random);

  const std::vector<Buffer>& buffers() const { return buffers_; }
  bool is_gradient() const { return variant_.kernel >= Kernel::kRowNormBackward; }

  // The call, if buffer i is at bases[i]. With no bases its addresses are aligned, but not real.
  Backward call(std::span<char* const> bases = {}) const;
  // For the variants that project. Its sums are exact, so that their order does not matter.
  Projection projection(std::span<char* const> bases = {}) const;
  Problem problem(std::span<char* const> bases = {}) const;

 private:
  int64_t below(int64_t count);
  bool one_in(int count) { return below(count) == 0; }
  bool draws(Options option) {
    return (variant_.required & option) != 0 || ((variant_.options & option) != 0 && one_in(3));
  }
  bool is_generic() const {
    return variant_.kernel == Kernel::kGeneric || variant_.kernel == Kernel::kGenericBackward;
  }
  DType dtype_for(Storage storage);

  View view(DType dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t width, int align);
  View like_input(const Operand& operand, DType dtype);
  View indices(int64_t batch, int64_t tokens, int64_t axes, std::vector<int64_t> values);

  void draw_rotation(int width);
  void draw_slots();
  DType draw_quantisation(Operand& operand);
  void draw_operand(int i, int width);
  void draw_norm(int i);
  void draw_extras();
  void draw_projection();
  Linear draw_linear(int outputs);

  const Variant& variant_;
  DType dtype_;
  std::mt19937& random_;
  bool row_norm_;
  int align_;  // of most tensors, in elements
  Backward call_;
  Projection projection_;
  std::vector<Buffer> buffers_;
};

}  // namespace rk::cuda
