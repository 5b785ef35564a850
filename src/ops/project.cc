// rk_project and rk_project_append.
#include <ropekit/project.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "core/overlap.h"
#include "dispatch/project.h"
#include "ops/common/norm_argument.h"
#include "ops/rope.h"

namespace rk {
namespace {

static_assert(RK_MAX_PROJECTED_TOKENS == kMaxProjectedTokens);

struct LinearNames {
  const char* weight;
  const char* bias;
};

View tokens_view(const Tensor& tensor) { return tensor.view(-3, -2, 0, -1); }

Projection describe_input(const Tensor& x, const rk_norm* norm) {
  x.require_compute_type();
  require(x.rank() == 2 || x.rank() == 3,
          "x must have shape [tokens, hidden] or [batch, tokens, hidden], got ", x.shape());
  require(x.size(-1) <= kMaxTokenElements, "the hidden size must be at most 2^30, got ",
          x.size(-1));
  Projection projection = {.batch = x.rank() == 3 ? x.size(0) : 1,
                           .tokens = x.size(-2),
                           .hidden = static_cast<int32_t>(x.size(-1)),
                           .x = tokens_view(x)};
  if (norm != nullptr) {
    require((norm->flags & (RK_NORM_ACROSS_HEADS | RK_NORM_AFTER_ROTATION)) == 0,
            "norm is of x, so it must not be across_heads or after_rotation");
    projection.norm = describe_norm({"norm's ", "norm's weight"}, *norm, x, 1);
  }
  return projection;
}

Linear describe_linear(const LinearNames& names, const rk_linear& given, const Tensor& x) {
  const Tensor weight(names.weight, given.weight);
  weight.require_dtype(x.dtype()).require_device_of(x);
  require(weight.rank() == 2 && weight.size(1) == x.size(-1), names.weight,
          " must have shape [outputs, ", x.size(-1), "], got ", weight.shape());
  // With this, the outputs of three together fit 32 bits.
  require(weight.size(0) <= (1 << 29), names.weight, " must have at most 2^29 rows, got ",
          weight.size(0));
  Linear linear = {.weight = weight.view(0, 0, -2, -1),
                   .outputs = static_cast<int32_t>(weight.size(0))};
  if (given.bias == nullptr) return linear;
  const Tensor bias(names.bias, given.bias);
  bias.require_dtype(x.dtype()).require_device_of(x);
  require(bias.rank() == 1 && bias.size(0) == linear.outputs, names.bias, " must have shape [",
          linear.outputs, "], got ", bias.shape());
  linear.bias = bias.view(0, 0, 0, -1);
  return linear;
}

View describe_result(const Tensor& tensor, const Tensor& x, int64_t outputs) {
  tensor.require_dtype(x.dtype()).require_device_of(x);
  std::array<int64_t, 3> sizes{};
  std::ranges::copy(x.shape().sizes, sizes.begin());
  sizes[x.rank() - 1] = outputs;
  const Shape expected = {std::span(sizes).first(x.rank())};
  require(tensor.shape() == expected, tensor.name(), " must have shape ", expected, ", got ",
          tensor.shape());
  return tokens_view(tensor);
}

void project(const rk_project_args& args, const rk_context* context) {
  const Tensor x("x", args.x);
  Projection projection = describe_input(x, args.norm);
  projection.linear_count = 1;
  projection.linears[0] = describe_linear({"weight", "bias"}, args.linear, x);
  const int32_t outputs = projection.linears[0].outputs;
  require(args.activation >= RK_ACTIVATION_SILU && args.activation <= RK_ACTIVATION_GELU,
          "activation must be an rk_activation, got ", args.activation);
  projection.activation = static_cast<Activation>(args.activation);
  if (args.gate.weight != nullptr) {
    projection.gate = describe_linear({"gate", "gate_bias"}, args.gate, x);
    require(projection.gate.outputs == outputs, "gate must have weight's ", outputs, " rows, got ",
            projection.gate.outputs);
  } else {
    require(args.gate.bias == nullptr, "gate_bias needs a gate");
  }
  if (args.residual != nullptr) {
    projection.residual = describe_result({"residual", args.residual}, x, outputs);
  }
  projection.out = describe_result({"out", args.out}, x, outputs);
  reject_overlap(projection);
  if (args.check_only == 0) run(projection, {x.device(), context});
}

// Stands for a product's heads, which are in no memory yet, so that rk_rope's checks can be used.
class Heads {
 public:
  // The last axis of `result`, where the heads end up, gives their width.
  Heads(const char* name, const Linear& linear, const Tensor& result, const DLTensor& x) {
    const int64_t width = result.rank() > 0 ? result.size(-1) : 0;
    require(width > 0, result.name(), " must end in heads of at least one channel, got ",
            result.shape());
    require(linear.outputs % width == 0, name, " must have a multiple of the head width, ", width,
            ", as its rows, got ", linear.outputs);
    std::copy_n(x.shape, x.ndim - 1, shape_.begin());
    shape_[x.ndim - 1] = linear.outputs / width;
    shape_[x.ndim] = width;
    tensor_ = {this, x.device, x.ndim + 1, x.dtype, shape_.data()};
  }
  Heads(const Heads&) = delete;
  Heads& operator=(const Heads&) = delete;

  const DLTensor* get() const { return &tensor_; }

 private:
  std::array<int64_t, 4> shape_{};
  DLTensor tensor_{};
};

void project_append(const rk_project_append_args& args, rk_workspace* workspace,
                    const rk_context* context) {
  const Tensor x("x", args.x);
  Projection projection = describe_input(x, args.norm);
  const bool with_v =
      args.v.linear.weight != nullptr || args.v.linear.bias != nullptr || args.cache.v != nullptr;
  projection.linear_count = with_v ? 3 : 2;
  Linear* linears = projection.linears;
  linears[0] = describe_linear({"wq", "q's bias"}, args.q.linear, x);
  linears[1] = describe_linear({"wk", "k's bias"}, args.k.linear, x);
  if (with_v) linears[2] = describe_linear({"wv", "v's bias"}, args.v.linear, x);

  const Heads k("wk", linears[1], {"the k cache", args.cache.k}, *args.x);
  std::optional<Heads> v;
  if (with_v) v.emplace("wv", linears[2], Tensor("the v cache", args.cache.v), *args.x);
  const Heads q("wq", linears[0], {"out", args.out}, *args.x);
  Pass pass;
  describe_rope({.q = {q.get(), args.out, args.q.norm},
                 .k = {k.get(), nullptr, args.k.norm},
                 .v = {v ? v->get() : nullptr, nullptr, args.v.norm},
                 .rotation = args.rotation,
                 .cache = &args.cache},
                args.serving, {"q", q.get()}, pass);
  for (Operand& operand : pass.operands) operand.in = {.channel = 1, .dtype = x.dtype()};
  reject_overlap(projection, pass);
  if (args.check_only == 0) run(projection, pass, {x.device(), context}, workspace);
}

}  // namespace
}  // namespace rk

rk_status rk_project(const rk_project_args* args, const rk_context* context) {
  return rk::guarded("project", [&] {
    rk::require(args != nullptr, "args is required");
    rk::project(*args, context);
  });
}

rk_status rk_project_append(const rk_project_append_args* args, rk_workspace* workspace,
                            const rk_context* context) {
  return rk::guarded("project_append", [&] {
    rk::require(args != nullptr, "args is required");
    rk::project_append(*args, workspace, context);
  });
}
