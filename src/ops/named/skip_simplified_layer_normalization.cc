// com.microsoft SkipSimplifiedLayerNormalization-1.
#include "ops/common/row_norm.h"
#include "ops/named/elementwise.h"

namespace rk::ops {
namespace {

void skip_simplified_layer_normalization(Call& call) {
  const Input& x = call.input(0);
  const Input& skip = call.input(1);
  const Input& gamma = call.input(2);
  const Input& bias = call.input(3);
  const float epsilon = call.epsilon();
  x->require_compute_type();
  x.require_rank(2, 3, "[batch, tokens, width] or [tokens, width]");
  const int64_t tokens = x.size(-2);
  const int64_t width = x.size(-1);
  check_token_size(1, width);
  skip->require_dtype(x->dtype());
  require(skip.may_be({tokens, width}) || skip.may_be({1, tokens, width}) ||
              (x.rank() != 2 && skip.may_be({x.size(0), tokens, width})),
          "skip must have the shape of x, ", x.shape(),
          ", or be [1, tokens, width] or [tokens, width], got ", skip.shape());
  for (const Input* vector : {&gamma, &bias}) {
    if (!*vector) continue;
    (*vector)->require_dtype(x->dtype());
    vector->require_shape({width}, "[width]");
  }
  require(width != 0 || (!call.wants(1) && !call.wants(2)),
          "mean and inv_std_var need a width that is not 0, got x of shape ", x.shape());

  const OutputShape shape = OutputShape::like(x);
  const OutputShape statistic = OutputShape::like(x).replace_from(-1, Extent::fixed(1));
  const Tensor* y = call.output(0, x->dtype(), shape);
  const Tensor* mean = call.output(1, DType::kFloat32, statistic);
  const Tensor* inverse = call.output(2, DType::kFloat32, statistic);
  const Tensor* sum = call.output(3, x->dtype(), shape);
  if (call.asking() || x->count() == 0) return;
  if (mean != nullptr) call.require_apart(mean->require_contiguous());

  Pass pass;
  RowNorm rows(pass, *x, *y, {.eps = epsilon, .stage = NormStage::kBeforeRotation});
  Extras& extras = pass.extras;
  extras.round_sum = false;
  rows.read(extras.residual, *skip);
  rows.read(pass.operands[0].norm.weight, *gamma);
  if (bias) rows.read(extras.bias, *bias);
  if (inverse != nullptr) rows.write(extras.inverse_rms, *inverse);
  if (sum != nullptr) rows.write(extras.sum, *sum);
  rows.run(call.device());
  // An RMS norm subtracts no mean, and ONNX Runtime reports zeros.
  if (mean != nullptr) fill({.dtype = DType::kFloat32, .count = mean->count()}, *mean, call);
}

}  // namespace

extern constinit const Operator kSkipSimplifiedLayerNormalization{
    .schema = {.name = "skip_simplified_layer_normalization",
               .onnx_domain = "com.microsoft",
               .onnx_name = "SkipSimplifiedLayerNormalization",
               .inputs = {"x", "skip", "gamma", "bias"},
               .outputs = {"y", "mean", "inv_std_var", "sum"},
               .attributes = {float_attribute("epsilon", 1e-12)},
               .optional_inputs = mask(3)},
    .body = skip_simplified_layer_normalization};

}  // namespace rk::ops
