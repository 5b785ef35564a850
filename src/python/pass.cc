// The fused pass, the norm and their gradients. _native.pyi gives the signatures.
#include "python/arguments.h"
#include "python/bindings.h"
#include "python/bundles.h"
#include "python/call.h"

namespace rk::python {
namespace {

// An input whose result goes back into it, or into a new array like it.
class Operand {
 public:
  Operand(Call& call, Argument argument, bool inplace)
      : object_(argument.value),
        tensor_(inplace ? call.write(argument.name, object_) : call.read(argument)),
        inplace_(inplace) {}

  static Operand required(Call& call, Argument argument, bool inplace) {
    if (argument.value.is_none()) call.read_required(argument);
    return {call, argument, inplace};
  }

  const DLTensor* tensor() const { return tensor_; }

  Output output(Call& call) const {
    return inplace_ ? Output{nb::borrow(object_), tensor_} : call.empty_like(tensor_);
  }

 private:
  nb::handle object_;
  const DLTensor* tensor_;
  bool inplace_;
};

nb::object rope(const Arguments& arguments, bool guard) {
  Call call(guard);
  const bool inplace = arguments["inplace"_name].flag();
  const auto q = Operand::required(call, arguments["q"_name], inplace);
  const Operand k(call, arguments["k"_name], inplace);
  const Rotation rotation(call, arguments);
  const Norm q_norm(call, arguments, Norm::kQ);
  const Norm k_norm(call, arguments, Norm::kK);
  if (call.declined()) return not_implemented();

  const Output q_out = q.output(call);
  const Output k_out = k.output(call);
  const rk_rope_args args{.q = {q.tensor(), q_out.tensor, q_norm.get()},
                          .k = {k.tensor(), k_out.tensor, k_norm.get()},
                          .rotation = rotation.get()};
  call.run([&](const rk_context* context) { return rk_rope(&args, context); });
  return nb::make_tuple(q_out.object, k_out.object);
}

nb::object rope_append(const Arguments& arguments, bool guard) {
  Call call(guard);
  const bool inplace = arguments["inplace"_name].flag();
  const auto q = Operand::required(call, arguments["q"_name], inplace);
  const DLTensor* k = call.read_required(arguments["k"_name]);
  const DLTensor* v = call.read(arguments["v"_name]);
  const Rotation rotation(call, arguments, true);
  const Cache cache(call, arguments);
  const Norm q_norm(call, arguments, Norm::kQ);
  const Norm k_norm(call, arguments, Norm::kK);
  const Norm v_norm(call, arguments, Norm::kV);
  if (call.declined()) return not_implemented();

  const bool scaled = cache.serving().q_scale != nullptr;
  if (scaled && inplace) raise(PyExc_ValueError, "q_scale makes q float8, so it cannot be inplace");
  const DLTensor& in = *q.tensor();
  const Output q_out =
      scaled ? call.empty(cache.q_dtype(in.dtype), {in.shape, static_cast<size_t>(in.ndim)})
             : q.output(call);
  const rk_rope_append_args args{.rope = {.q = {&in, q_out.tensor, q_norm.get()},
                                          .k = {k, nullptr, k_norm.get()},
                                          .v = {v, nullptr, v_norm.get()},
                                          .rotation = rotation.get(),
                                          .cache = &cache.get()},
                                 .serving = cache.serving()};
  call.run([&](const rk_context* context) { return rk_rope_append(&args, context); });
  return q_out.object;
}

// The operators of the plain norm have none of these arguments.
rk_gating read_gating(Call& call, const Arguments& arguments) {
  const Argument group_size = arguments.optional("group_size"_name);
  const rk_gating gating{.gate = call.read(arguments.optional("gate"_name)),
                         .group_size = group_size.value.is_none() ? 0 : group_size.integer(),
                         .gate_first = arguments.optional("gate_first"_name).flag() ? 1 : 0};
  if (!group_size.value.is_none() && gating.group_size < 1) {
    raise(PyExc_ValueError, "group_size must be positive or None, got ", gating.group_size);
  }
  return gating;
}

nb::object rms_norm(const Arguments& arguments, bool guard) {
  Call call(guard);
  const bool inplace = arguments["inplace"_name].flag();
  const auto x = Operand::required(call, arguments["x"_name], inplace);
  const Operand residual(call, arguments.optional("residual"_name), inplace);
  const rk_norm norm = read_row_norm(call, arguments);
  const rk_gating gating = read_gating(call, arguments);
  if (call.declined()) return not_implemented();

  const Output out = x.output(call);
  const Output sum = residual.output(call);
  const rk_gated_rms_norm_args args{.rms_norm = {.x = x.tensor(),
                                                 .out = out.tensor,
                                                 .norm = norm,
                                                 .residual = residual.tensor(),
                                                 .sum = sum.tensor},
                                    .gating = gating};
  call.run([&](const rk_context* context) { return rk_gated_rms_norm(&args, context); });
  if (residual.tensor() == nullptr) return out.object;
  return nb::make_tuple(out.object, sum.object);
}

nb::object rope_backward(const Arguments& arguments, bool guard) {
  Call call(guard);
  rk_rope_backward_args args{};
  rk_operand& q = args.forward.q;
  rk_operand& k = args.forward.k;
  args.q.upstream = call.read_required(arguments["q_upstream"_name]);
  args.k.upstream = call.read(arguments["k_upstream"_name]);
  const Norm q_norm(call, arguments, Norm::kQ);
  const Norm k_norm(call, arguments, Norm::kK);
  const Rotation rotation(call, arguments);
  const bool has_k = args.k.upstream != nullptr;
  q = {call.read(arguments["q"_name]), nullptr, q_norm.get()};
  if (has_k) k = {call.read(arguments["k"_name]), nullptr, k_norm.get()};
  if (call.declined()) return not_implemented();
  args.forward.rotation = rotation.get();

  const bool weights = arguments["weight_gradients"_name].flag();
  const Output dq = call.empty_like(q.in != nullptr ? q.in : args.q.upstream);
  const Output dk = call.empty_like(k.in != nullptr ? k.in : args.k.upstream);
  const Output dq_weight = call.empty_like(weights ? q_norm.weight() : nullptr);
  const Output dk_weight = call.empty_like(weights && has_k ? k_norm.weight() : nullptr);
  args.q.input = dq.tensor;
  args.q.weight = dq_weight.tensor;
  args.k.input = dk.tensor;
  args.k.weight = dk_weight.tensor;
  call.run_with_workspace(rk_rope_backward, args);
  return nb::make_tuple(dq.object, dk.object, dq_weight.object, dk_weight.object);
}

nb::object rms_norm_backward(const Arguments& arguments, bool guard) {
  Call call(guard);
  rk_gated_rms_norm_backward_args gated{};
  rk_rms_norm_backward_args& args = gated.rms_norm;
  args = {.x = call.read_required(arguments["x"_name]),
          .norm = read_row_norm(call, arguments),
          .gradient = {.upstream = call.read_required(arguments["upstream"_name])},
          .upstream_sum = call.read(arguments["upstream_sum"_name])};
  gated.gating = read_gating(call, arguments);
  if (call.declined()) return not_implemented();

  const bool weight = arguments["weight_gradient"_name].flag();
  const Output dx = call.empty_like(args.x);
  const Output dweight = call.empty_like(weight ? args.norm.weight : nullptr);
  const Output dgate = call.empty_like(gated.gating.gate != nullptr ? args.x : nullptr);
  gated.gate_gradient = dgate.tensor;
  args.gradient.input = dx.tensor;
  args.gradient.weight = dweight.tensor;
  call.run_with_workspace(rk_gated_rms_norm_backward, gated);
  if (!arguments.find("gate"_name).is_valid()) return nb::make_tuple(dx.object, dweight.object);
  return nb::make_tuple(dx.object, dweight.object, dgate.object);
}

}  // namespace

void bind_pass(nb::module_& module) {
  module.attr("NORM_FLAGS") = norm_flags();
  define_public(module, "rope", rope, {"q", "k", "table", "positions"});
  define_public(module, "rope_append", rope_append, {"q", "k", "v", "table", "positions", "cache"});
  define_public(module, "rms_norm", rms_norm, {"x", "weight"});
  define_flat(module, "flat_rope", rope);
  define_flat(module, "flat_rope_append", rope_append);
  define_flat(module, "flat_rms_norm", rms_norm);
  define_flat(module, "rope_backward", rope_backward);
  define_flat(module, "rms_norm_backward", rms_norm_backward);
}

}  // namespace rk::python
