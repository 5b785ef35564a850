// rk_rms_norm, its gated form and their gradients.
#include <ropekit/ropekit.h>

#include "core/error.h"
#include "ops/common/norm_argument.h"
#include "ops/common/row_norm.h"

namespace rk {
namespace {

constexpr NormNames kNames = {"", "weight", "the weight's gradient"};

// x, with its last axis cut into the groups that are normalised apart.
class Groups {
 public:
  Groups(const Tensor& x, int64_t group_size) : x_(x), size_(group_size) {
    x.require_compute_type();
    require(x.rank() >= 1, "x must have at least one axis, got a scalar");
    if (group_size == 0) return;
    require(group_size > 0 && x.size(-1) % group_size == 0,
            "group_size must be positive and divide the width, ", x.size(-1), ", got ", group_size);
    count_ = x.size(-1) / group_size;
  }

  bool several() const { return count_ > 1; }
  int row_axes() const { return several() ? 2 : 1; }

  // `tensor` must be like x.
  Strided of(const Tensor& tensor) const { return of(tensor, x_.dtype()); }
  // Likewise, but for its dtype.
  Strided of(const Tensor& tensor, DType dtype) const {
    if (&tensor != &x_) tensor.require_dtype(dtype).require_device_of(x_).require_shape_of(x_);
    Strided grouped(tensor);
    return several() ? grouped.split_last(count_) : grouped;
  }

  // A weight or its gradient, which has the full width. In the pass the groups are heads.
  View per_head(View view) const {
    if (several()) view.head = view.channel * size_;
    return view;
  }

  Norm describe(const rk_norm& given) const {
    require((given.flags & (RK_NORM_ACROSS_HEADS | RK_NORM_AFTER_ROTATION)) == 0,
            "flags must not name heads or a rotation, got ", given.flags);
    Norm norm = describe_norm(kNames, given, x_, 1);
    norm.weight = per_head(norm.weight);
    return norm;
  }

 private:
  const Tensor& x_;
  int64_t size_;
  int64_t count_ = 1;
};

void add_gating(const rk_gating& gating, const Groups& groups, RowNorm& rows, Extras& extras) {
  if (groups.several()) rows.separate_groups();
  if (gating.gate == nullptr) return;
  rows.read(extras.gate, groups.of({"gate", gating.gate}));
  extras.gate_first = gating.gate_first != 0;
}

void forward(const rk_rms_norm_args& args, const rk_gating& gating, const rk_context* context) {
  const Tensor x("x", args.x);
  const Groups groups(x, gating.group_size);
  const Norm norm = groups.describe(args.norm);
  Pass pass;
  RowNorm rows(pass, groups.of(x), groups.of({"out", args.out}), norm, groups.row_axes());
  add_gating(gating, groups, rows, pass.extras);
  if (args.residual != nullptr) {
    require(gating.gate == nullptr, "there may be a gate or a residual, got both");
    const Tensor residual("residual", args.residual);
    const DType dtype = residual.dtype() == DType::kFloat32 ? DType::kFloat32 : x.dtype();
    rows.read(pass.extras.residual, groups.of(residual, dtype));
    pass.extras.round_sum = dtype == x.dtype();
  }
  if (args.sum != nullptr) {
    require(args.residual != nullptr, "sum needs a residual");
    rows.write(pass.extras.sum, groups.of({"sum", args.sum}, pass.extras.residual.dtype));
  }
  rows.run({x.device(), context});
}

void backward(const rk_rms_norm_backward_args& args, const rk_gating& gating,
              const DLTensor* gate_gradient, rk_workspace* workspace, const rk_context* context) {
  const Tensor x("x", args.x);
  const Groups groups(x, gating.group_size);
  const Norm norm = groups.describe(args.norm);
  const rk_gradient& gradient = args.gradient;
  Backward described;
  RowNorm rows(described.pass, groups.of(x), groups.of({"x's gradient", gradient.input}), norm,
               groups.row_axes());
  rows.read(described.upstream[0], groups.of({"the upstream gradient", gradient.upstream}));
  add_gating(gating, groups, rows, described.pass.extras);
  if (gating.gate != nullptr) {
    require(args.upstream_sum == nullptr, "there may be a gate or a sum's gradient, got both");
    rows.write(described.gate_gradient, groups.of({"the gate's gradient", gate_gradient}));
  } else {
    require(gate_gradient == nullptr, "the gate's gradient was asked for, but there is no gate");
  }
  if (args.upstream_sum != nullptr) {
    rows.read(described.upstream_sum, groups.of({"the sum's gradient", args.upstream_sum}));
  }
  const View weight = describe_weight_gradient(kNames, &args.norm, gradient.weight, x);
  // A back end would take a stride of 0 between groups for the wish to sum over them.
  require(!weight || !groups.several() || weight.channel != 0, kNames.weight_gradient,
          " is written, so it must not be broadcast");
  described.weight_gradient[0] = groups.per_head(weight);
  rows.run(described, {x.device(), context}, workspace);
}

}  // namespace
}  // namespace rk

rk_status rk_rms_norm(const rk_rms_norm_args* args, const rk_context* context) {
  return rk::guarded("rms_norm", [&] {
    rk::require(args != nullptr, "args is required");
    rk::forward(*args, {}, context);
  });
}

rk_status rk_gated_rms_norm(const rk_gated_rms_norm_args* args, const rk_context* context) {
  return rk::guarded("rms_norm", [&] {
    rk::require(args != nullptr, "args is required");
    rk::forward(args->rms_norm, args->gating, context);
  });
}

rk_status rk_rms_norm_backward(const rk_rms_norm_backward_args* args, rk_workspace* workspace,
                               const rk_context* context) {
  return rk::guarded("rms_norm_backward", [&] {
    rk::require(args != nullptr, "args is required");
    rk::backward(*args, {}, nullptr, workspace, context);
  });
}

rk_status rk_gated_rms_norm_backward(const rk_gated_rms_norm_backward_args* args,
                                     rk_workspace* workspace, const rk_context* context) {
  return rk::guarded("rms_norm_backward", [&] {
    rk::require(args != nullptr, "args is required");
    rk::backward(args->rms_norm, args->gating, args->gate_gradient, workspace, context);
  });
}
