// ai.onnx Range-11 and -27.
#include <array>
#include <bit>
#include <cmath>

#include "cpu/runtime/parallel.h"
#include "ops/named/elementwise.h"

namespace rk::ops {
namespace {

constexpr uint64_t kMaxCount = uint64_t{1} << 33;

// start, limit and delta, stored as `Stored` and widened exactly.
template <typename Stored, typename Wide>
std::array<Wide, 3> read_inputs(const Call& call) {
  std::array<Wide, 3> values{};
  for (int i = 0; i < 3; ++i) {
    Stored value{};
    read_scalar(call.input(i), &value, call);
    values[i] = static_cast<Wide>(value);
  }
  require(values[2] != 0, "delta must not be zero");
  return values;
}

// GCC 12 has no _Float16 in C++ on Arm.
#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

struct BFloat16 {
  uint16_t bits;
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename Count>
int64_t checked_count(Count count) {
  require(count <= static_cast<Count>(kMaxCount), "the count must be at most ", kMaxCount, ", got ",
          count);
  return static_cast<int64_t>(count);
}

template <typename Stored>
Progression of_integers(const Call& call) {
  const auto [start, limit, delta] = read_inputs<Stored, int64_t>(call);
  Progression result{.integer_start = static_cast<uint64_t>(start),
                     .integer_delta = static_cast<uint64_t>(delta)};
  if (delta > 0 ? limit <= start : limit >= start) return result;
  // Unsigned, so that a span of up to 2^64 - 1 is exact.
  const uint64_t span = static_cast<uint64_t>(limit) - result.integer_start;
  const uint64_t distance = delta > 0 ? span : -span;
  const uint64_t step = delta > 0 ? result.integer_delta : -result.integer_delta;
  result.count = checked_count(((distance - 1) / step) + 1);
  return result;
}

// ONNX Runtime and ONNX's reference count in double, whatever the type.
template <typename Stored, typename Real>
Progression of_floats(const Call& call) {
  const auto [start, limit, delta] = read_inputs<Stored, Real>(call);
  const double count = std::ceil((double{limit} - double{start}) / double{delta});
  // The elements are computed in Real, so the span must fit in that.
  require(std::isfinite(count) && std::isfinite(limit - start),
          "the count (limit - start) / delta must be finite, got (", limit, " - ", start, ") / ",
          delta);
  return {.count = count > 0 ? checked_count(count) : 0,
          .start = start,
          .delta = delta,
          .single_start = static_cast<float>(start),
          .single_delta = static_cast<float>(delta)};
}

using Reader = Progression (*)(const Call&);

Reader reader_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return of_floats<float, float>;
    case DType::kFloat16:
      return of_floats<Float16, float>;
    case DType::kBFloat16:
      return of_floats<BFloat16, float>;
    case DType::kFloat64:
      return of_floats<double, double>;
    case DType::kInt16:
      return of_integers<int16_t>;
    case DType::kInt32:
      return of_integers<int32_t>;
    case DType::kInt64:
      return of_integers<int64_t>;
    default:
      fail(RK_INVALID_TYPE,
           "start must be float16, bfloat16, float32, float64, int16, int32 or int64, got ", dtype);
  }
}

void range(Call& call) {
  const DType dtype = call.input(0)->dtype();
  const Reader reader = reader_of(dtype);
  if ((dtype == DType::kFloat16 || dtype == DType::kBFloat16) && call.integer("stash_type") != 1) {
    fail(RK_UNSUPPORTED, "stash_type must be 1 (float32) for ", dtype, ", got ",
         call.integer("stash_type"));
  }
  bool readable = true;
  for (int i = 0; i < 3; ++i) {
    const Input& input = call.input(i);
    input->require_dtype(dtype);
    require(input.may_be_one_value(), input->name(), " must be one value, got shape ",
            input.shape());
    if (!call.asking()) input->require_device_of(*call.input(0));
    readable = readable && (!call.asking() || input.host_value() != nullptr);
  }

  Progression progression{.count = kUnknown};
  if (readable) {
    // In the default floating-point environment, whatever the host has set.
    cpu::parallel_for({}, 1, [&](int64_t) { progression = reader(call); });
  } else {
    call.forbid_capture(
        "the output's shape depends on the values of start, limit and delta; make them constants, "
        "or compute the range outside the graph");
  }
  progression.dtype = dtype;
  const Tensor* y = call.output(0, dtype, {Extent::fixed(progression.count)});
  if (!call.asking()) fill(progression, *y, call);
}

}  // namespace

extern constinit const Operator kRange{.schema = {.name = "range",
                                                  .onnx_domain = "",
                                                  .onnx_name = "Range",
                                                  .inputs = {"start", "limit", "delta"},
                                                  .outputs = {"y"},
                                                  .attributes = {int_attribute("stash_type", 1)},
                                                  .host_inputs = mask(0, 1, 2)},
                                       .body = range};

}  // namespace rk::ops
