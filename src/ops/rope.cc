// rk_rope and its gradient.
#include "ops/rope.h"

#include <ropekit/ropekit.h>

#include "core/error.h"
#include "dispatch/run.h"
#include "ops/common/norm_argument.h"
#include "ops/common/rope_arguments.h"

namespace rk {
namespace {

struct Names {
  const char* in;
  const char* out;
  NormNames norm;
  const char* upstream;
  const char* gradient;
};

constexpr Names kQ = {"q",
                      "q's output",
                      {"q_norm's ", "q_norm's weight", "the gradient of q_norm's weight"},
                      "q's upstream gradient",
                      "q's gradient"};
constexpr Names kK = {"k",
                      "k's output",
                      {"k_norm's ", "k_norm's weight", "the gradient of k_norm's weight"},
                      "k's upstream gradient",
                      "k's gradient"};
constexpr Names kV = {"v", "v's output", {"v_norm's ", "v_norm's weight"}};

View heads_view(const Tensor& tensor) { return tensor.view(-4, -3, -2, -1); }

void describe_tokens(const rk_rotation& rotation, const Tensor& q, Pass& pass) {
  q.require_compute_type();
  require(q.rank() == 3 || q.rank() == 4, q.name(),
          " must have shape [tokens, heads, width] or [batch, tokens, heads, width], got ",
          q.shape());
  pass.batch = q.rank() == 4 ? q.size(0) : 1;
  pass.tokens = q.size(-3);
  describe_rotation(rotation, q, pass);
}

Operand& add_input(const Names& names, const Tensor& x, const rk_norm* norm, const Tensor& q,
                   Pass& pass) {
  x.require_dtype(q.dtype()).require_device_of(q);
  const Shape leading = {q.shape().sizes.first(q.rank() - 2)};
  require(x.rank() == q.rank() && Shape{x.shape().sizes.first(x.rank() - 2)} == leading, x.name(),
          " must have ", q.name(), "'s leading axes, ", leading, ", then heads and width, got ",
          x.shape());
  Operand& operand = pass.operands[pass.operand_count++];
  operand.in = heads_view(x);
  operand.heads = narrow_extent(x.size(-2), "the number of heads");
  operand.width = narrow_extent(x.size(-1), "the head width");
  if (norm != nullptr) operand.norm = describe_norm(names.norm, *norm, x, operand.heads);
  return operand;
}

void rotate(const Names& names, int64_t offset, const Pass& pass, Operand& operand) {
  const int64_t rotated = 2 * int64_t{pass.rotation.pairs};
  const int64_t first = offset < 0 ? offset + operand.width : offset;
  require(first >= 0 && first <= operand.width - rotated, "the table rotates ", rotated,
          " channels from offset ", offset, ", which does not fit ", names.in, "'s width of ",
          operand.width);
  operand.rotate = true;
  operand.offset = static_cast<int32_t>(first);
}

void add_operand(const Names& names, const rk_operand& given, const rk_rope_args& args,
                 const Tensor& q, Pass& pass) {
  const Tensor x = &given == &args.q ? q : Tensor(names.in, given.in);
  Operand& operand = add_input(names, x, given.norm, q, pass);
  if (&given != &args.v && pass.rotation.pairs > 0) {
    rotate(names, args.rotation.offset, pass, operand);
  } else if (operand.norm) {
    operand.norm.stage = NormStage::kBeforeRotation;
  }
  if (&given != &args.q && args.cache != nullptr) {
    require(given.out == nullptr, names.in, " goes to the cache, so it must have no output");
  } else if (given.out == given.in) {
    operand.out = operand.in;
  } else {
    const Tensor out(names.out, given.out);
    if (args.cache == nullptr || !is_fp8(out.dtype())) out.require_dtype(x.dtype());
    operand.out = heads_view(out.require_device_of(x).require_shape_of(x));
  }
}

bool is_given(const rk_operand& operand) {
  return operand.in != nullptr || operand.out != nullptr || operand.norm != nullptr;
}

void forward(const rk_rope_args& args, const rk_serving& serving, const rk_context* context) {
  const Tensor q(kQ.in, args.q.in);
  Pass pass;
  describe_rope(args, serving, q, pass);
  run(pass, {q.device(), context});
}

void add_gradient(const Names& names, const rk_operand& given, const rk_gradient& gradient,
                  int64_t offset, const Tensor& q, Backward& backward) {
  const int index = backward.pass.operand_count;
  const Tensor upstream(names.upstream, gradient.upstream);
  Operand& operand = add_input(names, upstream, given.norm, q, backward.pass);
  rotate(names, offset, backward.pass, operand);
  backward.upstream[index] = operand.in;
  if (operand.norm) operand.in = heads_view(Tensor(names.in, given.in).require_like(upstream));
  operand.out = heads_view(Tensor(names.gradient, gradient.input).require_like(upstream));
  backward.weight_gradient[index] =
      describe_weight_gradient(names.norm, given.norm, gradient.weight, upstream);
}

void backward(const rk_rope_backward_args& args, rk_workspace* workspace,
              const rk_context* context) {
  const rk_rope_args& forward = args.forward;
  require(forward.cache == nullptr && !is_given(forward.v),
          "there is no gradient for v or a cache");
  require(forward.rotation.pairing != RK_PAIRING_NONE, "the gradient needs a rotation");
  const Tensor q(kQ.upstream, args.q.upstream);
  Backward described;
  describe_tokens(forward.rotation, q, described.pass);
  add_gradient(kQ, forward.q, args.q, forward.rotation.offset, q, described);
  if (args.k.upstream != nullptr || args.k.input != nullptr || args.k.weight != nullptr) {
    add_gradient(kK, forward.k, args.k, forward.rotation.offset, q, described);
  }
  described.pass.rotation = reversed(described.pass.rotation);
  run(described, {q.device(), context}, workspace);
}

}  // namespace

void describe_rope(const rk_rope_args& args, const rk_serving& serving, const Tensor& q,
                   Pass& pass) {
  describe_tokens(args.rotation, q, pass);
  add_operand(kQ, args.q, args, q, pass);
  const bool appends = args.cache != nullptr;
  const bool with_v = is_given(args.v) || (appends && args.cache->v != nullptr);
  if (appends || with_v || is_given(args.k)) add_operand(kK, args.k, args, q, pass);
  if (with_v) add_operand(kV, args.v, args, q, pass);
  if (!appends) return;
  describe_q_scale(serving.q_scale, q, pass);
  describe_cache(args, serving, q, pass);
}

}  // namespace rk

rk_status rk_rope(const rk_rope_args* args, const rk_context* context) {
  return rk::guarded("rope", [&] {
    rk::require(args != nullptr, "args is required");
    rk::forward(*args, {}, context);
  });
}

rk_status rk_rope_append(const rk_rope_append_args* args, const rk_context* context) {
  return rk::guarded("rope", [&] {
    rk::require(args != nullptr, "args is required");
    rk::require(args->rope.cache != nullptr, "cache is required");
    rk::forward(args->rope, args->serving, context);
  });
}

rk_status rk_rope_backward(const rk_rope_backward_args* args, rk_workspace* workspace,
                           const rk_context* context) {
  return rk::guarded("rope_backward", [&] {
    rk::require(args != nullptr, "args is required");
    rk::backward(*args, workspace, context);
  });
}
