#include "python/named.h"

#include <exception>
#include <new>

#include "python/arguments.h"

namespace rk::python {
namespace {

// Lives as long as the process, because the Python function points into it.
struct Definition {
  PyMethodDef method;
  Function function;
  PyObject* positional;  // a tuple of names, or null if the positional arguments are named tuples
};

PyObject* const* items(PyObject* tuple) { return &PyTuple_GET_ITEM(tuple, 0); }

// Keywords written in source are interned already, but the computed keys of a dict are not.
nb::object interned(PyObject* keywords) {
  const std::span names(items(keywords), PyTuple_GET_SIZE(keywords));
  const auto is_interned = [](PyObject* name) { return PyUnicode_CHECK_INTERNED(name) != 0; };
  if (std::ranges::all_of(names, is_interned)) return nb::borrow(keywords);
  nb::list copy;
  for (PyObject* name : names)
    copy.append(nb::module_::import_("sys").attr("intern")(nb::handle(name)));
  return nb::tuple(copy);
}

nb::object call_public(const Definition& definition, PyObject* const* values, Py_ssize_t count,
                       PyObject* keywords) {
  if (count != PyTuple_GET_SIZE(definition.positional)) {
    raise(PyExc_TypeError, definition.method.ml_name, " takes ", to_text(definition.positional),
          " by position, got ", count, " arguments");
  }
  Arguments arguments;
  arguments.add(definition.positional, values);
  arguments.add(keywords, values + count);
  nb::object result = definition.function(arguments, true);
  if (!result.is(Py_NotImplemented)) return result;

  // Not a local static: the import runs Python, which may hand the GIL to another caller.
  static PyObject* dispatching = nullptr;
  if (dispatching == nullptr) dispatching = nb::module_::import_("ropekit._torch").release().ptr();
  const nb::object function = nb::getattr(dispatching, definition.method.ml_name);
  return checked(PyObject_Vectorcall(function.ptr(), values, count, keywords));
}

nb::object call_flat(const Definition& definition, PyObject* const* values, Py_ssize_t count,
                     PyObject* keywords) {
  Arguments arguments;
  for (PyObject* tuple : std::span(values, count)) {
    // The class keeps this alive.
    const nb::object fields = attribute(nb::handle(tuple).type(), "_fields"_name.interned);
    if (!PyTuple_Check(tuple) || !PyTuple_Check(fields.ptr()) ||
        PyTuple_GET_SIZE(tuple) != PyTuple_GET_SIZE(fields.ptr())) {
      raise(PyExc_TypeError, definition.method.ml_name, " takes named tuples, got ",
            type_of(tuple));
    }
    arguments.add(fields.ptr(), items(tuple));
  }
  arguments.add(keywords, values + count);
  return definition.function(arguments, arguments["guard"_name].flag());
}

PyObject* trampoline(PyObject* self, PyObject* const* values, Py_ssize_t count,
                     PyObject* keywords) {
  const auto& definition = *static_cast<const Definition*>(PyCapsule_GetPointer(self, nullptr));
  const auto call = definition.positional != nullptr ? call_public : call_flat;
  try {
    const nb::object names = keywords != nullptr ? interned(keywords) : nb::tuple();
    return call(definition, values, count, names.ptr()).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void bind(nb::module_& module, const char* name, Function function, PyObject* positional) {
  const auto erased = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(trampoline));
  auto* definition =
      new Definition{{name, erased, METH_FASTCALL | METH_KEYWORDS, nullptr}, function, positional};
  const nb::object self = checked(PyCapsule_New(definition, nullptr, nullptr));
  const nb::object module_name = module.attr("__name__");
  module.attr(name) =
      checked(PyCFunction_NewEx(&definition->method, self.ptr(), module_name.ptr()));
}

}  // namespace

int64_t Argument::integer() const { return to_integer(name, value); }
float Argument::real() const { return to_float(name, value); }
bool Argument::flag() const { return to_bool(name, value); }

void Arguments::add(PyObject* names, PyObject* const* values) {
  groups_.at(count_) = {{items(names), static_cast<size_t>(PyTuple_GET_SIZE(names))}, values};
  ++count_;
}

nb::handle Arguments::search(Name name) const {
  for (const Group& group : std::span(groups_).first(count_)) {
    const auto found = std::ranges::find(group.names, name.interned);
    if (found != group.names.end()) return group.values[*name.place = found - group.names.begin()];
  }
  return {};
}

void define_public(nb::module_& module, const char* name, Function function,
                   std::initializer_list<const char*> positional) {
  nb::list names;
  for (const char* each : positional) names.append(intern(each));
  bind(module, name, function, nb::tuple(names).release().ptr());
}

void define_flat(nb::module_& module, const char* name, Function function) {
  bind(module, name, function, nullptr);
}

}  // namespace rk::python
