// rk_rms_norm and its gradient.
#include <ropekit/ropekit.h>

#include "core/error.h"
#include "ops/common/norm_argument.h"
#include "ops/common/row_norm.h"

namespace rk {
namespace {

constexpr NormNames kNames = {"", "weight", "the weight's gradient"};

Norm describe_row_norm(const rk_norm& norm, const Tensor& x) {
  x.require_compute_type();
  require(x.rank() >= 1, "x must have at least one axis, got a scalar");
  require((norm.flags & (RK_NORM_ACROSS_HEADS | RK_NORM_AFTER_ROTATION)) == 0,
          "flags must not name heads or a rotation, got ", norm.flags);
  return describe_norm(kNames, norm, x, 1);
}

void forward(const rk_rms_norm_args& args, const rk_context* context) {
  const Tensor x("x", args.x);
  const Norm norm = describe_row_norm(args.norm, x);
  Pass pass;
  RowNorm rows(pass, x, Tensor("out", args.out).require_like(x), norm);
  if (args.residual != nullptr) {
    rows.read(pass.extras.residual, Tensor("residual", args.residual).require_like(x));
  }
  if (args.sum != nullptr) {
    require(args.residual != nullptr, "sum needs a residual");
    rows.write(pass.extras.sum, Tensor("sum", args.sum).require_like(x));
  }
  rows.run({x.device(), context});
}

void backward(const rk_rms_norm_backward_args& args, rk_workspace* workspace,
              const rk_context* context) {
  const Tensor x("x", args.x);
  const Norm norm = describe_row_norm(args.norm, x);
  const rk_gradient& gradient = args.gradient;
  Backward described;
  RowNorm rows(described.pass, x, Tensor("x's gradient", gradient.input).require_like(x), norm);
  rows.read(described.upstream[0],
            Tensor("the upstream gradient", gradient.upstream).require_like(x));
  if (args.upstream_sum != nullptr) {
    rows.read(described.upstream_sum,
              Tensor("the sum's gradient", args.upstream_sum).require_like(x));
  }
  described.weight_gradient[0] = describe_weight_gradient(kNames, &args.norm, gradient.weight, x);
  rows.run(described, {x.device(), context}, workspace);
}

}  // namespace
}  // namespace rk

rk_status rk_rms_norm(const rk_rms_norm_args* args, const rk_context* context) {
  return rk::guarded("rms_norm", [&] {
    rk::require(args != nullptr, "args is required");
    rk::forward(*args, context);
  });
}

rk_status rk_rms_norm_backward(const rk_rms_norm_backward_args* args, rk_workspace* workspace,
                               const rk_context* context) {
  return rk::guarded("rms_norm_backward", [&] {
    rk::require(args != nullptr, "args is required");
    rk::backward(*args, workspace, context);
  });
}
