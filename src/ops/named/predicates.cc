// ai.onnx IsInf-20 and IsNaN-20.
#include "ops/named/elementwise.h"

namespace rk::ops {
namespace {

using Test = BitTest<uint64_t>;

constexpr Test kNever{.mask = 0, .low = 1};

struct Format {
  uint64_t sign;
  uint64_t infinity;  // the code of +inf, or 0 where there is none
  Test nan;
};

// Every magnitude above infinity is a NaN.
constexpr Format ieee(uint64_t sign, uint64_t infinity) {
  return {sign, infinity, {.mask = sign - 1, .low = infinity + 1, .span = sign - infinity - 2}};
}

Format format_of(const Tensor& x) {
  switch (x.dtype()) {
    case DType::kFloat64:
      return ieee(uint64_t{1} << 63, uint64_t{0x7FF} << 52);
    case DType::kFloat32:
      return ieee(0x80000000, 0x7F800000);
    case DType::kFloat16:
      return ieee(0x8000, 0x7C00);
    case DType::kBFloat16:
      return ieee(0x8000, 0x7F80);
    case DType::kFloat8E5M2:
      return ieee(0x80, 0x7C);
    case DType::kFloat8E4M3FN:
      return {0x80, 0, {.mask = 0x7F, .low = 0x7F}};
    case DType::kFloat8E4M3FNUZ:
    case DType::kFloat8E5M2FNUZ:
      return {0x80, 0, {.mask = 0xFF, .low = 0x80}};
    default:
      fail(RK_INVALID_TYPE,
           "x must be float16, bfloat16, float32, float64 or one of ONNX's float8 types, got ",
           x.dtype());
  }
}

void run_test(Call& call, Test test) {
  const Input& x = call.input(0);
  const Tensor* y = call.output(0, DType::kBool, OutputShape::like(x));
  if (!call.asking()) test_bits(*x, test, *y, call);
}

void is_inf(Call& call) {
  const bool positive = call.flag("detect_positive");
  const bool negative = call.flag("detect_negative");
  const auto [sign, infinity, nan] = format_of(*call.input(0));
  if (infinity == 0 || (!positive && !negative)) return run_test(call, kNever);
  run_test(call, {.mask = positive && negative ? sign - 1 : sign | (sign - 1),
                  .low = positive ? infinity : sign | infinity});
}

void is_nan(Call& call) { run_test(call, format_of(*call.input(0)).nan); }

}  // namespace

extern constinit const Operator kIsInf{
    .schema = {.name = "is_inf",
               .onnx_domain = "",
               .onnx_name = "IsInf",
               .inputs = {"x"},
               .outputs = {"y"},
               .attributes = {int_attribute("detect_positive", 1),
                              int_attribute("detect_negative", 1)}},
    .body = is_inf};

extern constinit const Operator kIsNan{.schema = {.name = "is_nan",
                                                  .onnx_domain = "",
                                                  .onnx_name = "IsNaN",
                                                  .inputs = {"x"},
                                                  .outputs = {"y"}},
                                       .body = is_nan};

}  // namespace rk::ops
