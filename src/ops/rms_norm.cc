// rk_rms_norm and its gradient.
#include <ropekit/ropekit.h>

#include <optional>

#include "core/error.h"
#include "core/group_rows.h"
#include "core/rows.h"
#include "core/run.h"
#include "ops/norm_argument.h"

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

std::optional<Tensor> optional_like(const char* name, const DLTensor* tensor, const Tensor& x) {
  if (tensor == nullptr) return std::nullopt;
  return Tensor(name, tensor).require_like(x);
}

const Tensor* pointer(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }

void forward(const rk_rms_norm_args& args, const rk_context* context) {
  const Tensor x("x", args.x);
  const Norm norm = describe_row_norm(args.norm, x);
  const Tensor out = Tensor("out", args.out).require_like(x);
  const auto residual = optional_like("residual", args.residual, x);
  const auto sum = optional_like("sum", args.sum, x);
  require(residual || !sum, "sum needs a residual");

  const Rows rows = {&x, &out, pointer(residual), pointer(sum)};
  for (int64_t block = 0; block < rows.blocks(); ++block) {
    Pass pass = rows.blank_pass();
    pass.operands[0].norm = norm;
    pass.operands[0].in = rows.view(0, block);
    pass.operands[0].out = rows.view(1, block);
    pass.extras.residual = rows.view(2, block);
    pass.extras.sum = rows.view(3, block);
    group_rows(pass);
    run(pass, x.device(), context);
  }
}

void backward(const rk_rms_norm_backward_args& args, rk_workspace* workspace,
              const rk_context* context) {
  const Tensor x("x", args.x);
  const Norm norm = describe_row_norm(args.norm, x);
  const Tensor out = Tensor("x's gradient", args.gradient.input).require_like(x);
  const Tensor upstream = Tensor("the upstream gradient", args.gradient.upstream).require_like(x);
  const auto upstream_sum = optional_like("the sum's gradient", args.upstream_sum, x);
  const View weight_gradient =
      describe_weight_gradient(kNames, &args.norm, args.gradient.weight, x);

  const Rows rows = {&x, &out, &upstream, pointer(upstream_sum)};
  if (rows.blocks() != 1) {
    fail(RK_UNSUPPORTED, "the leading axes' strides must merge into three axes or fewer: ",
         "make x and the gradients contiguous");
  }
  Backward described = {.pass = rows.blank_pass()};
  described.pass.operands[0].norm = norm;
  described.pass.operands[0].in = rows.view(0);
  described.pass.operands[0].out = rows.view(1);
  described.upstream[0] = rows.view(2);
  described.upstream_sum = rows.view(3);
  described.weight_gradient[0] = weight_gradient;
  run(described, x.device(), workspace, context);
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
