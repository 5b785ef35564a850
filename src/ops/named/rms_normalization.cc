// ai.onnx RMSNormalization-23, and ONNX Runtime's SimplifiedLayerNormalization-1, which is the same
// with a second output.
#include <algorithm>
#include <array>

#include "ops/common/row_norm.h"
#include "ops/named/call.h"

namespace rk::ops {
namespace {

// ONNX's codes for undefined, float, float16, double and bfloat16. All of them give fp32's result.
constexpr std::array<int64_t, 5> kStashTypes = {0, 1, 10, 11, 16};

void check_broadcast(const Input& scale, const Input& x) {
  if (!scale.ranked() || !x.ranked()) return;
  bool fits = scale.rank() <= x.rank();
  for (int axis = -1; fits && axis >= -scale.rank(); --axis) {
    fits = scale.size(axis) == 1 || agree(scale.size(axis), x.size(axis));
  }
  require(fits, "scale must broadcast to the shape of x, ", x.shape(), ", got ", scale.shape());
}

void rms_normalization(Call& call) {
  const Input& x = call.input(0);
  const Input& scale = call.input(1);
  const float epsilon = call.epsilon();
  const int64_t axis = call.integer("axis");
  const int64_t stash_type = call.integer("stash_type");
  require(std::ranges::count(kStashTypes, stash_type) != 0,
          "stash_type must be 0 or the ONNX code of a float type (1, 10, 11 or 16), got ",
          stash_type);
  x->require_compute_type();
  scale->require_compute_type();
  check_broadcast(scale, x);

  int first = 0;
  int64_t width = kUnknown;
  if (x.ranked()) {
    require(axis >= -x.rank() && axis < x.rank(), "axis must be in [", -x.rank(), ", ", x.rank(),
            ") for x of shape ", x.shape(), ", got ", axis);
    first = static_cast<int>(axis < 0 ? axis + x.rank() : axis);
    width = 1;
    for (int i = first; i < x.rank(); ++i) width = times(width, x.size(i));
  }
  check_token_size(1, width);
  require(width != 0 || !call.wants(1),
          "inv_std_var needs a normalised extent that is not empty, got x of shape ", x.shape());
  const Tensor* y = call.output(0, scale->dtype(), OutputShape::like(x));
  const Tensor* inverse =
      call.output(1, DType::kFloat32, OutputShape::like(x).replace_from(first, Extent::fixed(1)));
  if (call.asking() || x->count() == 0) return;

  Pass pass;
  RowNorm rows(pass, *x, *y, {.eps = epsilon, .stage = NormStage::kBeforeRotation},
               x.rank() - first);
  rows.read(pass.operands[0].norm.weight, *scale);
  if (inverse != nullptr) rows.write(pass.extras.inverse_rms, *inverse);
  rows.run(call.device());
}

}  // namespace

extern constinit const Operator kRmsNormalization{
    .schema = {.name = "rms_normalization",
               .onnx_domain = "",
               .onnx_name = "RMSNormalization",
               .inputs = {"x", "scale"},
               .outputs = {"y"},
               .attributes = {int_attribute("axis", -1), float_attribute("epsilon", 1e-5),
                              int_attribute("stash_type", 1)}},
    .body = rms_normalization};

extern constinit const Operator kSimplifiedLayerNormalization{
    .schema = {.name = "simplified_layer_normalization",
               .onnx_domain = "",
               .onnx_name = "SimplifiedLayerNormalization",
               .inputs = {"x", "scale"},
               .outputs = {"y", "inv_std_var"},
               .attributes = {int_attribute("axis", -1), float_attribute("epsilon", 1e-5),
                              int_attribute("stash_type", 1)}},
    .body = rms_normalization};

}  // namespace rk::ops
