// The fused pass, the norm and their gradients. _native.pyi gives the signatures.
#include <array>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/bundles.h"
#include "python/call.h"

namespace rk::python {
namespace {

using nb::handle;

// An input whose result goes back into it, or into a new array like it.
class Operand {
 public:
  Operand(Call& call, const char* name, handle object, bool inplace)
      : object_(object),
        tensor_(inplace ? call.write(name, object) : call.read(name, object)),
        inplace_(inplace) {}

  static Operand required(Call& call, const char* name, handle object, bool inplace) {
    if (object.is_none()) call.read_required(name, object);
    return {call, name, object, inplace};
  }

  const DLTensor* tensor() const { return tensor_; }

  Output output(Call& call) const {
    if (inplace_ || object_.is_none()) return {nb::borrow(object_), tensor_};
    return call.empty_like(object_);
  }

 private:
  handle object_;
  const DLTensor* tensor_;
  bool inplace_;
};

nb::object rope(handle q, handle k, handle table, handle positions, handle q_norm, handle k_norm,
                handle pairing, handle offset, handle rounding, handle bad_position, handle inverse,
                handle inplace, handle guard) {
  Call call(to_bool("guard", guard));
  const bool in_place = to_bool("inplace", inplace);
  const auto query = Operand::required(call, "q", q, in_place);
  const Operand key(call, "k", k, in_place);
  Rotation rotation(call, table, positions);
  const Norm query_norm(call, "q_norm", "q_norm.weight", q_norm);
  const Norm key_norm(call, "k_norm", "k_norm.weight", k_norm);
  if (call.declined()) return not_implemented();

  const Output q_out = query.output(call);
  const Output k_out = key.output(call);
  const rk_rope_args args{
      .q = {query.tensor(), q_out.tensor, query_norm.get()},
      .k = {key.tensor(), k_out.tensor, key_norm.get()},
      .rotation = rotation.with(pairing, offset, rounding, bad_position, inverse)};
  call.run([&](const rk_context* context) { return rk_rope(&args, context); });
  return nb::make_tuple(q_out.object, k_out.object);
}

nb::object rope_append(handle q, handle k, handle v, handle table, handle positions, handle cache,
                       handle q_norm, handle k_norm, handle v_norm, handle pairing, handle offset,
                       handle rounding, handle bad_position, handle inverse, handle inplace,
                       handle guard) {
  Call call(to_bool("guard", guard));
  const auto query = Operand::required(call, "q", q, to_bool("inplace", inplace));
  const DLTensor* key = call.read_required("k", k);
  const DLTensor* value = call.read("v", v);
  Rotation rotation(call, table, positions);
  const rk_cache destination = read_cache(call, cache);
  const Norm query_norm(call, "q_norm", "q_norm.weight", q_norm);
  const Norm key_norm(call, "k_norm", "k_norm.weight", k_norm);
  const Norm value_norm(call, "v_norm", "v_norm.weight", v_norm);
  if (call.declined()) return not_implemented();

  const Output q_out = query.output(call);
  const rk_rope_args args{
      .q = {query.tensor(), q_out.tensor, query_norm.get()},
      .k = {key, nullptr, key_norm.get()},
      .v = {value, nullptr, value_norm.get()},
      .rotation = rotation.with(pairing, offset, rounding, bad_position, inverse),
      .cache = &destination};
  call.run([&](const rk_context* context) { return rk_rope(&args, context); });
  return q_out.object;
}

uint32_t flag(const char* name, handle value, uint32_t bit) {
  return to_bool(name, value) ? bit : 0;
}

nb::object rms_norm(handle x, handle weight, handle eps, handle residual, handle divide,
                    handle round_before_weight, handle unit_offset, handle inplace, handle guard) {
  Call call(to_bool("guard", guard));
  const bool in_place = to_bool("inplace", inplace);
  const auto input = Operand::required(call, "x", x, in_place);
  const Operand addend(call, "residual", residual, in_place);
  const DLTensor* scale = call.read("weight", weight);
  if (call.declined()) return not_implemented();

  const uint32_t flags =
      flag("divide", divide, RK_NORM_DIVIDE) |
      flag("round_before_weight", round_before_weight, RK_NORM_ROUND_BEFORE_WEIGHT) |
      flag("unit_offset", unit_offset, RK_NORM_UNIT_OFFSET);
  const Output out = input.output(call);
  const Output sum = addend.output(call);
  const rk_rms_norm_args args{.x = input.tensor(),
                              .out = out.tensor,
                              .norm = {scale, to_float("eps", eps), flags},
                              .residual = addend.tensor(),
                              .sum = sum.tensor};
  call.run([&](const rk_context* context) { return rk_rms_norm(&args, context); });
  if (residual.is_none()) return out.object;
  return nb::make_tuple(out.object, sum.object);
}

Output gradient_like(Call& call, handle object, bool wanted = true) {
  return wanted && !object.is_none() ? call.empty_like(object) : Output{nb::none()};
}

// The framework's allocator provides the scratch memory, so it is ordered on the right stream.
template <typename Args>
void run_backward(Call& call, rk_status (*function)(const Args*, rk_workspace*, const rk_context*),
                  const Args& args) {
  rk_workspace workspace{};
  const auto body = [&](const rk_context* context) { return function(&args, &workspace, context); };
  call.run(body);
  if (workspace.bytes == 0) return;
  const std::array shape{static_cast<int64_t>(workspace.bytes)};
  workspace.data = call.empty({kDLUInt, 8, 1}, shape).tensor->data;
  call.run(body);
}

nb::object rope_backward(handle q_upstream, handle k_upstream, handle q, handle k, handle table,
                         handle positions, handle q_norm, handle k_norm, handle pairing,
                         handle offset, handle rounding, handle bad_position, handle inverse,
                         handle weight_gradients, handle guard) {
  Call call(to_bool("guard", guard));
  rk_rope_backward_args args{};
  args.q.upstream = call.read_required("q_upstream", q_upstream);
  args.k.upstream = call.read("k_upstream", k_upstream);
  const bool has_k = !k_upstream.is_none();
  const Norm query_norm(call, "q_norm", "q_norm.weight", q_norm);
  const Norm key_norm(call, "k_norm", "k_norm.weight", has_k ? k_norm : Py_None);
  Rotation rotation(call, table, positions);
  args.forward.q = {call.read("q", q), nullptr, query_norm.get()};
  if (has_k) args.forward.k = {call.read("k", k), nullptr, key_norm.get()};
  if (call.declined()) return not_implemented();
  args.forward.rotation = rotation.with(pairing, offset, rounding, bad_position, inverse);

  const bool weights = to_bool("weight_gradients", weight_gradients);
  const Output dq = gradient_like(call, q.is_none() ? q_upstream : q);
  const Output dk = gradient_like(call, k.is_none() ? k_upstream : k, has_k);
  const Output dq_weight = gradient_like(call, query_norm.weight(), weights);
  const Output dk_weight = gradient_like(call, key_norm.weight(), weights);
  args.q.input = dq.tensor;
  args.q.weight = dq_weight.tensor;
  args.k.input = dk.tensor;
  args.k.weight = dk_weight.tensor;
  run_backward(call, rk_rope_backward, args);
  return nb::make_tuple(dq.object, dk.object, dq_weight.object, dk_weight.object);
}

nb::object rms_norm_backward(handle upstream, handle upstream_sum, handle x, handle weight,
                             handle eps, handle unit_offset, handle weight_gradient, handle guard) {
  Call call(to_bool("guard", guard));
  rk_rms_norm_backward_args args{.x = call.read_required("x", x),
                                 .norm = {call.read("weight", weight)},
                                 .gradient = {.upstream = call.read_required("upstream", upstream)},
                                 .upstream_sum = call.read("upstream_sum", upstream_sum)};
  if (call.declined()) return not_implemented();

  args.norm.eps = to_float("eps", eps);
  args.norm.flags = flag("unit_offset", unit_offset, RK_NORM_UNIT_OFFSET);
  const Output dx = gradient_like(call, x);
  const Output dweight = gradient_like(call, weight, to_bool("weight_gradient", weight_gradient));
  args.gradient.input = dx.tensor;
  args.gradient.weight = dweight.tensor;
  run_backward(call, rk_rms_norm_backward, args);
  return nb::make_tuple(dx.object, dweight.object);
}

}  // namespace

void bind_pass(nb::module_& module) {
  define(module, "rope", rope);
  define(module, "rope_append", rope_append);
  define(module, "rms_norm", rms_norm);
  define(module, "rope_backward", rope_backward);
  define(module, "rms_norm_backward", rms_norm_backward);
}

}  // namespace rk::python
