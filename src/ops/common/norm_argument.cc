#include "ops/common/norm_argument.h"

#include <cmath>

#include "core/error.h"

namespace rk {
namespace {

constexpr uint32_t kKnownFlags = RK_NORM_DIVIDE | RK_NORM_ROUND_BEFORE_WEIGHT |
                                 RK_NORM_UNIT_OFFSET | RK_NORM_ACROSS_HEADS |
                                 RK_NORM_AFTER_ROTATION;

View weight_view(const Tensor& weight, int64_t width) {
  View view = weight.view(0, 0, -2, -1);
  if (weight.size(-1) != width) view.head = view.channel * width;
  return view;
}

}  // namespace

Norm describe_norm(const NormNames& names, const rk_norm& norm, const Tensor& x, int64_t heads) {
  require(std::isfinite(norm.eps) && norm.eps >= 0, names.norm,
          "eps must be finite and not negative, got ", norm.eps);
  require((norm.flags & ~kKnownFlags) == 0, names.norm, "flags has unknown bits: ", norm.flags);
  const auto has = [&](uint32_t flag) { return (norm.flags & flag) != 0; };
  Norm described = {
      .eps = norm.eps,
      .stage = has(RK_NORM_AFTER_ROTATION) ? NormStage::kAfterRotation : NormStage::kBeforeRotation,
      .divide = has(RK_NORM_DIVIDE),
      .round_before_weight = has(RK_NORM_ROUND_BEFORE_WEIGHT),
      .unit_offset = has(RK_NORM_UNIT_OFFSET),
      .across_heads = has(RK_NORM_ACROSS_HEADS) && heads > 1,
  };
  if (norm.weight == nullptr) {
    require(!described.unit_offset, names.norm, "unit_offset needs a weight");
    return described;
  }

  const Tensor weight(names.weight, norm.weight);
  weight.require_compute_type().require_device_of(x);
  const int64_t width = x.size(-1);
  const bool fits = weight.rank() == 1
                        ? weight.size(0) == width || weight.size(0) == heads * width
                        : weight.rank() == 2 && weight.size(0) == heads && weight.size(1) == width;
  require(fits || heads != 1, names.weight, " must have shape [", width, "], got ", weight.shape());
  require(fits, names.weight, " must have shape [", width, "], [", heads, ", ", width, "] or [",
          heads * width, "], got ", weight.shape());
  described.weight = weight_view(weight, width);
  return described;
}

View describe_weight_gradient(const NormNames& names, const rk_norm* norm, const DLTensor* gradient,
                              const Tensor& x) {
  if (gradient == nullptr) return {};
  require(norm != nullptr && norm->weight != nullptr, names.weight_gradient,
          " was asked for, but there is no such weight");
  const Tensor tensor(names.weight_gradient, gradient);
  tensor.require_compute_type().require_device_of(x).require_shape_of({names.weight, norm->weight});
  const View view = weight_view(tensor, x.size(-1));
  require(view.head != 0 || tensor.count() <= x.size(-1), names.weight_gradient,
          " is written, so it must not be broadcast");
  return view;
}

}  // namespace rk
