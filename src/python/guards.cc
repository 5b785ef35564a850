// The checks that ropekit.hf repeats for each module and tensor of each step of a model.
#include <ropekit/project.h>

#include "python/bindings.h"
#include "python/named.h"
#include "python/torch.h"

namespace rk::python {
namespace {

// What `module_checks` binds its functions to.
enum Context : uint8_t { kTorchGlobals, kMark, kExcuse };

nb::handle item(nb::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

// These two give a null handle for what is not there.
nb::handle entry(nb::handle dict, nb::handle name) {
  return PyDict_GetItem(dict.ptr(), name.ptr());
}

nb::handle of_class(nb::handle object, nb::handle name) {
  return _PyType_Lookup(Py_TYPE(object.ptr()), name.ptr());
}

bool has_torchs(nb::handle context, nb::handle module, Name method) {
  PyObject* function = of_class(module, method.interned).ptr();
  return function != nullptr && PyFunction_Check(function) &&
         item(context, kTorchGlobals).is(PyFunction_GET_GLOBALS(function));
}

nb::object state_of(nb::handle module) {
  return checked(PyObject_GenericGetDict(module.ptr(), nullptr));
}

bool is_true(nb::handle value) { return value.is_valid() && PyObject_IsTrue(value.ptr()) != 0; }

nb::object member(nb::handle context, PyObject* const* arguments) {
  const nb::handle owner = arguments[0];
  const nb::handle name = arguments[1];
  const Name generic = "__getattribute__"_name;
  if (has_torchs(context, owner, "__getattr__"_name) && !of_class(owner, name).is_valid() &&
      of_class(owner, generic.interned).is(_PyType_Lookup(&PyBaseObject_Type, generic.interned))) {
    const nb::object state = state_of(owner);
    if (const nb::handle own = entry(state, name); own.is_valid()) return nb::borrow(own);
    for (const Name kind : {"_parameters"_name, "_buffers"_name, "_modules"_name}) {
      const nb::handle registry = entry(state, kind.interned);
      if (!registry.is_valid() || !PyDict_CheckExact(registry.ptr())) break;
      if (const nb::handle found = entry(registry, name); found.is_valid())
        return nb::borrow(found);
    }
  }
  return attribute(owner, name);
}

nb::object direct(nb::handle context, PyObject* const* arguments) {
  const nb::handle module = arguments[0];
  const nb::handle globals = item(context, kTorchGlobals);
  const Name forward = "forward"_name;
  nb::object function = nb::borrow(of_class(module, forward.interned));
  if (!function.is_valid() || !PyFunction_Check(function.ptr()) ||
      !has_torchs(context, module, "_call_impl"_name))
    return nb::none();
  const nb::object state = state_of(module);
  const auto stops = [&](Name obstacle) {
    return !is_true(invoke(item(context, kExcuse), module, nb::handle(obstacle.interned)));
  };
  for (const Name name :
       {"_forward_hooks"_name, "_forward_pre_hooks"_name, "_backward_hooks"_name,
        "_backward_pre_hooks"_name, "_call_impl"_name, "_compiled_call_impl"_name}) {
    if (is_true(entry(state, name.interned)) && stops(name)) return nb::none();
  }
  for (const Name name : {"_global_forward_hooks"_name, "_global_forward_pre_hooks"_name,
                          "_global_backward_hooks"_name, "_global_backward_pre_hooks"_name}) {
    if (is_true(entry(globals, name.interned)) && stops(name)) return nb::none();
  }
  const Name call = "__call__"_name;
  if (!has_torchs(context, module, call) && stops(call)) return nb::none();
  const nb::handle own = entry(state, forward.interned);
  if (own.is_valid() && !own.is(entry(state, item(context, kMark))) && stops(forward))
    return nb::none();
  return function;
}

nb::object shape_if(nb::handle /*module*/, PyObject* const* arguments) {
  const nb::handle tensor = arguments[0];
  const auto kind = nb::cast<nb::tuple>(nb::handle(arguments[1]));
  const auto sizes = nb::cast<nb::tuple>(kind[3]);
  if (PySet_Contains(item(kind, 0).ptr(), tensor.type().ptr()) != 1 ||
      !attribute(tensor, "dtype"_name.interned).is(item(kind, 1)) ||
      !attribute(tensor, "device"_name.interned).equal(item(kind, 2))) {
    return nb::none();
  }
  nb::object shape = attribute(tensor, "shape"_name.interned);
  const Py_ssize_t rank = PyTuple_GET_SIZE(sizes.ptr());
  if (PyTuple_Size(shape.ptr()) != rank) return nb::none();
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    const auto size = nb::cast<int64_t>(item(shape, axis));
    const nb::handle wanted = item(sizes, axis);
    if (wanted.is_none() ? size < 2 : size != nb::cast<int64_t>(wanted)) return nb::none();
  }
  return shape;
}

// In Python each of these reads is audited, and filelock, which transformers imports, adds a hook.
nb::object definition_of(nb::handle /*module*/, PyObject* const* arguments) {
  PyObject* function = arguments[0];
  if (!PyFunction_Check(function)) raise(PyExc_TypeError, "not a function: ", type_of(function));
  const auto or_none = [](PyObject* part) { return part != nullptr ? part : Py_None; };
  return checked(PyTuple_Pack(4, PyFunction_GET_CODE(function), PyFunction_GET_GLOBALS(function),
                              or_none(PyFunction_GET_DEFAULTS(function)),
                              or_none(PyFunction_GET_KW_DEFAULTS(function))));
}

nb::object are_unchanged(nb::handle module, PyObject* const* arguments) {
  for (const nb::handle pair : nb::cast<nb::tuple>(nb::handle(arguments[0]))) {
    PyObject* const function = nb::object(pair[0]).ptr();
    const nb::object now = definition_of(module, &function);
    const auto before = nb::cast<nb::tuple>(pair[1]);
    for (Py_ssize_t i = 0; i < 4; ++i) {
      if (!item(now, i).is(before[i])) return nb::bool_(false);
    }
  }
  return nb::bool_(true);
}

// Assigning to `__class__` is audited too.
nb::object set_class(nb::handle /*module*/, PyObject* const* arguments) {
  PyTypeObject* const old = Py_TYPE(arguments[0]);
  auto* const kind = reinterpret_cast<PyTypeObject*>(arguments[1]);
  const auto adds_nothing = [&](PyTypeObject* type) {
    return type->tp_base == old->tp_base && type->tp_basicsize == old->tp_base->tp_basicsize &&
           type->tp_dictoffset == 0 && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0;
  };
  if (!PyType_Check(arguments[1]) || old->tp_base == nullptr || !adds_nothing(old) ||
      !adds_nothing(kind)) {
    raise(PyExc_TypeError, "both classes must have one base, and add no slot to it");
  }
  Py_SET_TYPE(arguments[0], reinterpret_cast<PyTypeObject*>(Py_NewRef(arguments[1])));
  Py_DECREF(old);
  return nb::none();
}

// With gradients off, whether x is a plain tensor of so few tokens that `project` takes them, and
// of a hidden size for its fast path.
bool has_few_tokens(nb::handle x) {
  const Torch& torch = Torch::load();
  Array array;
  array.object = nb::borrow(x);
  if (torch.is_grad_enabled() || !torch.try_describe(array, false) || array.tensor.ndim < 2)
    return false;
  const int64_t hidden = array.sizes().back();
  return hidden % 8 == 0 && array.count() > 0 && array.count() <= RK_MAX_PROJECTED_TOKENS * hidden;
}

// The arguments of `linear_caller`.
enum LinearContext : uint8_t { kDirect, kMember, kForwardCode, kProduct, kOtherwise, kFew };

// The arguments are `call_module`'s.
nb::object call_linear(nb::handle context, PyObject* const* arguments) {
  const nb::handle held = arguments[0];
  const nb::handle module = arguments[1];
  const nb::handle x = arguments[2];
  const nb::object forward = invoke(item(context, kDirect), module);
  const auto is_torchs = [&] {
    if (!PyFunction_Check(forward.ptr()) ||
        !item(context, kForwardCode).is(PyFunction_GET_CODE(forward.ptr())))
      return false;
    const nb::object functional =
        checked(PyObject_GetItem(PyFunction_GET_GLOBALS(forward.ptr()), "F"_name.interned));
    return attribute(functional, "linear"_name.interned).is(item(context, kProduct));
  };
  if (!is_torchs()) return invoke(item(context, kOtherwise), held, module, x);
  const auto part = [&](Name name) {
    return invoke(item(context, kMember), module, nb::handle(name.interned));
  };
  const nb::object weight = part("weight"_name);
  const nb::object bias = part("bias"_name);
  if (const nb::handle few = item(context, kFew); !few.is_none() && has_few_tokens(x)) {
    nb::object result = invoke(few, held, x, weight, bias);
    if (!result.is(Py_NotImplemented)) return result;
  }
  return invoke(item(context, kProduct), x, weight, bias);
}

// nanobind's own dispatch would take about as long as one of these checks.
template <nb::object (*kFunction)(nb::handle, PyObject* const*), Py_ssize_t kCount>
nb::object bind(const char* name, nb::handle context) {
  const auto call = +[](PyObject* self, PyObject* const* values, Py_ssize_t count) -> PyObject* {
    try {
      if (count != kCount) raise(PyExc_TypeError, "expected ", kCount, " arguments, got ", count);
      return kFunction(self, values).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_FASTCALL, nullptr};
  return checked(PyCFunction_New(&method, context.ptr()));
}

}  // namespace

void bind_guards(nb::module_& module) {
  module.attr("shape_if") = bind<shape_if, 2>("shape_if", module);
  module.attr("definition_of") = bind<definition_of, 1>("definition_of", module);
  module.attr("are_unchanged") = bind<are_unchanged, 1>("are_unchanged", module);
  module.attr("set_class") = bind<set_class, 2>("set_class", module);
  module.def("linear_caller",
             [](const nb::args& context) { return bind<call_linear, 3>("call_linear", context); });
  module.def("module_checks", [](const nb::dict& globals, const nb::str& mark, nb::handle excuse) {
    const nb::tuple context = nb::make_tuple(globals, mark, excuse);
    return nb::make_tuple(bind<member, 2>("member", context), bind<direct, 1>("direct", context));
  });
}

}  // namespace rk::python
