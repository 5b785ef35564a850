// The projections. _native.pyi gives the signatures.
#include <ropekit/project.h>

#include <algorithm>
#include <array>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/bundles.h"
#include "python/call.h"
#include "python/outline.h"

namespace rk::python {
namespace {

// Shapes are not checked yet here. Of a bad one these make some other, and the C API then refuses.
int64_t last_size(const DLTensor& tensor) {
  return tensor.ndim > 0 ? tensor.shape[tensor.ndim - 1] : 0;
}
int64_t rows_of(const DLTensor& weight) { return weight.ndim == 2 ? weight.shape[0] : 0; }
std::span<const int64_t> token_axes(const DLTensor& x) {
  return {x.shape, static_cast<size_t>(x.ndim == 2 || x.ndim == 3 ? x.ndim - 1 : 0)};
}

Output empty_result(Call& call, const DLTensor& x, DLDataType dtype,
                    std::initializer_list<int64_t> last) {
  std::array<int64_t, 4> shape{};
  int64_t* end = std::ranges::copy(last, std::ranges::copy(token_axes(x), shape.data()).out).out;
  return call.empty(dtype, {shape.data(), end});
}

// In fp32 the frameworks' CPU products are faster on a transposed weight, and torch's is from about
// here on. In 16 bits the kernel is faster at every count that it takes (AVX2).
constexpr int64_t kMostTorchFloat32Tokens = 8;

bool leaves_to_framework(const Arguments& arguments, const DLTensor& x, const DLTensor& weight,
                         bool gated) {
  int64_t tokens = 1;
  for (const int64_t size : token_axes(x)) tokens *= size;
  if (tokens > RK_MAX_PROJECTED_TOKENS || is_outline(arguments["x"_name].value)) return true;
  if (x.device.device_type != kDLCPU || to_dtype(x.dtype) != DType::kFloat32) return false;
  const bool transposed = weight.ndim == 2 && weight.shape[1] > 1 && weight.strides != nullptr &&
                          weight.strides[1] != 1;
  if (Torch::of(arguments["x"_name].value) == nullptr) return transposed && !gated;
  return transposed || tokens > kMostTorchFloat32Tokens;
}

nb::object project(const Arguments& arguments, bool guard) {
  // In the order of rk_activation.
  static const Choice activation("activation", {"silu", "gelu_tanh", "gelu"});
  Call call(guard);
  const bool inplace = arguments["inplace"_name].flag();
  const Argument residual = arguments["residual"_name];
  if (inplace && residual.value.is_none()) {
    raise(PyExc_ValueError, "inplace needs a residual to put the result in");
  }
  rk_project_args args{
      .x = call.read_required(arguments["x"_name]),
      .linear = {call.read_required(arguments["weight"_name]), call.read(arguments["bias"_name])},
      .gate = {call.read(arguments["gate"_name]), call.read(arguments["gate_bias"_name])},
      .residual = inplace ? call.write(residual.name, residual.value) : call.read(residual),
      .activation = activation(arguments["activation"_name].value)};
  const Norm norm(call, arguments, Norm::kX);
  if (call.declined()) return not_implemented();

  const int64_t rows = rows_of(*args.linear.weight);
  const Output out = inplace ? Output{nb::borrow(residual.value), args.residual}
                             : empty_result(call, *args.x, args.x->dtype, {rows});
  args.out = out.tensor;
  args.norm = norm.get();
  args.check_only =
      leaves_to_framework(arguments, *args.x, *args.linear.weight, args.gate.weight != nullptr) ? 1
                                                                                                : 0;
  if (args.check_only == 0) call.count_work(args.linear.weight);
  call.run([&](const rk_context* context) { return rk_project(&args, context); });
  return args.check_only != 0 ? nb::none() : out.object;
}

nb::object project_append(const Arguments& arguments, bool guard) {
  Call call(guard);
  const auto linear = [&](Name weight, Name bias) {
    return rk_linear{call.read_required(arguments[weight]), call.read(arguments[bias])};
  };
  rk_project_append_args args{
      .x = call.read_required(arguments["x"_name]),
      .q = {linear("wq"_name, "bq"_name)},
      .k = {linear("wk"_name, "bk"_name)},
      .v = {{call.read(arguments["wv"_name]), call.read(arguments["bv"_name])}}};
  const Cache cache(call, arguments);
  const Rotation rotation(call, arguments, true);
  const Norm norm(call, arguments, Norm::kX);
  const Norm q_norm(call, arguments, Norm::kQ);
  const Norm k_norm(call, arguments, Norm::kK);
  const Norm v_norm(call, arguments, Norm::kV);
  if (call.declined()) return not_implemented();

  args.cache = cache.get();
  args.serving = cache.serving();
  const int64_t width = std::max<int64_t>(last_size(*args.cache.k), 1);
  const Output q = empty_result(call, *args.x, cache.q_dtype(args.x->dtype),
                                {rows_of(*args.q.linear.weight) / width, width});
  args.out = q.tensor;
  args.norm = norm.get();
  args.q.norm = q_norm.get();
  args.k.norm = k_norm.get();
  args.v.norm = v_norm.get();
  args.rotation = rotation.get();
  args.check_only = leaves_to_framework(arguments, *args.x, *args.q.linear.weight, false) ? 1 : 0;
  if (args.check_only == 0) call.count_work(args.q.linear.weight);
  call.run_with_workspace(rk_project_append, args);
  return args.check_only != 0 ? nb::none() : q.object;
}

}  // namespace

void bind_project(nb::module_& module) {
  module.attr("MAX_PROJECTED_TOKENS") = int{RK_MAX_PROJECTED_TOKENS};
  define_public(module, "project", project, {"x", "weight"});
  define_public(module, "project_append", project_append,
                {"x", "wq", "wk", "wv", "table", "positions", "cache"});
  define_flat(module, "flat_project", project);
  define_flat(module, "flat_project_append", project_append);
}

}  // namespace rk::python
