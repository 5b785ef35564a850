// com.microsoft BranchwiseRMSNorm-1 and -2.
#include "ops/common/row_norm.h"
#include "ops/named/slice.h"

namespace rk::ops {
namespace {

void branchwise_rms_norm(Call& call) {
  const Input& x = call.input(0);
  const Input& scale = call.input(1);
  const float epsilon = call.epsilon();
  const int64_t num_branches = call.non_negative("num_branches");
  const bool exact = call.flag("use_onnx_arithmetic");
  const bool prefill = call.prefill_numerics(2);
  const bool flat = num_branches > 0;
  x->require_compute_type();
  x.require_rank(
      flat ? 1 : 2, RK_OP_MAX_RANK,
      flat ? "[..., branches * width]" : "[..., branches, width] when num_branches is 0");
  const Slice slice = Slice::read(call, x.ranked() ? x.rank() - 1 : 0);
  require(slice.whole || (exact && !flat),
          "input_width needs use_onnx_arithmetic = 1 and num_branches = 0, got ", int{exact},
          " and ", num_branches);
  require(exact || !call.wants(1), "the fp32 output needs use_onnx_arithmetic = 1, got 0");

  const int64_t branches = flat ? num_branches : x.size(-2);
  int64_t width = slice.width;
  if (flat && known(width)) {
    require(width % branches == 0,
            "the last axis of x must be a multiple of num_branches = ", branches, ", got ", width);
    width /= branches;
  }
  check_token_size(1, width);
  if (scale) {
    scale->require_compute_type();
    require(scale.may_be({width}) || scale.may_be({times(branches, width)}) ||
                scale.may_be({branches, width}),
            "scale must be [width], [branches * width] or [branches, width], where [branches, "
            "width] = ",
            Sizes{std::array{branches, width}}, ", got ", scale.shape());
  }
  const OutputShape shape = OutputShape::like(x).replace_from(-1, slice.extent);
  const Tensor* y = call.output(0, x->dtype(), shape);
  const Tensor* widened = call.output(1, DType::kFloat32, shape);
  if (call.asking() || y->count() == 0) return;

  const auto grouped = [&](Strided layout) { return flat ? layout.split_last(branches) : layout; };
  Pass pass;
  RowNorm rows(pass, grouped(Strided(*x).slice_last(slice.start, slice.width)), grouped(*y),
               {.eps = epsilon, .stage = NormStage::kBeforeRotation, .divide = exact && !prefill});
  if (scale) {
    Strided weight(*scale);
    if (scale.size(-1) != width) weight.split_last(branches);
    rows.read(pass.operands[0].norm.weight, weight);
  }
  if (widened != nullptr) rows.write(pass.extras.widened, grouped(*widened));
  rows.run(call.device());
}

}  // namespace

extern constinit const Operator kBranchwiseRmsNorm{
    .schema = {.name = "branchwise_rms_norm",
               .onnx_domain = "com.microsoft",
               .onnx_name = "BranchwiseRMSNorm",
               .inputs = {"x", "scale", "prefill_numerics"},
               .outputs = {"y", "y_fp32"},
               .attributes = {float_attribute("epsilon", 1e-5), int_attribute("num_branches"),
                              int_attribute("use_onnx_arithmetic"), int_attribute("input_start"),
                              int_attribute("input_width"), int_attribute("prefill_numerics")},
               .optional_inputs = mask(1, 2),
               .host_inputs = mask(2)},
    .body = branchwise_rms_norm};

}  // namespace rk::ops
