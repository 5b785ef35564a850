// The named operators. Nothing here knows one of them: it all follows from the schemas.
#include <ropekit/ops.h>

#include <algorithm>
#include <array>
#include <exception>
#include <vector>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/call.h"

namespace rk::python {
namespace {

using nb::handle;

bool has(uint32_t mask, size_t index) { return (mask >> index & 1) != 0; }

// The names in one of a schema's lists.
template <size_t kSize>
std::span<const char* const> names(const char* const (&list)[kSize]) {
  return {list, std::ranges::find(list, nullptr)};
}

std::span<const rk_attribute> attributes_of(const rk_op_schema& schema) {
  return {schema.attributes, std::ranges::find(schema.attributes, nullptr, &rk_attribute::name)};
}

std::vector<int64_t> to_integers(const char* name, handle values) {
  if (PySequence_Check(values.ptr()) == 0) {
    raise(PyExc_TypeError, name, " must be a sequence of integers, got ", type_of(values));
  }
  std::vector<int64_t> result;
  for (const handle value : values) result.push_back(to_integer(name, value));
  return result;
}

// An rk_op_args, but for the tensors.
class Arguments {
 public:
  // `values` are the attributes in the schema's order; Ellipsis leaves one out.
  Arguments(handle name, handle inputs, handle values, handle outputs) {
    schema = rk_op_find(nb::cast<const char*>(name));
    if (schema == nullptr) raise(PyExc_ValueError, "there is no operator ", nb::repr(name).c_str());
    const size_t limit = names(schema->inputs).size();
    if (nb::len(inputs) > limit) {
      raise(PyExc_TypeError, schema->name, " takes at most ", limit, " inputs, got ",
            nb::len(inputs));
    }
    args = {.name = schema->name,
            .inputs = tensors.data(),
            .input_count = static_cast<int32_t>(nb::len(inputs)),
            .attributes = attributes_.data(),
            .outputs = nb::cast<uint32_t>(outputs) | 1};
    const auto given = nb::cast<nb::tuple>(values);
    const std::span<const rk_attribute> expected = attributes_of(*schema);
    for (size_t i = 0; i < std::min(given.size(), expected.size()); ++i) {
      if (!given[i].is(Py_Ellipsis)) add(expected[i], given[i]);
    }
  }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  const rk_op_schema* schema;
  std::array<const DLTensor*, RK_OP_MAX_INPUTS> tensors{};
  rk_op_args args{};

 private:
  void add(const rk_attribute& expected, handle value) {
    static const Choice bad_position("bad_position", {"error", "keep"});
    rk_attribute& attribute = attributes_[args.attribute_count++] = expected;
    if (expected.type == RK_ATTRIBUTE_FLOAT) {
      attribute.f = to_float(expected.name, value);
    } else if (expected.type == RK_ATTRIBUTE_INTS) {
      const std::vector<int64_t>& list = lists_.emplace_back(to_integers(expected.name, value));
      attribute.ints = list.data();
      attribute.count = static_cast<int32_t>(list.size());
    } else if (expected.name == std::string_view("bad_position")) {
      attribute.i = bad_position(value);
    } else {
      attribute.i = to_integer(expected.name, value);
    }
  }

  std::array<rk_attribute, RK_OP_MAX_ATTRIBUTES> attributes_;
  std::vector<std::vector<int64_t>> lists_;
};

// Makes the outputs as the operator asks for them, perhaps while the GIL is released.
struct Outputs {
  static const DLTensor* allocate(void* user, int32_t, DLDataType dtype, int32_t rank,
                                  const int64_t* shape) noexcept {
    auto& self = *static_cast<Outputs*>(user);
    const nb::gil_scoped_acquire held;
    try {
      Output output = self.call.empty(dtype, {shape, static_cast<size_t>(rank)});
      self.objects.append(output.object);
      return output.tensor;
    } catch (...) {
      self.failure = std::current_exception();
      return nullptr;
    }
  }

  Call& call;
  nb::list objects;
  std::exception_ptr failure;
};

nb::object run_op(handle name, handle inputs, handle attributes, handle outputs, handle guard) {
  Arguments arguments(name, inputs, attributes, outputs);
  const rk_op_schema& schema = *arguments.schema;
  Call call(to_bool("guard", guard));
  Outputs results{call};
  size_t index = 0;
  for (const handle input : nb::cast<nb::tuple>(inputs)) {
    const char* input_name = schema.inputs[index];
    if (!input.is_none() && has(schema.written_inputs, index)) {
      arguments.tensors[index] = call.write(input_name, input);
      results.objects.append(input);
    } else if (!input.is_none() || !has(schema.optional_inputs, index)) {
      arguments.tensors[index] = call.read_required(input_name, input);
    }
    ++index;
  }
  if (call.declined()) return not_implemented();

  const auto body = [&](const rk_context* context) {
    return rk_op_run(&arguments.args, Outputs::allocate, &results, context);
  };
  try {
    if (has(schema.host_inputs, 0)) {
      // Small inputs say nothing of how long this takes, and it may wait for the GPU.
      const auto released = [&](const rk_context* context) {
        const nb::gil_scoped_release release;
        return body(context);
      };
      call.run(released, true);
    } else {
      call.run(body);
    }
  } catch (const nb::python_error&) {
    if (results.failure) std::rethrow_exception(results.failure);
    throw;
  }
  if (results.objects.size() == 1) return results.objects[0];
  return checked(PyList_AsTuple(results.objects.ptr()));
}

// `spec` is (dtype name, sizes or None, a host array that holds its value or None).
DLTensor describe(const char* name, handle spec, std::vector<int64_t>& sizes, Call& call) {
  if (!spec[2].is_none()) return *call.read(name, spec[2]);
  const auto dtype = dtype_named(nb::cast<const char*>(spec[0]));
  DLTensor tensor{.ndim = RK_UNKNOWN, .dtype = dtype.value_or(DLDataType{kDLOpaqueHandle, 8, 1})};
  if (!spec[1].is_none()) {
    sizes = to_integers("a shape", spec[1]);
    tensor.ndim = static_cast<int32_t>(sizes.size());
    tensor.shape = sizes.data();
  }
  return tensor;
}

// None, or (dtype name, None or a (size, factor, mask of axes) for each axis).
nb::object to_python(const rk_op_output& output) {
  if (output.dtype.bits == 0) return nb::none();
  nb::list sizes;
  for (int32_t i = 0; i < output.rank; ++i) {
    sizes.append(nb::make_tuple(output.shape[i], output.factor[i], output.axes[i]));
  }
  return nb::make_tuple(dtype_name(output.dtype),
                        output.rank == RK_UNKNOWN ? nb::none() : nb::object(sizes));
}

nb::object query_op(handle name, handle inputs, handle attributes, handle outputs, handle cuda,
                    handle must_hold) {
  Arguments arguments(name, inputs, attributes, outputs);
  const rk_op_schema& schema = *arguments.schema;
  Call call(false);
  std::array<DLTensor, RK_OP_MAX_INPUTS> tensors{};
  std::array<std::vector<int64_t>, RK_OP_MAX_INPUTS> sizes;
  for (int32_t i = 0; i < arguments.args.input_count; ++i) {
    if (inputs[i].is_none()) continue;
    tensors[i] = describe(schema.inputs[i], inputs[i], sizes[i], call);
    arguments.tensors[i] = &tensors[i];
  }
  rk_op_answer answer;
  raise_on_failure(rk_op_query(&arguments.args, to_bool("cuda", cuda) ? kDLCUDA : kDLCPU, &answer));
  if (to_bool("must_hold", must_hold)) raise_on_failure(answer.status);
  nb::list results;
  for (size_t i = 0; i < names(schema.outputs).size(); ++i)
    results.append(to_python(answer.outputs[i]));
  return nb::make_tuple(answer.supported != 0, nb::str(answer.reason), answer.capturable != 0,
                        nb::str(answer.capture_reason), results);
}

nb::object default_of(const rk_attribute& attribute) {
  if (attribute.name == std::string_view("bad_position")) return nb::str("error");
  if (attribute.type == RK_ATTRIBUTE_INTS) return nb::tuple();
  return attribute.type == RK_ATTRIBUTE_INT ? nb::cast(attribute.i) : nb::cast(attribute.f);
}

// The keyword arguments of each ropekit.ops.Schema.
nb::list op_schemas() {
  const auto select = [](const auto& list, uint32_t mask) {
    nb::list selected;
    for (size_t i = 0; i < names(list).size(); ++i) {
      if (has(mask, i)) selected.append(list[i]);
    }
    return checked(PyList_AsTuple(selected.ptr()));
  };
  const auto text = [](const char* value) {
    return value != nullptr ? nb::cast(value) : nb::none();
  };
  nb::list schemas;
  for (int32_t index = 0; const rk_op_schema* schema = rk_op_at(index); ++index) {
    nb::dict fields;
    nb::dict attributes;
    for (const rk_attribute& attribute : attributes_of(*schema)) {
      attributes[attribute.name] = default_of(attribute);
    }
    fields["name"] = schema->name;
    fields["onnx_domain"] = text(schema->onnx_domain);
    fields["onnx_name"] = text(schema->onnx_name);
    fields["inputs"] = select(schema->inputs, ~0U);
    fields["outputs"] = select(schema->outputs, ~0U);
    fields["attributes"] = attributes;
    fields["optional_inputs"] = select(schema->inputs, schema->optional_inputs);
    fields["host_inputs"] = select(schema->inputs, schema->host_inputs);
    fields["written_inputs"] = select(schema->inputs, schema->written_inputs);
    schemas.append(fields);
  }
  return schemas;
}

}  // namespace

void bind_ops(nb::module_& module) {
  define(module, "run_op", run_op);
  define(module, "query_op", query_op);
  module.def("op_schemas", op_schemas);
}

}  // namespace rk::python
